"""Finds the MoE architectures in vLLM's registry. Few import without a GPU, so it reads them."""

import functools
import inspect
import re
from pathlib import Path

_EXPERTS = re.compile(r"FusedMoEFactory\(|fused_experts\(|class \w+Experts\(")
_CLASS = re.compile(r"class (\w+(?:ForCausalLM|ForConditionalGeneration|MoE))\(")
# These share a file with an MoE model, or borrow from one.
_DENSE = {
    "Cosmos3EdgeForConditionalGeneration",
    "Glm4vForConditionalGeneration",
    "MiniCPM3ForCausalLM",
    "MiniCPMV",
    "PanguEmbeddedForCausalLM",
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
}


def moe_architectures():
    """Their names, and the names of all multimodal architectures. Run it in a child."""
    from vllm.model_executor.models import registry

    entries = registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS
    sources = {name: _source(module) for name, (module, _) in entries.items()}
    own = {name for name, source in sources.items() if _EXPERTS.search(source)}
    classes = {found for name in own for found in _CLASS.findall(sources[name])} - _DENSE
    borrowed = {name for name, source in sources.items() if classes & {*re.split(r"\W", source)}}
    on_transformers = filter(_has_experts_in_transformers, registry._TRANSFORMERS_SUPPORTED_MODELS)
    return (own | borrowed | set(on_transformers)) - _DENSE, set(registry._MULTIMODAL_MODELS)


@functools.cache
def _source(module):
    import vllm

    below = module.removeprefix("vllm.") if "." in module else f"model_executor.models.{module}"
    path = Path(vllm.__file__).parent / below.replace(".", "/")
    files = path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]
    code = "".join(file.read_text() for file in files)
    return re.sub(r'(?s:""".*?""")|#.*', "", code)


def _has_experts_in_transformers(architecture):
    import transformers

    model = getattr(transformers, architecture, None)
    return model is not None and _EXPERTS.search(inspect.getsource(inspect.getmodule(model)))
