# One image for the scheduler and the workers, with or without a GPU. Build it from the root of the checkout.
# It needs no CUDA base: torch's and NIXL's wheels bring CUDA 13's libraries, and the container runtime the driver's.
FROM python:3.11-slim-bookworm

# Triton compiles a small C launcher at run time, so a compiler and the C headers stay in the image.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# A new volume takes the owner of the folder that it is mounted on.
RUN groupadd --gid 10001 baton \
    && useradd --uid 10001 --gid baton --create-home baton \
    && install --directory --owner baton --group baton /models /cache /gpus /cluster

RUN python -m venv /opt/baton
ENV PATH=/opt/baton/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /opt/baton/source

# Optional: an index of other builds of torch, such as the far smaller ones without CUDA.
ARG TORCH_INDEX_URL=""
# The dependencies are gigabytes, so they get a layer that outlasts a change to the source.
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
    && pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} --no-deps --constraint constraints.txt torch \
    && pip install --constraint constraints.txt --requirement requirements.txt

COPY README.md ./
COPY clients clients
COPY services services
COPY src src
COPY tools tools
# NIXL loads its build for torch's CUDA version, and this import fails if there is none.
RUN pip install --no-deps . && python -c "import torch, nixl"

# PCI_BUS_ID numbers the GPUs as nvidia-smi does.
ENV BATON_HOST=0.0.0.0 \
    HF_HOME=/models \
    HF_HUB_DISABLE_PROGRESS_BARS=1 \
    XDG_CACHE_HOME=/cache \
    TRITON_CACHE_DIR=/cache/triton \
    CUDA_CACHE_PATH=/cache/cuda \
    CUDA_DEVICE_ORDER=PCI_BUS_ID \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
WORKDIR /home/baton
EXPOSE 50051 8000
ENTRYPOINT ["baton"]
CMD ["up"]
