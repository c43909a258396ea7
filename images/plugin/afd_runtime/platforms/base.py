"""What the roles ask of an accelerator."""

import abc
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from afd_runtime.config import AFDConfig
from afd_runtime.vllm_compat import names


class Platform(abc.ABC):
    slice_rows: int
    """The rows in a prefill's slice: about as many as run in the time of one decode batch."""
    warm_up_rows: tuple[int, ...]

    @abc.abstractmethod
    def adjust_arguments(self, args: Any, config: AFDConfig) -> None:
        """Change vLLM's EngineArgs, before it derives its configuration."""

    def adjust_config(self, vllm_config: Any, config: AFDConfig) -> None:  # noqa: B027 (optional)
        """Change what vLLM and the accelerator's plugin derived, before any worker starts."""

    def prepare_process(self) -> None:  # noqa: B027 (optional)
        """Runs in each worker and shard, before vLLM touches the device."""

    @abc.abstractmethod
    def claim_device(self, local_rank: int) -> torch.device:
        """Make a device this shard's own."""

    def start_shard(self, vllm_config: Any, local_rank: int) -> torch.device:
        """Does what vLLM's worker would before it loads a model, in a process group of one."""
        device = self.claim_device(local_rank)
        backend = names.current_platform.dist_backend
        names.init_worker_distributed_environment(
            vllm_config, 0, self._new_store(), device.index or 0, backend
        )
        names.init_workspace_manager(device)
        return device

    def _new_store(self) -> str:
        """The URL of a file store for the process group. It must last as long as the process.

        NCCL's monitor reads it every second, and HCCL uses it at a group's first operation. The
        file has no name, so nothing is left behind however the shard ends.
        """
        return f"file:///proc/self/fd/{os.memfd_create('afd-store')}"

    def building(self, device: torch.device) -> AbstractContextManager[object]:
        """Surrounds the creation of a model, most of which goes to the meta device."""
        return nullcontext()

    def adapt_experts(self, runner: Any, config: AFDConfig) -> None:  # noqa: B027 (optional)
        """Runs on each MoE layer once it is cut down to the role, before weights are loaded."""

    def adapt_kernel(self, runner: Any, config: AFDConfig) -> None:  # noqa: B027 (optional)
        """Runs on each of a shard's MoE layers, once its weights are loaded."""

    def forward_context(self, vllm_config: Any, rows: int) -> AbstractContextManager[object]:
        """Surrounds each of a shard's batches."""
        context: AbstractContextManager[object] = names.set_forward_context(
            None, vllm_config, num_tokens=rows
        )
        return context
