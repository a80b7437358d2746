# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t splitfill:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t splitfill:cuda .
FROM python:3.11-slim-bookworm AS base
# The CPU kernels and Triton compile at run time, for the hardware that they find. KubeRay's probes use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home splitfill \
    && install --directory --owner splitfill --group splitfill /models
ENV HF_HOME=/models PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
# The default index has torch's CUDA build, which runs on a CPU too. PyTorch's CPU index saves several GB.
ARG TORCH_INDEX_URL
RUN --mount=source=constraints.txt,target=/constraints.txt \
    pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$(grep '^torch==' /constraints.txt)"
# Ray's `default` extra has the job server that KubeRay needs.
RUN --mount=target=/source,rw \
    pip install --constraint /source/constraints.txt '/source[ray]' 'ray[default]'
USER 10001:10001
WORKDIR /home/splitfill
EXPOSE 8000 8001
ENTRYPOINT ["splitfill"]
CMD ["--help"]

FROM base AS cuda
# torch's wheels bring CUDA's libraries, and the container runtime brings the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility SPLITFILL_DEVICE=cuda
RUN python -c "import torch, triton; assert torch.version.cuda, 'TORCH_INDEX_URL has no CUDA build'"

FROM base AS cpu
ENV SPLITFILL_DEVICE=cpu
