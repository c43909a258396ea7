"""A digest that is equal on the servers that compute the same KV cache for the same request.

vLLM's own check compares the model's name and shape. During an update, two servers can agree on
those and still have other weights or another chat template, which would give wrong text in silence.
"""

import hashlib
import json
from typing import Any

IDENTITY_HEADER = "x-afd-model"

_MODEL_SETTINGS = (
    *("model", "revision", "code_revision", "dtype", "quantization", "hf_overrides"),
    *("tokenizer", "tokenizer_revision", "tokenizer_mode", "skip_tokenizer_init"),
)
_SERVER_SETTINGS = (
    *("chat_template", "chat_template_content_format", "default_chat_template_kwargs"),
    *("exclude_tools_when_tool_choice_none", "tool_call_parser", "lora_modules"),
    *("mm_processor_kwargs", "media_io_kwargs"),
)


def identity_of(state: Any) -> str:
    """`state` is that of vLLM's application."""
    model = state.vllm_config.model_config
    settings = [getattr(model, name) for name in _MODEL_SETTINGS]
    settings += [getattr(state.args, name) for name in _SERVER_SETTINGS]
    # A branch on the hub may have moved between the two servers' starts.
    settings.append(getattr(model.hf_config, "_commit_hash", None))
    settings.append(state.args.load_format == "dummy")
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()
