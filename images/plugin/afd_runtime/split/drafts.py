"""A draft model is not split: attention holds all of it, and no shard builds it.

A draft has a layer or a few, and runs once for each token that it proposes, so calls to the FFN
would cost more than they save. Its layers may be named like the target's, as `mtp.layers.0.mlp`
is, so nothing here goes by names.
"""

from typing import Any

from afd_runtime.split.checkpoint import Checkpoint
from afd_runtime.vllm_compat.drafts import experts_without_data_parallelism
from afd_runtime.vllm_compat.loader import Create

# A CUDA stream queues about a thousand launches, and a layer that is in no graph takes up to fifty.
_LAYERS_THAT_A_STREAM_QUEUES = 8


def is_draft(vllm_config: Any, model_config: Any) -> bool:
    return vllm_config.speculative_config is not None and model_config.runner_type == "draft"


def has_draft_model(vllm_config: Any) -> bool:
    """Methods such as `ngram` propose tokens without one."""
    drafts = vllm_config.speculative_config
    model_config = drafts and drafts.draft_model_config
    return model_config is not None and is_draft(vllm_config, model_config)


def build_draft(loader: object, vllm_config: Any, create: Create) -> Any:
    Checkpoint().watch(loader, None)
    if vllm_config.parallel_config.enable_expert_parallel:
        return create()
    # vLLM would divide each expert's width over the data-parallel ranks too. Few numbers of ranks
    # divide it, and a split server may have any number.
    with experts_without_data_parallelism():
        return create()


def could_fill_a_stream(vllm_config: Any) -> bool:
    """Whether one step's drafting may launch more kernels than a stream that is waiting holds."""
    if not has_draft_model(vllm_config):
        return False
    drafts = vllm_config.speculative_config
    layers = max(drafts.draft_model_config.get_total_num_hidden_layers(), 1)
    return bool(layers * drafts.num_speculative_tokens > _LAYERS_THAT_A_STREAM_QUEUES)
