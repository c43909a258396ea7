"""The seconds that rows spend between devices, in one layer."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

from afd_operator.sizing.cards import Limits
from afd_operator.sizing.model import VALUE_BYTES, Model
from afd_operator.sizing.profile import REFERENCE, Device, find_device
from afd_operator.sizing.steps import GIGA, MICRO

Transport = Literal["nixl", "nixl-device", "ipc", "hccl"]

# Assumed, not measured: these need more than one device.
_COLLECTIVE_SECONDS = 10 * MICRO
_NETWORK_COLLECTIVE_SECONDS = 30 * MICRO
_CALLER_SECONDS = 10 * MICRO
_HCCL_TRIP_US = 430


@dataclass(frozen=True)
class Link:
    """Between an attention rank and a shard."""

    transport: Transport
    trip_seconds: float
    gbps: float
    # Where that rate comes from.
    basis: str = ""

    def busy(self, size: float, callers: int = 1) -> float:
        """How long the busier end is taken up by `size` bytes out and as many back."""
        return 2 * size / (self.gbps * GIGA) + (callers - 1) * _CALLER_SECONDS


def link_between(
    attention: Device, ffn: Device, transport: Transport, gbps: float | None = None
) -> Link:
    """`gbps` is the user's own figure for the rate."""
    shipped = find_device(REFERENCE).trips
    assert shipped, "the shipped profile has them"
    assert shipped.nixl_device_us
    trips = ffn.trips or attention.trips or shipped
    ends = attention.limits, ffn.limits
    network = min(end.network_gbps for end in ends)
    trip_us, rate, basis = {
        "ipc": (trips.ipc_us, min(end.peer_gbps for end in ends), "published limits"),
        "nixl-device": (
            trips.nixl_device_us or shipped.nixl_device_us,
            network,
            "published limits",
        ),
        "nixl": (trips.nixl_us, min(trips.nixl_gbps, network), "a profile"),
        "hccl": (_HCCL_TRIP_US, network, "published limits"),
    }[transport]
    return Link(transport, trip_us * MICRO, gbps or rate, "--link-gbytes" if gbps else basis)


def row_bytes(model: Model) -> int:
    return model.hidden * VALUE_BYTES


@functools.cache
def chance_of_reaching(experts: int, experts_per_token: int, held: int) -> float:
    """That a row picks at least one of a rank's experts."""
    return 1 - math.comb(experts - held, experts_per_token) / math.comb(experts, experts_per_token)


def all_reduce(model: Model, limits: Limits, rows: float, ranks: int) -> float:
    if ranks == 1:
        return 0
    size = 2 * rows * row_bytes(model) * (ranks - 1) / ranks
    return _COLLECTIVE_SECONDS + size / (limits.peer_gbps * GIGA)


def has_all_to_all(model: Model, limits: Limits, ranks: int) -> bool:
    """Without it, vLLM gathers every row on every rank."""
    return limits.all_to_all and not model.experts % ranks


def dispatch_and_combine(model: Model, limits: Limits, rows: float, ranks: int) -> float:
    """Of one rank's rows in an unsplit server, straight from device to device."""
    chance = 1.0
    if has_all_to_all(model, limits, ranks):
        chance = chance_of_reaching(model.experts, model.experts_per_token, model.experts // ranks)
    near = min(ranks, limits.devices_on_a_node)
    to_each = rows * chance * row_bytes(model) / GIGA
    moving = to_each * max((near - 1) / limits.peer_gbps, (ranks - near) / limits.network_gbps)
    return 2 * (moving + (_NETWORK_COLLECTIVE_SECONDS if ranks > near else _COLLECTIVE_SECONDS))
