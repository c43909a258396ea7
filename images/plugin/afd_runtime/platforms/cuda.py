"""NVIDIA GPUs, on vLLM's own kernels."""

from typing import Any

import torch

from afd_runtime.config import AFDConfig
from afd_runtime.platforms.base import Platform
from afd_runtime.vllm_compat.engine_args import overlap_around_experts


class Cuda(Platform):
    slice_rows = 1024
    # Triton compiles a kernel for each range of sizes, which would stall the first calls.
    warm_up_rows = tuple(2**power for power in range(14))

    def adjust_arguments(self, args: Any, config: AFDConfig) -> None:
        if config.role == "attention" and config.microbatches > 1:
            overlap_around_experts(args)
        # FlashInfer's kernels work out a shard's experts from its rank, as if all had as many.
        if config.role == "ffn" and config.ffn_expert_parallel > 1 and args.moe_backend == "auto":
            from afd_runtime.vllm_compat.names import current_platform

            if current_platform.has_device_capability(90) and _experts_are_uneven(args, config):
                args.moe_backend = "triton"

    def claim_device(self, local_rank: int) -> torch.device:
        # Shards share a card where there are too few, as under `afd run`.
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        return device


def _experts_are_uneven(args: Any, config: AFDConfig) -> bool:
    return bool(args.create_model_config().get_num_experts() % config.ffn_expert_parallel)


PLATFORM = Cuda()
