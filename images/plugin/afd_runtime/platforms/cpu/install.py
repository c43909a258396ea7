"""Puts the PyTorch kernels where vLLM looks for its compiled ones."""

from torch import Tensor
from torch.nn import functional

from afd_runtime.platforms.cpu import attention, batches, drafts, experts, routing, states
from afd_runtime.vllm_compat import cpu


def install_kernels() -> None:
    cpu.install_kernels(
        {
            "map_slots": attention.map_slots,
            "store": attention.store,
            "attend": attention.attend,
            "attend_latent": attention.attend_latent,
            "apply_experts": experts.apply_experts,
            "choose": routing.choose_experts,
            "convolve_step": states.convolve_step,
            "scan_step": states.scan_step,
            "scan": states.scan,
            "normalize": _normalize,
            "attend_linearly": states.attend_linearly,
        },
        activations=experts.ACTIVATIONS,
    )
    batches.install()
    drafts.install()


def _normalize(out: Tensor, rows: Tensor, weight: Tensor, epsilon: float) -> None:
    out.copy_(functional.rms_norm(rows, weight.shape, weight, epsilon))
