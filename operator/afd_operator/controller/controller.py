"""Keeps the cache true, and runs a pass over each resource that needs one."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from afd_operator.api.names import Json
from afd_operator.controller import kueue, metrics, orphans
from afd_operator.controller.autoscaling import METRICS
from afd_operator.controller.events import Events
from afd_operator.controller.handshakes import HANDSHAKE
from afd_operator.controller.nodes import Cordons
from afd_operator.controller.paths import PATHS
from afd_operator.controller.poller import Poller
from afd_operator.controller.reconcile import Outcome, Reconciliation, Surroundings
from afd_operator.controller.successors import USE
from afd_operator.kube.cache import Cache, Key, slim
from afd_operator.kube.client import Client, Refused, Unanswered
from afd_operator.kube.kinds import JOB, NODE, OPTIONAL, POD, REQUIRED, Kind
from afd_operator.kube.queue import WorkQueue
from afd_operator.kube.streams import Streams
from afd_operator.manifests.defaults import Images

logger = logging.getLogger(__name__)

_WORKERS = 8
# Mostly a safety net: changes arrive by watch, and a watch that starts over asks for a list itself.
RESYNC_SECONDS = 120.0
_LIST_AGAIN_SECONDS = 1.0
_STALLED_SECONDS = 3 * RESYNC_SECONDS


@dataclass(frozen=True)
class Scope:
    # Empty: all.
    namespaces: Sequence[str]
    watches_nodes: bool


class Controller:
    """Every replica keeps a cache. Only one whose client may write runs passes."""

    def __init__(self, client: Client, images: Images, scope: Scope) -> None:
        self._client = client
        self._scopes: Sequence[str | None] = scope.namespaces or [None]
        self.watches_nodes = scope.watches_nodes
        self._queue: WorkQueue[Key] = WorkQueue()
        self._cache = Cache(changed=self._queue.add)
        handshakes, paths = Poller(HANDSHAKE, self._queue.add), Poller(PATHS, self._queue.add)
        uses, cordons = Poller(USE, self._queue.add), Cordons(self._node_changed)
        scrapers = {port: Poller(question, self._queue.add) for port, question in METRICS.items()}
        self._around = Surroundings(
            client, self._cache, Events(client), cordons, handshakes, paths, uses, scrapers, images
        )
        self._list_wanted = asyncio.Event()
        self.listed = asyncio.Event()
        # An API server that was away may come back with an etcd that was restored from a backup.
        self.streams = Streams(relisted=self._list_wanted.set, interrupted=self._wait_for_list)
        # The cache may lack pods that exist, and planning would duplicate them: for all resources
        # after another's term or an outage, and for one after a write with no answer. A list
        # settles that.
        self._term = self._listed_in_term = 0
        self._doubted: set[Key] = set()
        self._put_off: set[Key] = set()
        self._gave_way: set[Key] = set()
        self._listed_at = self._passed_at = time.monotonic()
        metrics.WAITING.set_function(lambda: self._queue.waiting)
        for condition in ("Ready", "Available", "Progressing", "Degraded"):
            metrics.CONDITIONS.labels(condition).set_function(partial(self._count, condition))

    def observe(self, kind: Kind, change: str | None, body: Json) -> None:
        if kind == NODE:
            self._around.cordons.see(body, deleted=change == "DELETED")
        elif change == "DELETED":
            self._cache.remove(kind, body)
        else:
            self._cache.put(kind, body)

    def begin_term(self) -> None:
        self._passed_at = time.monotonic()
        self._wait_for_list()

    def why_unhealthy(self) -> str | None:
        now = time.monotonic()
        if not self.listed.is_set():
            return "has not yet listed the cluster's objects; see the log"
        if (age := now - self._listed_at) > _STALLED_SECONDS:
            return f"last listed the cluster's objects {age:.0f} s ago; see the log"
        # Each resync gives every resource a pass.
        has_work = self._client.may_write() and self._cache.deployments()
        if has_work and (age := now - self._passed_at) > _STALLED_SECONDS:
            return f"last finished a pass {age:.0f} s ago; see the log"
        return None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._list_forever())
            tasks.create_task(self._resync_forever())
            tasks.create_task(self._around.events.post_forever(lambda: self._queue.waiting > 0))
            for poller in self._around.pollers:
                tasks.create_task(poller.ask_forever())
            for _ in range(_WORKERS):
                tasks.create_task(self._work_forever())

    def _wait_for_list(self) -> None:
        """No pass begins until a list has succeeded that began after this moment."""
        self._term += 1
        self._list_wanted.set()

    def _count(self, condition: str) -> int:
        statuses = (self._cache.deployment(key) or {} for key in self._cache.deployments())
        found = (each for body in statuses for each in body.get("status", {}).get("conditions", []))
        return sum((each["type"], each["status"]) == (condition, "True") for each in found)

    def _node_changed(self, node: str) -> None:
        for key in self._cache.deployments():
            if any(pod["spec"].get("nodeName") == node for pod in self._cache.labelled(POD, key)):
                self._queue.add(key)

    async def _resync_forever(self) -> None:
        while True:
            await asyncio.sleep(RESYNC_SECONDS)
            self._list_wanted.set()
            if not (keys := self._cache.deployments()):
                self._passed_at = time.monotonic()
            for key in keys:
                self._queue.add(key)

    async def _list_forever(self) -> None:
        complaint = None
        while True:
            self._list_wanted.clear()
            term, doubted = self._term, set(self._doubted)
            try:
                await self._list_everything()
            except (Refused, Unanswered) as error:
                if complaint != (complaint := str(error)):
                    logger.error("Cannot list, and will keep trying: %s", error)
                self._list_wanted.set()
            else:
                complaint, self._listed_at, self._listed_in_term = None, time.monotonic(), term
                metrics.LISTED.set_to_current_time()
                self._doubted -= doubted
                for key in doubted & self._put_off:
                    self._put_off.remove(key)
                    self._queue.add(key)
                self.listed.set()
            await asyncio.sleep(_LIST_AGAIN_SECONDS)
            await self._list_wanted.wait()

    async def _list_everything(self) -> None:
        for scope in self._scopes:
            for kind in REQUIRED:
                try:
                    await self._list(kind, scope)
                except Refused as refusal:
                    if missing := refusal.status == HTTPStatus.NOT_FOUND:
                        self._cache.forget(kind)
                    hint = "; is the CRD installed? `afd crds` prints it" if missing else ""
                    raise Refused(refusal.status, f"{kind.plural}: {refusal}{hint}") from None
            for kind in (*OPTIONAL, JOB):
                # Whatever is wrong with it, only the resources that ask for it need to hear.
                try:
                    await self._list(kind, scope)
                except (Refused, Unanswered) as error:
                    logger.debug("Cannot list %s of %s: %s", kind.plural, kind.group, error)
                    if isinstance(error, Refused) and error.status == HTTPStatus.NOT_FOUND:
                        self._cache.forget(kind)
        if self.watches_nodes:
            await self._list_nodes()

    async def _list(self, kind: Kind, scope: str | None) -> None:
        items: list[Json] = []
        known = self._cache.newest_version(kind, scope)
        async for page in self._client.pages(kind, scope):
            items += (slim(kind, item) for item in page["items"])
        version = int(page["metadata"]["resourceVersion"])
        self._cache.replace(kind, scope, items, version, known)
        if version < known:
            logger.warning(
                "The %s went back from version %d to %d, as after a restore of etcd",
                *(kind.plural, known, version),
            )
            # The watches wait for versions that may be days away, and the cache may have taken the
            # answers to recent writes for old news.
            self.streams.start_over()
            self._wait_for_list()

    async def _list_nodes(self) -> None:
        cordons, names = self._around.cordons, []
        try:
            async for page in self._client.pages(NODE, None):
                for node in page["items"]:
                    names.append(node["metadata"]["name"])
                    if not self.listed.is_set():
                        # Later on the watch may know better than this list.
                        cordons.see(node)
        except Refused as refusal:
            if self.listed.is_set() or refusal.status != HTTPStatus.FORBIDDEN:
                raise
            logger.warning("Will not move pods off cordoned nodes: %s", refusal)
            self.watches_nodes = False
        cordons.keep_only(names)

    async def _work_forever(self) -> None:
        while True:
            key = await self._queue.take()
            await self.listed.wait()
            while not self._client.may_write() or self._listed_in_term != self._term:
                await asyncio.sleep(0.1)
            if key in self._doubted:
                self._put_off.add(key)
                self._queue.done(key, failed=True)
                continue
            with metrics.PASS_SECONDS.time():
                outcome = await self._try_pass(key)
            metrics.PASSES.labels("failed" if outcome.refused else "done").inc()
            self._passed_at = time.monotonic()
            again_in = None if outcome.wake_at is None else outcome.wake_at - time.time()
            self._queue.done(key, failed=outcome.refused, again_in=again_in)

    async def _try_pass(self, key: Key) -> Outcome:
        about = {"resource": str(key)}
        try:
            return await self._pass(key)
        except Unanswered as error:
            logger.warning("%s: will try again: %s", key, error, extra=about)
            self._doubted.add(key)
            self._list_wanted.set()
        except Refused as error:
            logger.warning("%s: will try again: %s", key, error, extra=about)
        except Exception:
            # One bad object must not stop the others.
            logger.exception("%s: will try again", key, extra=about)
        return Outcome(refused=True)

    async def _pass(self, key: Key) -> Outcome:
        resource, outcome = self._cache.deployment(key), Outcome()
        may_give_way = self._queue.waiting > 0 and key not in self._gave_way
        self._gave_way.discard(key)
        # Deletion is the garbage collector's work, by owner references.
        if resource is None or "deletionTimestamp" in resource["metadata"]:
            for poller in self._around.pollers:
                poller.follow(key, ())
            self._around.notes.pop(key, None)
            pods = self._cache.labelled(POD, key)
            for obstacle in await kueue.release_ended_groups(self._client, key.namespace, pods):
                logger.warning("%s: will try again: %s", key, obstacle.message)
                outcome = Outcome(refused=True)
            if resource:
                await orphans.release_revisions(self._client, self._cache, resource)
        else:
            outcome = await Reconciliation(self._around, resource).run(may_give_way=may_give_way)
        if outcome.gave_way:
            self._gave_way.add(key)
            self._queue.add(key)
        return outcome
