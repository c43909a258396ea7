"""Makes the writes for one resource, and puts each answer into the cache."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Sequence
from http import HTTPStatus

from afd_operator.api.names import Json
from afd_operator.api.resource import Metadata
from afd_operator.controller import drift
from afd_operator.controller.events import Events
from afd_operator.kube.cache import Cache, is_owned
from afd_operator.kube.client import Client, Refused
from afd_operator.kube.kinds import COMPANIONS, DEPLOYMENT, POD, SECRET, Kind, kind_of
from afd_operator.manifests.secret import link_secret
from afd_operator.planner.failures import HURRIED_GRACE_SECONDS
from afd_operator.planner.pods import Trouble
from afd_operator.planner.steps import Deletion

_LARGEST_BATCH = 16
_GONE = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


class Executor:
    """A refusal is noted in `obstacles`, and the work that does not depend on it goes on."""

    def __init__(self, client: Client, cache: Cache, events: Events, resource: Json) -> None:
        self._client = client
        self._cache = cache
        self._events = events
        self._resource = resource
        metadata = resource["metadata"]
        self.owner = Metadata.model_construct(
            name=metadata["name"], namespace=metadata["namespace"], uid=metadata["uid"]
        )
        self.obstacles: list[Trouble] = []
        # Asking again in the same pass would only cost a refusal for each object.
        self._refused_kinds: set[Kind] = set()

    async def create(self, kind: Kind, body: Json) -> bool:
        try:
            self._cache.put(kind, await self._client.create(kind, body))
        except Refused as refusal:
            self._note_refused_creation(kind, body, refusal)
            return False
        return True

    async def delete(self, kind: Kind, body: Json, grace: int | None = None) -> bool:
        metadata = body["metadata"]
        options: Json = {"preconditions": {"uid": metadata["uid"]}, "gracePeriodSeconds": grace}
        try:
            answer = await self._client.request("DELETE", self._path(kind, body), options)
        except Refused as refusal:
            if refusal.status not in _GONE:
                message = f"cannot delete {kind.name} {metadata['name']}: {refusal}"
                self.obstacles.append(Trouble("DeleteRefused", message))
                return False
            answer = {}
        if answer.get("metadata", {}).get("deletionTimestamp"):
            self._cache.put(kind, answer)
        else:
            self._cache.remove(kind, body)
        return True

    async def require(self, kind: Kind) -> None:
        """Notes an obstacle unless the cluster has this kind."""
        try:
            await self._client.request("GET", kind.path(self.owner.namespace), query={"limit": "1"})
        except Refused as refusal:
            missing = refusal.status == HTTPStatus.NOT_FOUND
            self.obstacles.append(
                _missing(kind) if missing else Trouble("ListRefused", str(refusal))
            )

    async def ensure_secret(self, *, needed: bool) -> bool:
        """Secrets cannot be read, so the only way to know of this one is to try to create it."""
        body = link_secret(self.owner, secrets.token_hex(32))
        try:
            await self._client.create(SECRET, body)
        except Refused as refusal:
            # A full quota refuses even a Secret that exists, and must not hold up a replacement.
            if refusal.status != HTTPStatus.CONFLICT and needed:
                self._note_refused_creation(SECRET, body, refusal)
                return False
        return True

    async def ensure(self, companions: Iterable[Json]) -> None:
        """Creates those that are missing, and repairs the others."""
        found = {(kind, body["metadata"]["name"]): body for kind, body in self._companions()}
        for wanted in companions:
            kind, name = kind_of(wanted), wanted["metadata"]["name"]
            wanted = drift.with_record(wanted) if kind.patched else wanted
            if (actual := found.get((kind, name))) is None:
                found[kind, name] = wanted
                actual = await self._create_or_reclaim(kind, wanted)
            if actual and kind.patched and (patch := drift.repair(wanted, actual)):
                await self._patch(kind, actual, patch)

    async def prune(self, companions: Iterable[Json]) -> None:
        """Deletes all other companions."""
        wanted = {(kind_of(each), each["metadata"]["name"]) for each in companions}
        for kind, body in self._companions():
            if (kind, body["metadata"]["name"]) not in wanted:
                await self.delete_all(kind, [body])

    async def delete_all(self, kind: Kind, bodies: Iterable[Json]) -> None:
        for body in bodies:
            if "deletionTimestamp" not in body["metadata"]:
                await self.delete(kind, body)

    async def delete_pods(self, deletions: Sequence[Deletion]) -> bool:
        found = {p["metadata"]["uid"]: p for p in self._cache.owned(POD, self._resource)}
        due = [deletion for deletion in deletions if deletion.pod.uid in found]
        deleted: defaultdict[str, list[str]] = defaultdict(list)
        all_done = True
        for start in range(0, len(due), _LARGEST_BATCH):
            batch = due[start : start + _LARGEST_BATCH]
            results = await together(
                self.delete(POD, found[d.pod.uid], HURRIED_GRACE_SECONDS if d.hurried else None)
                for d in batch
            )
            all_done &= all(results)
            for each, done in zip(batch, results, strict=True):
                if done and each.pod.stops_at is None:
                    cause = each.pod.trouble
                    note = f" ({cause.reason}: {cause.message})" if cause else ""
                    deleted[each.reason].append(each.pod.name + note)
        for reason, pods in deleted.items():
            self.emit(reason, f"Deleted {_listed(pods)}", warning=reason == "PodEnded")
        return all_done

    async def create_pods(self, kinds_of_pod: Iterable[list[Json]]) -> bool:
        """Takes one list for each revision. Returns whether any pod was created."""
        created: list[str] = []
        await together(self._create_alike(pods, created) for pods in kinds_of_pod)
        if created:
            self.emit("Created", f"Created {_listed(created)}")
        return bool(created)

    async def write_status(self, status: Json) -> None:
        patch = {"metadata": {"uid": self.owner.uid}, "status": status}
        path = self._path(DEPLOYMENT, self._resource) + "/status"
        self._cache.put(DEPLOYMENT, await self._client.request("PATCH", path, patch))

    def emit(self, reason: str, message: str, *, warning: bool = False) -> None:
        self._events.emit(self._resource, reason, message, warning=warning)

    def _companions(self) -> list[tuple[Kind, Json]]:
        return [(k, body) for k in COMPANIONS for body in self._cache.owned(k, self._resource)]

    async def _create_alike(self, pods: list[Json], created: list[str]) -> None:
        """Starts with one, so a quota or a bad template costs one refusal and not hundreds."""
        size = 1
        while pods:
            batch, pods = pods[:size], pods[size:]
            results = await together(self.create(POD, each) for each in batch)
            created += [
                p["metadata"]["name"] for p, done in zip(batch, results, strict=True) if done
            ]
            if not all(results):
                return
            size = min(4 * size, _LARGEST_BATCH)

    async def _create_or_reclaim(self, kind: Kind, wanted: Json) -> Json | None:
        """Returns what was in the way, if that is ours without its label."""
        if kind in self._refused_kinds:
            return None
        try:
            try:
                self._cache.put(kind, await self._client.create(kind, wanted))
                return None
            except Refused as refusal:
                if refusal.status != HTTPStatus.CONFLICT:
                    raise
            actual = await self._client.request("GET", self._path(kind, wanted))
        except Refused as refusal:
            self._refused_kinds.add(kind)
            self._note_refused_creation(kind, wanted, refusal)
            return None
        if is_owned(actual, self._resource):
            return actual
        taken = f"{kind.name} {wanted['metadata']['name']} exists and is not this resource's"
        self.obstacles.append(Trouble("NameTaken", f"{taken}; delete it, or use another name"))
        return None

    async def _patch(self, kind: Kind, actual: Json, patch: Json) -> None:
        try:
            self._cache.put(kind, await self._client.patch(self._path(kind, actual), patch))
        except Refused as refusal:
            if refusal.status == HTTPStatus.NOT_FOUND:
                self._cache.remove(kind, actual)
            message = f"cannot change {kind.name} {actual['metadata']['name']}: {refusal}"
            self.obstacles.append(Trouble("PatchRefused", message))

    def _note_refused_creation(self, kind: Kind, body: Json, refusal: Refused) -> None:
        message = f"cannot create a {kind.name}: {refusal}"
        if not kind.patched:
            # Each try may have a new name, which would make each try a new status.
            message = message.replace(body["metadata"]["name"], f"{self.owner.name}-*")
        missing = kind.provider and refusal.status == HTTPStatus.NOT_FOUND
        self.obstacles.append(_missing(kind) if missing else Trouble("CreateRefused", message))

    def _path(self, kind: Kind, body: Json) -> str:
        return kind.path(self.owner.namespace, body["metadata"]["name"])


def _missing(kind: Kind) -> Trouble:
    lacking = f"the cluster has no {kind.name} of {kind.api_version}"
    return Trouble("MissingCRD", f"{lacking}; install {kind.provider}, or stop asking for it")


async def together(writes: Iterable[Awaitable[object]]) -> list[object]:
    """Waits for all even if one fails: the next pass must not plan while a write is under way."""
    results = await asyncio.gather(*writes, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return list(results)


def _listed(pods: Sequence[str]) -> str:
    more = f" and {len(pods) - 8} more" if len(pods) > 8 else ""
    return ", ".join(pods[:8]) + more
