# 0.30.0 or 0.35.0. Only the first has run on a GPU.
ARG VLLM_VERSION=0.30.0
# Any image with one of those releases for CUDA.
ARG BASE_IMAGE=docker.io/vllm/vllm-openai:v${VLLM_VERSION}

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title="afd-cuda" \
      org.opencontainers.image.description="vLLM and the AFD plugin, for NVIDIA GPUs"
RUN python3 -c "from importlib.metadata import version; v = version('vllm'); \
assert v.startswith(('0.30.', '0.35.')), f'BASE_IMAGE has vLLM {v}; the plugin needs 0.30 or 0.35'"
COPY images/plugin /tmp/plugin
RUN python3 -m pip install --no-cache-dir '/tmp/plugin[nixl]' && rm -r /tmp/plugin
# vLLM moves a KV cache through this thin package. A base that has it keeps its own.
RUN python3 -m pip install --no-cache-dir --no-deps nixl
# The operator gives each role its command.
ENTRYPOINT []
