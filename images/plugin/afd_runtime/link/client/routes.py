"""Which copy of each shard an attention rank calls, and what happens when there is none."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from afd_runtime.config import AFDConfig
from afd_runtime.link.client.discovery import Peer, Peers
from afd_runtime.link.protocol.framing import LinkError, Wire
from afd_runtime.link.protocol.handshake import Identity, introduce
from afd_runtime.link.protocol.messages import Attach
from afd_runtime.log import logger
from afd_runtime.metrics import AttentionMetrics
from afd_runtime.threads import spawn

REBALANCE_SECONDS = (0.5, 3.0)
"""Each client looks at a random moment in this range, so that few move at once."""
CHECK_SECONDS = 0.25
SHUN_SECONDS = 1.0


class FailoverError(RuntimeError):
    """A call has no sound answer, and will get none: as a rule, failover_seconds have passed."""


class Channel(Protocol):
    def close(self) -> None:
        """Interrupt whatever uses the channel. Any thread may call this, more than once."""


C = TypeVar("C", bound=Channel)


@dataclass(eq=False)
class Link(Generic[C]):
    peer: Peer
    channels: Sequence[C]
    """One for each microbatch."""
    broken: bool = False

    def close(self) -> None:
        for channel in self.channels:
            channel.close()


class Route(Generic[C]):
    """Keeps one link to one shard index, in whichever set suits best."""

    def __init__(
        self,
        shard: int,
        config: AFDConfig,
        identity: Identity,
        peers: Peers,
        open_channel: Callable[[Wire, int, int], C],
        metrics: AttentionMetrics,
    ) -> None:
        self.shard = shard
        self._config = config
        self._identity = identity
        self._peers = peers
        self._open_channel = open_channel
        self._wake = peers.changed[shard]
        self._linked = threading.Condition()
        self._shunned_until: dict[Peer, float] = {}
        self._stopped = False
        self.link: Link[C] | None = None
        self.lost_at: float | None = None
        self.last_error = ""
        # A colocated pod must not turn ready on another pod's shards. An update would then delete
        # that pod, and a pod whose own shards cannot start would look sound.
        self.awaits_own_shard = config.colocated
        label = str(shard)
        metrics.link_up.labels(label).set_function(lambda: self.link is not None)
        metrics.candidates.labels(label).set_function(lambda: len(peers.live(shard)))

    def start(self) -> None:
        spawn("route", self._keep_linked)

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def wait(self, deadline: float) -> Link[C] | None:
        with self._linked:
            while self.link is None or self.link.broken:
                if not self._linked.wait(deadline - time.monotonic()):
                    return None
            return self.link

    def report(self, link: Link[C], error: Exception) -> None:
        if not link.broken:
            link.broken = True
            self.last_error = f"the link to {link.peer} failed: {error}"
            logger.warning("Shard %d: %s", self.shard, self.last_error)
            self._wake.set()

    def _keep_linked(self) -> None:
        next_look = 0.0
        while not self._stopped:
            self._wake.clear()
            now = time.monotonic()
            if self.link and (self.link.broken or not self.link.peer.alive):
                self._shun(self.link.peer)
                self._switch(None)
            may_rebalance = now >= next_look
            if may_rebalance:
                next_look = now + random.uniform(*REBALANCE_SECONDS)
            if peer := self._better_peer(may_rebalance):
                self._try(peer)
            else:
                self._wake.wait(CHECK_SECONDS)
        self._switch(None)

    def _better_peer(self, may_rebalance: bool) -> Peer | None:
        now = time.monotonic()
        self._shunned_until = {p: until for p, until in self._shunned_until.items() if until > now}
        usable = [
            peer
            for peer in self._peers.live(self.shard)
            if peer.alive and peer not in self._shunned_until
        ]
        if own := next((p for p in usable if p.is_own and not p.status.draining), None):
            return None if self.link and self.link.peer is own else own
        if self.awaits_own_shard:
            return None
        random.shuffle(usable)
        best = min(usable, key=lambda p: (p.status.draining, p.status.links), default=None)
        if best is None or self.link is None:
            return best
        current = self.link.peer
        if best is current or best.status.draining:
            return None
        evens_out = may_rebalance and best.status.links + 1 < current.status.links
        return best if current.status.draining or evens_out else None

    def _try(self, peer: Peer) -> None:
        options = self._config.options
        link: Link[C] = Link(peer, [])
        try:
            for slot in range(self._config.microbatches):
                wire = Wire.connect(peer.address, options.link_timeout_seconds)
                welcome = introduce(wire, self._identity, Attach(slot, peer.status.links))
                if welcome.shard != self.shard:
                    raise LinkError(f"the address now belongs to shard {welcome.shard}")
                peer.status = welcome.status
                if welcome.declined:
                    link.close()
                    return
                link.channels = [*link.channels, self._open_channel(wire, self.shard, slot)]
        except LinkError as error:
            link.close()
            self._shun(peer)
            reason = f"cannot link to {peer}: {error}"
            if reason != self.last_error:
                logger.warning("Shard %d: %s", self.shard, reason)
            self.last_error = reason
            return
        logger.info("Shard %d: linked to %s by %s", self.shard, peer, link.channels[0])
        self.last_error = ""
        self.awaits_own_shard = False
        self._switch(link)

    def _shun(self, peer: Peer) -> None:
        self._shunned_until[peer] = time.monotonic() + SHUN_SECONDS

    def _switch(self, link: Link[C] | None) -> None:
        """A call in flight on the old link fails and is sent again, as after a fault."""
        with self._linked:
            old, self.link = self.link, link
            self.lost_at = None if link else time.monotonic()
            if old:
                old.broken = True
            self._linked.notify_all()
        if old:
            old.close()


class Routes(Generic[C]):
    """The routes to all shards of a set, and whether together they make this rank ready."""

    def __init__(
        self,
        config: AFDConfig,
        identity: Identity,
        open_channel: Callable[[Wire, int, int], C],
        metrics: AttentionMetrics,
    ) -> None:
        self._peers = Peers(config, identity)
        self._routes = [
            Route(shard, config, identity, self._peers, open_channel, metrics)
            for shard in range(config.shards)
        ]
        self._was_complete = False
        self._given_up: FailoverError | None = None
        self.stopped = threading.Event()
        # Even failover_seconds: 0 leaves the time to turn to a spare.
        self.patience = max(config.failover_seconds, config.options.link_timeout_seconds)

    def __getitem__(self, shard: int) -> Route[C]:
        return self._routes[shard]

    def start(self) -> None:
        self._peers.start()
        for route in self._routes:
            route.start()

    def stop(self) -> None:
        self.stopped.set()
        self._peers.stop()
        for route in self._routes:
            route.stop()

    def not_ready(self) -> str | None:
        """A rank that has had a complete set stays ready until its patience runs out."""
        missing = next((route for route in self._routes if route.link is None), None)
        self._was_complete |= missing is None
        if missing is None or self._was_complete:
            return self.expired()
        return f"shard {missing.shard} is not linked: {self._trouble(missing)}"

    def give_up(self, error: FailoverError) -> None:
        """For a call that waits where no exception can reach it."""
        self._given_up = error

    def check(self) -> None:
        if self._given_up is not None:
            raise self._given_up

    def expired(self) -> str | None:
        if self._given_up is not None:
            return str(self._given_up)
        for route in self._routes:
            lost_at = route.lost_at
            if self._was_complete and lost_at and time.monotonic() - lost_at > self.patience:
                return str(self.failure(route.shard))
        return None

    def failure(self, shard: int) -> FailoverError:
        return FailoverError(
            f"no FFN answered for shard {shard} within {self.patience:g} s: "
            f"{self._trouble(self._routes[shard])}"
        )

    def _trouble(self, route: Route[C]) -> str:
        reachable = self._peers.live(route.shard)
        if reachable and route.last_error:
            return route.last_error
        return self._peers.trouble(own_only=route.awaits_own_shard)
