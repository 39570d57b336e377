# From the repository's root:
#   docker build -f deploy/containers/Dockerfile --target cpu -t fedslide:cpu .
#   docker build -f deploy/containers/Dockerfile --target gpu -t fedslide:gpu .

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 HF_HOME=/cache/huggingface FEDSLIDE_CACHE=/cache/fedslide XDG_STATE_HOME=/counter
RUN useradd --system --uid 10001 --home-dir /cache fedslide \
    && install -d -o fedslide -m 0700 /state /cache /counter
COPY . /src

# PyTorch's usual Linux wheels bring their own CUDA libraries, so the host needs only NVIDIA's driver and toolkit.
# They are for CUDA 13. For an older driver, give the index of an older CUDA's wheels: --build-arg TORCH_INDEX=URL.
FROM base AS gpu
ARG TORCH_INDEX=""
RUN pip install --constraint /src/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision \
    && pip install --constraint /src/constraints.txt "/src[timm]"
USER fedslide
VOLUME ["/state", "/cache", "/counter"]
ENTRYPOINT ["fedslide"]

# For an image several gigabytes smaller, give the index of PyTorch's CPU wheels: --build-arg TORCH_INDEX=URL.
FROM base AS cpu
ARG TORCH_INDEX=""
RUN pip install --constraint /src/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install --constraint /src/constraints.txt /src
ENV CUDA_VISIBLE_DEVICES=""
USER fedslide
VOLUME ["/state", "/cache", "/counter"]
ENTRYPOINT ["fedslide"]
