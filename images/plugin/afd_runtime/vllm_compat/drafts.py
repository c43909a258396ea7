"""How vLLM builds a draft model, and where its runners keep one."""

from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from afd_runtime.vllm_compat.patching import original, replacing


def experts_without_data_parallelism() -> AbstractContextManager[object]:
    """Experts are divided over the tensor-parallel ranks alone, as in a server with no others."""
    from vllm.model_executor.layers.fused_moe import layer

    make = original(layer, "make_parallel_config", ("dp_size",))
    return replacing(layer, "make_parallel_config", lambda **sizes: make(**sizes | {"dp_size": 1}))


def draft_of(worker: Any) -> nn.Module:
    draft: nn.Module = original(worker.model_runner, "get_draft_model")()
    return draft
