"""An unsplit engine on a CPU. It is stock vLLM, but for the kernels that the wheel lacks."""

import functools
from collections.abc import Callable
from typing import Any

from afd_runtime.config import CPU_KERNELS_KEY
from afd_runtime.platforms.cpu import fit_arguments, fit_config
from afd_runtime.platforms.cpu.install import install_kernels
from afd_runtime.vllm_compat.workers import extend_worker, extended_class


def configure(engine_args: Any, create: Callable[[], Any]) -> Any:
    fit_arguments(engine_args)
    vllm_config = create()
    fit_config(vllm_config, CPU_KERNELS_KEY, runs_attention=True)
    extend_worker(vllm_config, __name__)
    return vllm_config


@functools.cache
def __getattr__(name: str) -> type:
    return extended_class(name, UnsplitWorker)


class UnsplitWorker:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        install_kernels()
        super().__init__(*args, **kwargs)
