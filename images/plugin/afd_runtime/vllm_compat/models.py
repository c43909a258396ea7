"""What we need to know of a built model, and cannot ask vLLM for in public."""

import contextlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from afd_runtime.vllm_compat.patching import original, replacing


def renamers(model: nn.Module) -> list[Callable[[str], str | None]]:
    """Each gives the model's name for a checkpoint's tensor, or None for one that it drops."""
    mappers = (getattr(module, "hf_to_vllm_mapper", None) for module in model.modules())
    unique = {id(mapper): mapper for mapper in mappers if mapper is not None}
    return [original(mapper, "_map_name", ("key",)) for mapper in unique.values()]


def without_towers(model_config: Any) -> AbstractContextManager[object]:
    """As --language-model-only, under which vLLM puts a placeholder where each tower would be."""
    if model_config.multimodal_config is None:
        return contextlib.nullcontext()
    return replacing(model_config.multimodal_config, "language_model_only", True)


def around_replaced_experts(
    context: Callable[[str], AbstractContextManager[object]],
) -> AbstractContextManager[object]:
    """The Transformers backend makes each layer's experts long after the block that holds them."""
    backend = sys.modules.get("vllm.model_executor.models.transformers.moe")
    if backend is None:
        return contextlib.nullcontext()
    make = original(backend, "FusedMoEFactory", ("prefix",))

    def make_in_context(**settings: Any) -> Any:
        with context(settings["prefix"]):
            return make(**settings)

    return replacing(backend, "FusedMoEFactory", make_in_context)


def is_from_transformers(block: nn.Module) -> bool:
    """Its class is that library's or a checkpoint's own, as on vLLM's Transformers backend."""
    return any(cls.__module__.startswith("transformers") for cls in type(block).__mro__)


def returns_tuple(block: nn.Module) -> bool:
    """Some MoE blocks of transformers return their router's scores too."""
    from vllm.model_executor.models.transformers.fusers import moe

    return bool(original(moe, "_returns_tuple")(type(block)))
