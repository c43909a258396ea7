"""The one hook: vLLM's model creation, with a role's own ending."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from afd_runtime import platforms
from afd_runtime.config import ConfigError
from afd_runtime.link.protocol.rows import CallPlan
from afd_runtime.split.blocks import Block, find_blocks, plan_calls
from afd_runtime.split.checkpoint import Checkpoint
from afd_runtime.split.ownership import Location, Part, Share, locate
from afd_runtime.split.placement import META, as_rank_of_set, building
from afd_runtime.split.refusals import check_model, check_settings
from afd_runtime.vllm_compat.loader import Create, around_model_creation
from afd_runtime.vllm_compat.names import VllmConfig, get_model_architecture

Weights = Iterable[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class Skeleton:
    """The whole model, in which only the share's tensors are real."""

    model: Any
    blocks: list[Block]
    plan: CallPlan
    share: Share
    vllm_config: VllmConfig
    checkpoint: Checkpoint


def splitting(share: Share, device: torch.device, finish: Callable[[Skeleton], nn.Module]) -> Any:
    """A context in which vLLM's loaders load what `finish` makes of the skeleton."""

    def create_share(loader: object, vllm_config: Any, model_config: Any, create: Create) -> Any:
        check_settings(vllm_config)
        get_model_architecture(model_config)
        platform = platforms.current()
        with building(share, device), platform.building(device):
            model = create()
        blocks = find_blocks(model)
        check_model(model, blocks, share, vllm_config)
        if share.shard is not None:
            _free_attention(model)
        checkpoint = Checkpoint()
        checkpoint.watch(loader)
        _load_only(model, _held_parts(blocks, share), share, checkpoint)
        plan = plan_calls(blocks, share.config, vllm_config)
        result = finish(Skeleton(model, blocks, plan, share, vllm_config, checkpoint))
        for block in blocks:
            if block.runner is not None:
                platform.adapt_experts(block.runner, share.config)
        _check_all_real(result)
        return result

    return around_model_creation(create_share)


def parameter_bytes(model: nn.Module) -> int:
    """Counted by storage, since latent attention registers views of a weight as parameters."""
    storages = (parameter.untyped_storage() for parameter in model.parameters())
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _free_attention(model: nn.Module) -> None:
    """A parameter that is made with an explicit device, as in DeepSeek V4, escapes the meta one."""
    for prefix, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if locate(prefix) is None and not parameter.is_meta:
                setattr(module, name, nn.Parameter(parameter.data.to(META), requires_grad=False))


def _held_parts(blocks: list[Block], share: Share) -> set[Location]:
    held = set()
    for block in blocks:
        for name, parameter in block.module.named_parameters():
            part = block.part_of(name)
            if share.holds_part(block.layer, part):
                held.add(Location(block.layer, part))
            elif not parameter.is_meta:
                raise ConfigError(
                    f"{block.name}.{name} cannot be kept out of this role's memory: "
                    "the model builds it without its name"
                )
    return held


def _load_only(model: Any, expected: set[Location], share: Share, checkpoint: Checkpoint) -> None:
    """Checkpoints are mapped, not read, so a tensor that is passed over costs only its sample."""
    load = model.load_weights

    def own(weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        missing: set[Location | None] = set(expected)
        for name, tensor in weights:
            checkpoint.sample(name, tensor)
            if share.holds(name):
                missing.discard(locate(name))
                yield name, tensor
        for layer, part in sorted(filter(None, missing), key=lambda location: location.layer):
            what = (part or Part.DENSE).value
            raise ConfigError(f"the checkpoint has no tensor for the {what} of layer {layer}")

    def load_share(weights: Weights) -> Any:
        with contextlib.nullcontext() if share.shard is None else as_rank_of_set(share):
            return load(own(weights))

    model.load_weights = load_share


def _check_all_real(model: nn.Module) -> None:
    for prefix, module in model.named_modules():
        # Online quantization makes its weights real as they arrive.
        if getattr(getattr(module, "quant_method", None), "uses_meta_device", False):
            continue
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.is_meta:
                raise ConfigError(f"{prefix}.{name} is needed here, but is named as another's")
