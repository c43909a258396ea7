"""How a shard reaches one box: directly here, and through NIXL in nixl.py."""

from typing import Protocol

import torch

from afd_runtime.connectors.mailbox import format
from afd_runtime.connectors.mailbox.memory import HostMemory, open_device_memory
from afd_runtime.link.protocol.messages import Offer


class Access(Protocol):
    """Addresses are as the shard's device sees them. Only the shard's loop calls it."""

    rows: int
    lane: int
    echo: int
    """With `flag`, 0 if the device cannot reach it."""
    flag: int

    def attach(self) -> bool:
        """Called until it says that the box can be reached."""

    def poll(self) -> int:
        """The word of a new call whose rows can be read, or 0. It never blocks."""

    def answered(self, word: int) -> None:
        """The lane is filled."""

    def detach(self) -> bool:
        """Called until it says that nothing of attention's will be touched again."""

    def close(self) -> None:
        """Free what is slow to free. The link's own thread calls this, last."""


class DirectAccess:
    """The shard's kernels read and write attention's memory, and the host only watches."""

    def __init__(self, offer: Offer, geometry: format.Geometry, device: torch.device) -> None:
        if not offer.near_handle:
            raise OSError("attention offers only NIXL")
        self._control = HostMemory.open(offer.control_handle, geometry.control_size, device)
        try:
            self._near = open_device_memory(offer.near_handle, geometry.size, device)
        except OSError:
            self._control.close()
            raise
        box, control = offer.box, self._control.address
        self.rows = self._near.address + geometry.call_offset(box)
        self.lane = self._near.address + geometry.lane_offset(box, offer.lane)
        self.echo = control + format.control_offset(box, format.echo_word(format.NEAR, offer.lane))
        self.flag = control + format.control_offset(box, format.FLAG)
        posted = format.control_offset(box, format.POSTED + format.NEAR)
        self._posted = self._control.bytes[posted : posted + 8].cast("q")
        self._taken = 0
        self._busy = False

    def attach(self) -> bool:
        return True

    def poll(self) -> int:
        word = self._posted[0]
        if not word or word == self._taken or self._busy:
            return 0
        self._taken, self._busy = word, True
        return word

    def answered(self, word: int) -> None:
        self._busy = False

    def detach(self) -> bool:
        return True

    def close(self) -> None:
        self._near.close()
        self._control.close()
