# From the checkout's root:
#   docker build --file infra/Dockerfile --target cpu --tag trimtab:cpu .
#   docker build --file infra/Dockerfile --target cuda --tag trimtab:cuda .    # with vLLM and ALFWorld
FROM astral/uv:0.13.15 AS uv

FROM scratch AS files
COPY pyproject.toml README.md infra/install.sh /src/
COPY infra/requirements.txt infra/requirements-alfworld.txt infra/requirements-vllm.txt /src/
COPY components /src/components
COPY flows /src/flows

FROM ubuntu:24.04 AS cpu
COPY --from=uv /uv /usr/local/bin/
COPY --from=files /src /src
RUN /src/install.sh cpu
ENV PATH=/opt/trimtab/bin:$PATH HOME=/tmp
USER 1000
WORKDIR /workspace
CMD ["trimtab", "run"]

# DeepSpeed and vLLM look for CUDA's compiler, which only the devel image has.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS cuda
COPY --from=uv /uv /usr/local/bin/
COPY --from=files /src /src
RUN /src/install.sh cu130
ENV PATH=/opt/trimtab/bin:$PATH HOME=/tmp
USER 1000
WORKDIR /workspace
CMD ["trimtab", "run"]
