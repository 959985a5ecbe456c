# For the dask-gateway chart, 2026.3.
fullnameOverride: dask-gateway  # jupyterhub.yaml finds the gateway by this name.

gateway:
  auth:
    type: jupyterhub  # The chart's own default admits anyone.
  backend:
    image:  # The notebooks' image: client, scheduler and workers need the same xstack and Dask.
      name: registry.example/xstack
      tag: cpu
    scheduler:
      cores: {request: 1, limit: 1}
      memory: {request: 2G, limit: 2G}
      extraPodConfig: &pod
        automountServiceAccountToken: false
        securityContext: {runAsNonRoot: true, runAsUser: 1000}
    worker:
      cores: {request: 4, limit: 4}
      memory: {request: 8G, limit: 8G}
      threads: 4
      extraPodConfig: *pod
  extraConfig:
    xstack: |
      from dask_gateway_server.options import Bool, Mapping, Options

      # The gateway's defaults, dask-scheduler and dask-worker, are no longer installed with Dask.
      c.ClusterConfig.scheduler_cmd = ["dask", "scheduler"]
      c.ClusterConfig.worker_cmd = ["dask", "worker"]
      c.ClusterConfig.cluster_max_workers = 64
      c.ClusterConfig.idle_timeout = 1800

      def configure(options):
          config = {"environment": options.environment}
          if options.gpu:  # One GPU for each worker, which needs the CUDA image.
              config["worker_extra_container_config"] = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
          return config

      c.Backend.cluster_options = Options(
          Bool("gpu", False, label="A GPU for each worker"),
          Mapping("environment", {}, label="Environment variables"),
          handler=configure,
      )

traefik:
  service:
    type: ClusterIP
