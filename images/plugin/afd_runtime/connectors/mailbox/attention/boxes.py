"""Attention's boxes, and what it tells a shard about them."""

from afd_runtime.connectors.base import Endpoint
from afd_runtime.connectors.mailbox.format import (
    CONTROL_WORDS,
    ECHO,
    FAR,
    NEAR,
    POSTED,
    SIDE,
    Geometry,
)
from afd_runtime.connectors.mailbox.memory import HostMemory, share_device_memory
from afd_runtime.connectors.mailbox.nixl.backend import nixl_package
from afd_runtime.connectors.mailbox.nixl.target import Exposure, Target
from afd_runtime.link.protocol.framing import LinkError
from afd_runtime.link.protocol.messages import Offer


class Boxes:
    """They last as long as the process, since graphs hold their addresses."""

    def __init__(self, end: Endpoint) -> None:
        config, device = end.config, end.device
        self.shards = config.shards
        count = config.shards * config.microbatches
        self.geometry = Geometry.fit(end.plan.layout, count, config.options.mailbox_rows)
        size = self.geometry.size
        self.control = HostMemory.shared(self.geometry.control_size, device)
        by_ipc = config.options.transport != "nixl"
        self._near = share_device_memory(size, device) if by_ipc else None
        self._far = self._target = None
        if package := nixl_package(config):
            self._far = HostMemory.shared(size, device)
            self._target = Target(package, [self.control.descriptor, self._far.descriptor])
        self.addresses = [side.address if side else 0 for side in (self._near, self._far)]
        words = self.control.bytes.cast("q")
        self.words = [words[box * CONTROL_WORDS :][:CONTROL_WORDS] for box in range(count)]
        self.first_side = NEAR if by_ipc else FAR
        for control in self.words:
            control[SIDE] = self.first_side

    def index(self, slot: int, shard: int) -> int:
        return slot * self.shards + shard

    def unanswered(self, box: int) -> int:
        word = self._posted(box)
        return 0 if word in self.words[box][ECHO:SIDE] else word

    def answered(self, box: int) -> bool:
        word = self._posted(box)
        return word != 0 and word in self.words[box][ECHO:SIDE]

    def _posted(self, box: int) -> int:
        """An answered call stays posted until the layer's other shards have answered too."""
        return max(self.words[box][POSTED : POSTED + 2])

    def offer(self, box: int, lane: int) -> Offer:
        try:
            exposure = self._target.exposure() if self._target else Exposure(b"", [0, 0])
        except OSError as error:
            raise LinkError(str(error)) from None
        return Offer(
            boxes=self.geometry.boxes,
            capacity=self.geometry.capacity,
            box=box,
            lane=lane,
            control_handle=self.control.handle,
            near_handle=self._near.handle if self._near else b"",
            control_address=exposure.addresses[0],
            far_address=exposure.addresses[1],
            nixl_metadata=exposure.metadata,
        )

    def withdraw(self) -> None:
        if self._target:
            self._target.close()
