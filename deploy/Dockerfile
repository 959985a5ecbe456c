# A JupyterHub single-user server, Dask scheduler and Dask worker in one image. From the checkout's root:
#   docker build -f deploy/Dockerfile --target cpu -t xstack:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t xstack:cuda .
FROM python:3.12-slim-bookworm AS base
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -rf /var/lib/apt/lists/*
# The user and home that the JupyterHub chart expects.
RUN useradd --create-home --uid 1000 jovyan
# The package's folder is read-only to that user, so compiled kernels go elsewhere.
ENV PIP_NO_CACHE_DIR=1 NUMBA_CACHE_DIR=/tmp/numba CUPY_CACHE_DIR=/tmp/cupy
COPY . /opt/xstack
WORKDIR /home/jovyan
ENTRYPOINT ["tini", "-g", "--"]
CMD ["xstack", "--help"]

# CUDA's libraries come as wheels, so the host supplies only its driver. For CUDA 12, set CUDA_EXTRA=cuda12.
FROM base AS cuda
ARG CUDA_EXTRA=cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install "/opt/xstack[s3,gateway,${CUDA_EXTRA}]" -r /opt/xstack/deploy/requirements.txt
USER 1000

FROM base AS cpu
RUN pip install "/opt/xstack[s3,gateway]" -r /opt/xstack/deploy/requirements.txt
USER 1000
