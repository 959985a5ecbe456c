# One Slurm job, as dask-jobqueue submits it. Copy this file and fit it to your site.
jobqueue:
  slurm:
    name: xstack
    queue: null  # the partition
    account: null
    walltime: "04:00:00"
    cores: 8
    memory: 16GB  # A task uses up to 1 GB, and each process 0.5 GB besides.
    processes: 1  # The kernels release the GIL. On GPUs keep this at 1, as a process uses one GPU.
    interface: null  # such as ib0
    log-directory: xstack-logs
    death-timeout: 120
    job-extra-directives: []  # For GPUs: ["--gres=gpu:1"]
    job-script-prologue: []  # such as ["module load python"]
