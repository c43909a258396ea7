"""Measurements taken inside a role's process."""

import functools
import os
from pathlib import Path

import torch


def tally_allocations(folder):
    """Write down the bytes of all real tensors made while the model is built, even if freed."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    class Tally(TorchDispatchMode):
        total = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            # Weights start as empty tensors; tables such as RoPE's are computed.
            if function is torch.ops.aten.empty.memory_format and not result.is_meta:
                self.total += result.nbytes
            return result

    create = BaseModelLoader.create_model

    @functools.wraps(create)
    def tallied(*args, **kwargs):
        with Tally() as tally:
            model = create(*args, **kwargs)
        Path(folder, str(os.getpid())).write_text(str(tally.total))
        return model

    BaseModelLoader.create_model = tallied
