"""Makes vLLM 0.35 use its standalone CPU runner, with the kernels that it is handed.

On x86, 0.35 otherwise insists on triton-cpu. The standalone runner is meant for other CPUs, but
nothing in it depends on the architecture. 0.30 needs none of this.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable

from afd_runtime.vllm_compat import releases
from afd_runtime.vllm_compat.patching import RunsOnUnpickle, original, replace


def is_standalone() -> bool:
    return releases.installed() != "0.30"


@functools.cache
def select() -> None:
    """Every process that checks an engine's configuration, or runs a worker, must call this."""
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    check = original(CpuPlatform, "check_and_update_config", ("vllm_config",)).__func__
    # The check's other uses of the architecture only turn on compiled kernels, which we lack.
    other = type(
        "OtherCpu",
        (CpuPlatform,),
        {"get_cpu_architecture": staticmethod(lambda: CpuArchEnum.OTHER)},
    )
    replace(CpuPlatform, "check_and_update_config", staticmethod(functools.partial(check, other)))
    replace(CpuPlatform, "uses_standalone_cpu_model_runner", staticmethod(lambda: True))
    _share_memory_nodes()


def _share_memory_nodes() -> None:
    """vLLM gives each data-parallel rank NUMA nodes of its own, and stops if a host has too few.

    The plugin leaves that binding to the kubelet, so all ranks may use the same nodes.
    """
    from vllm.utils import cpu_resource_utils

    name = "get_visible_memory_node"
    visible = original(cpu_resource_utils, name, ("assigned_node_ids",))
    replace(cpu_resource_utils, name, lambda assigned_node_ids=None: visible())


class SelectOnUnpickle(RunsOnUnpickle):
    run = staticmethod(select)


def install_kernels(kernels: Iterable[Callable[..., object]]) -> None:
    """Each kernel has the name of vLLM's without `_cpu`, and the same parameters."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
    from vllm.v1.worker.cpu import sampler

    select()
    ops = importlib.import_module("vllm._cpu_ops")
    for kernel in kernels:
        replace(ops, f"{kernel.__name__}_cpu", kernel, tuple(inspect.signature(kernel).parameters))
    # vLLM would take a compiled kernel on Arm, and Triton's wherever a GPU's Triton is installed.
    replace(
        sampler,
        "apply_top_k_top_p",
        lambda logits, k, p, **_: apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync=True),
        takes=("logits", "k", "p"),
    )
