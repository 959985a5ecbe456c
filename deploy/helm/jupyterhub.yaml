# For the jupyterhub chart, 4.4. Install it first, in the same namespace as dask-gateway.
hub:
  config:
    JupyterHub:
      # The chart's own default admits any name with any password. This admits nobody until you replace it.
      authenticator_class: "null"
    Authenticator:
      allow_all: false
  services:
    dask-gateway:  # The chart makes this service's token, and keeps it in the Secret `hub`.
      display: false

proxy:
  service:
    type: ClusterIP  # Put an ingress with TLS in front of it.

singleuser:
  image:
    name: registry.example/xstack
    tag: cpu
  defaultUrl: /lab
  memory:
    guarantee: 2G
    limit: 4G
  extraEnv:
    DASK_GATEWAY__ADDRESS: http://traefik-dask-gateway
    DASK_GATEWAY__AUTH__TYPE: jupyterhub
  networkPolicy:
    egress:  # The chart blocks private addresses. Add your object store here if it has one.
      - to:
          - podSelector:
              matchLabels:
                app.kubernetes.io/name: dask-gateway
                app.kubernetes.io/component: traefik
