#!/bin/sh
# Sets up an image. Its argument is the build of PyTorch: cpu, or a CUDA version such as cu130.
set -eu
apt-get update
apt-get install --yes --no-install-recommends bubblewrap build-essential ca-certificates cmake git
rm -rf /var/lib/apt/lists/*
git config --system safe.directory /workspace

export UV_PYTHON_INSTALL_DIR=/opt/python UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_TORCH_BACKEND="$1"
uv venv --python 3.11 /opt/trimtab
extras=gymnasium,math,s3,services,webshop
if [ "$1" != cpu ]; then
    extras=alfworld,$extras
fi
uv pip install --python /opt/trimtab --constraint /src/requirements.txt \
    --constraint /src/requirements-alfworld.txt "/src[$extras]"

if [ "$1" != cpu ]; then
    uv venv --python 3.11 /opt/vllm
    # These pins are PyPI's builds, which are for CUDA 13.
    env --unset=UV_TORCH_BACKEND uv pip install --python /opt/vllm --requirements /src/requirements-vllm.txt
    ln -s /opt/vllm/bin/vllm /usr/local/bin/vllm
fi
