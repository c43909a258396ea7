"""What a path consists of: an export on attention, and on a shard an access for each link."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from afd_runtime.connectors.base import Endpoint
from afd_runtime.connectors.mailbox import format
from afd_runtime.connectors.mailbox.memory import HostMemory, Memory, share_device_memory
from afd_runtime.connectors.mailbox.nixl.agent import Agent
from afd_runtime.connectors.mailbox.nixl.backend import FOR_HOST_MEMORY
from afd_runtime.connectors.mailbox.nixl.target import HostTarget
from afd_runtime.link.protocol.messages import Offer, Region
from afd_runtime.link.protocol.rows import RowLayout
from afd_runtime.link.server.guards import Budget

Steps = Iterator[object]
"""Work that yields wherever it would have to wait, so that a shard's loop can go on serving."""


class AttentionResources:
    """What the paths of one attention rank share. Each is made only if some path asks for it."""

    def __init__(self, geometry: format.Geometry, device: torch.device) -> None:
        self.geometry = geometry
        self.device = device
        self.control = HostMemory.shared(geometry.control_size, device)

    @functools.cached_property
    def device_memory(self) -> Memory:
        return share_device_memory(self.geometry.size, self.device)

    @functools.cached_property
    def host_target(self) -> HostTarget:
        return HostTarget(self.control.descriptor)


class ShardResources:
    """What the paths of one shard share."""

    def __init__(self, end: Endpoint) -> None:
        self.device = end.device
        self.budget = Budget(end.limits.queued_bytes)
        # The limit for one transfer of a new link. Attention must outwait a timeout on two paths.
        self.connect_seconds = end.config.options.link_timeout_seconds / 3

    @functools.cached_property
    def host_agent(self) -> Agent:
        return Agent(FOR_HOST_MEMORY)


class Export(abc.ABC):
    """Attention's side of a path. It is never replaced, since graphs hold its address."""

    address: int
    """The address of the first box, as attention's device sees it."""

    @abc.abstractmethod
    def region(self) -> Region:
        """What a shard needs in order to reach the boxes. Raises OSError if none can now."""

    def progress(self) -> None:  # noqa: B027 (optional)
        """Let a transport that has no thread do its work. It is called often during a handshake."""

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Inside this, `progress` must do nothing, because a shard is probing the path."""
        return contextlib.nullcontext()

    def close(self) -> None:  # noqa: B027 (optional)
        """No shard will link again."""


class OfferedBox:
    """Where one link's call, lane and control words lie on one path, as offsets in `region`."""

    def __init__(self, layout: RowLayout, offer: Offer, path_name: str, path: int) -> None:
        self.geometry = format.Geometry(layout, offer.boxes, offer.capacity)
        self.region = offer.regions[path_name]
        self.call = self.geometry.call_offset(offer.box)
        self.lane = self.geometry.lane_offset(offer.box, offer.lane)
        self.posted = format.control_offset(offer.box, format.POSTED + path)
        self.echo = format.control_offset(offer.box, format.ECHO + path * format.LANES + offer.lane)
        self.flag = format.control_offset(offer.box, format.FLAG)
        self.batch_rows = format.control_offset(offer.box, format.BATCH_ROWS)


class Access(abc.ABC):
    """A shard's side of a path, to one box. Only the shard's loop may call it, except `close`."""

    rows: int
    """Where the shard's device finds the call's rows."""
    lane: int
    """Where it leaves the answer."""
    echo = flag = 0
    """Where the device signals the answer, or 0 if `answered` sends the signals itself."""
    is_fetching = False
    """A call's rows are on their way, and need more polls to arrive."""
    is_answering = False
    """An answer is on its way, and needs more polls to arrive."""

    def connect(self) -> Steps:
        """Raises OSError if the box cannot be reached."""
        return iter(())

    def probe(self) -> Steps:
        """Runs while attention's export is paused. Raises OSError if the path needs its CPU."""
        return iter(())

    @abc.abstractmethod
    def poll(self) -> int:
        """The word of a new call whose rows can be read, or 0. It never blocks."""

    @abc.abstractmethod
    def answered(self) -> None:
        """The device has written the answer to `lane`."""

    def disconnect(self) -> Steps:
        """Once this has ended, nothing of attention's will be touched again."""
        return iter(())

    @abc.abstractmethod
    def close(self) -> None:
        """Free what is slow to free. The link's own thread calls this, last."""


OpenAccess = Callable[[OfferedBox], Access]
"""Raises OSError, with the reason, if the path cannot serve this link."""


@dataclass(frozen=True)
class Path:
    """Both factories raise OSError, with the reason, if this process cannot use the path at all."""

    name: str
    transport: str
    """The value of the option `transport` that allows this path and no other."""
    export: Callable[[AttentionResources], Export]
    opener: Callable[[ShardResources], OpenAccess]
    checks_rows: bool = False
    """Writes may land out of order, so attention checks each row; see checks.py. The shard adds
    check values only if its `Access.flag` is 0, so the two must go together."""
    is_probed: bool = False
    """A link takes this path only if `Access.probe` passes."""
