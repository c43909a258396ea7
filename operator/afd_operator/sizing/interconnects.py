"""A model of bandwidth and latency: the seconds that rows spend moving between devices."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from afd_operator.sizing.cards import Limits
from afd_operator.sizing.model import VALUE_BYTES, Model
from afd_operator.sizing.profile import REFERENCE, Device, find_device
from afd_operator.sizing.steps import GIGA, MICRO

Transport = Literal["nixl", "nixl-device", "ipc", "hccl"]
NetworkName = Literal["tcp", "rdma", "nvlink"]
TRANSPORT_OVER: dict[NetworkName, Transport] = {
    "tcp": "nixl",
    "rdma": "nixl-device",
    "nvlink": "nixl-device",
}

# Assumed, not measured, because measuring them takes more than one device.
_COLLECTIVE_SECONDS = 10 * MICRO
_NETWORK_COLLECTIVE_SECONDS = 30 * MICRO
_HCCL_TRIP_US = 430
# What each attention rank after the first adds to a shard's batch, apart from its bytes. With NIXL
# it is the work of the shard's one thread. The figure for hccl is assumed.
_RANK_US: dict[Transport, float] = {"ipc": 2, "nixl-device": 50, "nixl": 50, "hccl": 10}


@dataclass(frozen=True)
class Interconnect:
    """What carries rows between an attention rank and a shard."""

    transport: Transport
    # The fixed cost of one call, there and back.
    trip_seconds: float
    gbps: float

    def busy_seconds(self, size: float, ranks: int = 1) -> float:
        """How long the busier end takes to move `size` bytes each way, for that many ranks."""
        return 2 * size / (self.gbps * GIGA) + (ranks - 1) * _RANK_US[self.transport] * MICRO


@dataclass(frozen=True)
class Network:
    """What joins the pods. Split and unsplit layouts both move their rows over it."""

    name: NetworkName
    gbps: float
    # Where that rate comes from, in words for the report.
    basis: str


def network_between(
    attention: Device, ffn: Device, name: NetworkName, gbps: float | None = None
) -> Network:
    """`gbps` replaces the published or profiled rate."""
    # NVLink is as fast across a rack as it is between the cards of one node.
    rate = interconnect_between(attention, ffn, "ipc" if name == "nvlink" else TRANSPORT_OVER[name])
    basis = "a profile" if name == "tcp" else "published limits"
    return Network(name, gbps or rate.gbps, "--interconnect-gbytes" if gbps else basis)


def interconnect_between(
    attention: Device, ffn: Device, transport: Transport, gbps: float | None = None
) -> Interconnect:
    """`gbps` replaces the published or profiled rate."""
    shipped = find_device(REFERENCE).trips
    assert shipped and shipped.nixl_device_us, "the shipped profile has them"
    trips = ffn.trips or attention.trips or shipped
    network = min(attention.limits.network_gbps, ffn.limits.network_gbps)
    trip_us, rate = {
        "ipc": (trips.ipc_us, min(attention.limits.peer_gbps, ffn.limits.peer_gbps)),
        "nixl-device": (trips.nixl_device_us or shipped.nixl_device_us, network),
        "nixl": (trips.nixl_us, min(trips.nixl_gbps, network)),
        "hccl": (_HCCL_TRIP_US, network),
    }[transport]
    return Interconnect(transport, trip_us * MICRO, gbps or rate)


def row_bytes(model: Model, is_routed: bool = False) -> int:
    """A row that attention routes itself has the experts' width, which may be a latent one."""
    return model.row_width("routed" if is_routed else "dense") * VALUE_BYTES


@functools.cache
def chance_of_reaching(experts: int, experts_per_token: int, held: int) -> float:
    """The chance that a row picks at least one of the `held` experts of a rank."""
    return 1 - math.comb(experts - held, experts_per_token) / math.comb(experts, experts_per_token)


def all_reduces(model: Model, limits: Limits, rows: float, ranks: int) -> float:
    """A step's seconds in all-reduces: one follows each attention layer and each FFN."""
    if ranks == 1:
        return 0
    size = 2 * rows * row_bytes(model) * (ranks - 1) / ranks
    each = _COLLECTIVE_SECONDS + size / (limits.peer_gbps * GIGA)
    return (model.attention_layers + model.ffn_layers) * each


def dispatch_and_combine(
    model: Model, rows: float, peers: Sequence[tuple[int, float]], is_all_to_all: bool
) -> float:
    """One layer's seconds to send a rank's rows to their experts and back, in an unsplit server.

    `peers` counts the other ranks in its pod, then those outside it, each with the rate to them.
    Without an all-to-all, vLLM gathers every row on every rank.
    """
    (near, _), (far, _) = peers
    chance, held = 1.0, model.experts_on_a_rank(1 + near + far)
    if is_all_to_all:
        chance = chance_of_reaching(model.experts, model.experts_per_token, held)
    to_each = rows * chance * row_bytes(model, True) / GIGA
    moving = to_each * max(ranks / gbps for ranks, gbps in peers)
    return 2 * (moving + (_NETWORK_COLLECTIVE_SECONDS if far else _COLLECTIVE_SECONDS))
