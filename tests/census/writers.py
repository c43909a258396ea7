"""Checkpoints of families beyond those in `support.checkpoints`."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import COMMON, write_checkpoint
from support.children import in_child
from support.engines import shard_config

_REMOTE_CODE = """from transformers import PretrainedConfig


class Config(PretrainedConfig):
    model_type = {model_type!r}
"""
# On a CPU, vLLM cannot cache the prefixes of a hybrid model with latent attention.
OWN_ENGINE = {"trust_remote_code": True, "enable_prefix_caching": False}
BASE = COMMON | {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}


def by_transformers(family, settings=(), published=(), renames=(), added=()):
    """`published` has the keys of the makers' config.json that transformers leaves out."""

    def write(folder):
        write_checkpoint(family, folder, **dict(settings))
        edit_config(folder, published)
        rename(folder, renames, added)

    return write


def by_vllm(
    architecture,
    model_type,
    settings,
    renames=(),
    stacked=False,
    keep_fused=(),
    own_config=True,
    prepare=None,
    engine=(),
):
    """For a model that transformers lacks: vLLM's own parameters, laid out as published ones are.

    Those models ship their configuration class as code, unless vLLM has one.
    """

    def write(folder):
        config = {} if "text_config" in settings else BASE
        config = config | {"architectures": [architecture], "model_type": model_type} | settings
        if own_config:
            (folder / "configuration.py").write_text(_REMOTE_CODE.format(model_type=model_type))
            config["auto_map"] = {"AutoConfig": "configuration.Config"}
        (folder / "config.json").write_text(json.dumps(config))
        in_child(_save_random_parameters, folder, stacked, keep_fused, prepare, **dict(engine))
        rename(folder, renames)

    return write


def only_config(architecture, model_type):
    """For a model that is refused before it is built."""
    config = {"architectures": [architecture], "model_type": model_type}
    return lambda folder: (folder / "config.json").write_text(json.dumps(config))


def edit_config(folder, changes):
    """A value of None takes its key out."""
    config = json.loads((folder / "config.json").read_text()) | dict(changes)
    removed = [key for key, value in dict(changes).items() if value is None]
    (folder / "config.json").write_text(
        json.dumps({key: value for key, value in config.items() if key not in removed})
    )


def rename(folder, renames, added=()):
    tensors = load_file(folder / "model.safetensors") | dict(added)
    for pattern, result in dict(renames).items():
        assert any(re.search(pattern, name) for name in tensors), f"no tensor is {pattern}"
        tensors = {re.sub(pattern, result, name): each.clone() for name, each in tensors.items()}
    save_file({n: each.clone() for n, each in tensors.items()}, folder / "model.safetensors")


def _save_random_parameters(folder, stacked, keep_fused, prepare, **engine):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model

    from afd_runtime import platforms

    if prepare:
        prepare()
    vllm_config, _ = shard_config(folder, {}, **OWN_ENGINE | engine)
    platforms.current().prepare_process()
    with set_current_vllm_config(vllm_config):
        platforms.current().start_shard(vllm_config, 0)
        model = initialize_model(vllm_config)
    torch.manual_seed(0)
    tensors, seen = {}, set()
    named = model.named_parameters(remove_duplicate=False)
    # A parameter may have several names, of which the shortest is the checkpoint's.
    for name, parameter in sorted(named, key=lambda each: each[0].count(".")):
        if id(parameter) not in seen:
            seen.add(id(parameter))
            values = torch.randn(parameter.shape) * (0.2 if parameter.dim() == 1 else 0.08)
            values += "norm" in name
            owner = model.get_submodule(name.rpartition(".")[0])
            tensors |= _taken_apart(name, values, owner, stacked, keep_fused)
    save_file({n: each.clone() for n, each in tensors.items()}, folder / "model.safetensors")


def _taken_apart(name, values, owner, stacked, keep_fused):
    """vLLM fuses what a checkpoint keeps apart."""
    *above, module, kind = name.split(".")
    if kind in ("w13_weight", "w2_weight"):
        names = _FUSED["gate_up_proj"] if kind == "w13_weight" else ("down_proj",)
        parts = dict(zip(names, values.chunk(len(names), 1), strict=True))
        if stacked:
            return {".".join([*above[:-1], key, "weight"]): part for key, part in parts.items()}
        return {
            ".".join([*above, str(expert), key, "weight"]): each
            for key, part in parts.items()
            for expert, each in enumerate(part)
        }
    if module in _FUSED and module not in keep_fused:
        sizes = getattr(owner, "output_sizes", None)
        names = _FUSED[module]
        parts = values.split(sizes) if sizes else values.chunk(len(names))
        return {".".join([*above, key, kind]): part for key, part in zip(names, parts, strict=True)}
    return {name: values}
