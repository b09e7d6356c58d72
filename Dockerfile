# This file has never been built: the project's tests have no Docker engine.
FROM python:3.11-slim

# Triton compiles its launchers with gcc, and KubeRay probes a pod with wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev redis-server wget \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir torch==2.13.0
COPY . /opt/warmfront
RUN pip install --no-cache-dir "/opt/warmfront[otel]" \
    && useradd --create-home --uid 1000 warmfront

# torch brings CUDA, and the host brings the driver. GKE only mounts it at /usr/local/nvidia.
# NVIDIA_VISIBLE_DEVICES stays unset: `all` would give every GPU to a pod that asked for none.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Models, compiled kernels and state_dir all end up in here.
USER 1000
WORKDIR /home/warmfront
ENV RAY_USAGE_STATS_ENABLED=0 RAY_DEDUP_LOGS=0 RAY_worker_niceness=0 \
    RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1 RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S=20
EXPOSE 8000
CMD ["warmfront", "serve", "/opt/warmfront/configs/container.yaml"]
