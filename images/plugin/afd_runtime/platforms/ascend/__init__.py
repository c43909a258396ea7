"""Ascend NPUs, written against vllm-ascend 0.30.0rc1. None of this has run on an NPU.

Start at `Ascend` below. No other package may import vllm-ascend.
"""

import copy
import os
from contextlib import AbstractContextManager
from typing import Any

import torch

from afd_runtime.config import AFDConfig, ConfigError
from afd_runtime.platforms.ascend import experts, refusals
from afd_runtime.platforms.ascend.config_keys import PatchOnUnpickle
from afd_runtime.platforms.ascend.shared_experts import WHOLE, must_be_whole
from afd_runtime.platforms.base import Platform
from afd_runtime.vllm_compat import names, releases

_RELEASE = "0.30"
# Users may give both roles the same settings. These overlap communication, of which a shard has
# none.
_OFF_ON_A_SHARD = {"multistream_overlap_shared_expert": False, "enable_fused_mc2": 0}


class Ascend(Platform):
    slice_rows = 1024
    warm_up_rows = (1, 64, 1024, 8192)

    def adjust_arguments(self, args: Any, config: AFDConfig) -> None:
        if releases.installed() != _RELEASE:
            raise ConfigError(
                f"vLLM {releases.installed()} is not supported on Ascend; "
                f"use an image with vLLM and vllm-ascend {_RELEASE}"
            )
        refusals.check_settings(args.additional_config, os.environ, config)
        # vllm-ascend writes into the mapping that it is given.
        settings = copy.deepcopy(dict(args.additional_config))
        settings["afd"] = PatchOnUnpickle(settings["afd"])
        if config.role == "ffn":
            settings |= _OFF_ON_A_SHARD
            # The worker wants this share of the device free, for a KV cache that a shard lacks.
            args.gpu_memory_utilization = 0.01
        elif args.enable_expert_parallel and "VLLM_ASCEND_ENABLE_FLASHCOMM1" not in os.environ:
            # On attention that flag asks for sequence parallelism, which Ascend calls FlashComm.
            settings.setdefault("enable_flashcomm1", True)
        args.additional_config = settings
        _use_no_whole_graphs(args)

    def adjust_config(self, vllm_config: Any, config: AFDConfig) -> None:
        from vllm_ascend.ascend_config import init_ascend_config

        refusals.check_config(vllm_config, config)
        if must_be_whole(vllm_config, config):
            # A forked worker keeps these derived settings; a spawned one derives them again.
            setattr(init_ascend_config(vllm_config), WHOLE, True)
            vllm_config.additional_config = {**vllm_config.additional_config, WHOLE: True}

    def prepare_process(self) -> None:
        experts.bind_ascend_factory()

    def claim_device(self, local_rank: int) -> torch.device:
        """Only names the device. NPUWorker selects it, once it has told CANN of its kernels."""
        npu: Any = vars(torch)["npu"]
        return torch.device("npu", local_rank % npu.device_count())

    def start_shard(self, vllm_config: Any, local_rank: int) -> torch.device:
        """vllm-ascend's worker patches vLLM and registers its layers. It gets no model runner."""
        from vllm_ascend.worker.worker import NPUWorker

        worker = NPUWorker(vllm_config, self.claim_device(local_rank).index, 0, self._new_store())
        device: torch.device = worker._init_device()
        names.init_workspace_manager(device)
        return device

    def building(self, device: torch.device) -> AbstractContextManager[object]:
        return experts.building(device)

    def adapt_experts(self, runner: Any, config: AFDConfig) -> None:
        if config.role == "ffn":
            experts.fit_to_shard(runner)
        else:
            experts.fit_to_attention(runner)

    def forward_context(self, vllm_config: Any, rows: int) -> AbstractContextManager[object]:
        from vllm_ascend.ascend_forward_context import set_ascend_forward_context

        context: AbstractContextManager[object]
        context = set_ascend_forward_context(None, vllm_config, num_tokens=rows)
        return context


def _use_no_whole_graphs(args: Any) -> None:
    """Keeps remote calls out of graphs, which would replay a stale answer.

    `adjust_config` would be too late: by then vllm-ascend has picked a compiler that captures
    graphs.
    """
    graphs = names.CUDAGraphMode
    compilation = args.compilation_config = copy.copy(args.compilation_config)
    in_pieces = (
        compilation.mode in (None, names.CompilationMode.VLLM_COMPILE)
        and compilation.splitting_ops is None
        and compilation.cudagraph_mode != graphs.NONE
        and args.optimization_level != 0
        and not args.enforce_eager
    )
    compilation.cudagraph_mode = graphs.PIECEWISE if in_pieces else graphs.NONE


PLATFORM = Ascend()
