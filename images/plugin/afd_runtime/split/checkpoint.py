"""What a role has really loaded, as seen while it loads."""

import hashlib
import re
from pathlib import Path
from typing import Any

import torch

from afd_runtime.vllm_compat.loader import watch_folder

SNAPSHOT = re.compile(r"/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/?$")
SAMPLE_VALUES = 256


class Checkpoint:
    """A hub's commit names its weights. Those from anywhere else are known only by samples."""

    def __init__(self) -> None:
        self.commit: str | None = None
        self._sum: int | None = None

    def watch(self, loader: Any) -> None:
        """The branch that was asked for says less: it moves, and the hub may not say where to."""
        watch_folder(loader, self._note_commit)

    def _note_commit(self, folder: Path) -> None:
        if snapshot := SNAPSHOT.search(str(folder)):
            self.commit = snapshot["commit"]

    def sample(self, name: str, tensor: torch.Tensor) -> None:
        """Each role must see every tensor, its own or not, though in any order."""
        if self.commit:
            return
        # A tensor of three or more dimensions holds all of a layer's experts.
        parts = tensor.flatten(1) if tensor.dim() > 2 else tensor.reshape(1, -1)
        # From the middle, since a table's first rows can be padding, and zero.
        start = max(parts.shape[1] - SAMPLE_VALUES, 0) // 2
        values = parts[:, start : start + SAMPLE_VALUES].contiguous().view(torch.uint8)
        digest = hashlib.sha256(name.encode(errors="replace") + values.cpu().numpy().tobytes())
        self._sum = ((self._sum or 0) + int.from_bytes(digest.digest()[:8])) % 2**64

    @property
    def digest(self) -> str | None:
        return None if self._sum is None else f"{self._sum:016x}"
