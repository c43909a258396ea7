"""Makes the writes for one resource, and puts each answer into the cache."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Iterable
from http import HTTPStatus
from typing import NamedTuple, TypeVar

from afd_operator.api.names import Json
from afd_operator.api.resource import Metadata
from afd_operator.controller import drift
from afd_operator.controller.events import Events
from afd_operator.kube.cache import Cache, is_owned
from afd_operator.kube.client import Client, Refused, Unanswered
from afd_operator.kube.kinds import COMPANIONS, DEPLOYMENT, JOB, Kind, kind_of
from afd_operator.planner.troubles import Trouble

Result = TypeVar("Result")

_GONE = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)
_MESSAGE_LENGTH = 1024
# Each group may have an object of some kind. Once a few have failed, so would all the others.
_MOST_FAILURES_OF_A_KIND = 4


class Failure(NamedTuple):
    # None if the API server did not say no, so that the write may have taken effect.
    status: int | None
    message: str


class Executor:
    """A write that fails is noted in `obstacles`, and the work that does not need it goes on."""

    def __init__(self, client: Client, cache: Cache, events: Events, resource: Json) -> None:
        self._client = client
        self._cache = cache
        self._events = events
        self.resource = resource
        metadata = resource["metadata"]
        self.owner = Metadata.model_construct(
            name=metadata["name"], namespace=metadata["namespace"], uid=metadata["uid"]
        )
        self.obstacles: list[Trouble] = []
        # Set if a pod or a revision may exist that the cache lacks. Only a list can settle that.
        self.unanswered: Unanswered | None = None
        self._failures = Counter[Kind]()

    async def create(self, kind: Kind, body: Json) -> Json | Failure:
        """Returns the object as it was stored, or else the failure, which it has noted."""
        try:
            self._cache.put(kind, stored := await self._client.create(kind, body))
        except (Refused, Unanswered) as error:
            self.note_failed_creation(kind, body, error)
            if isinstance(error, Unanswered):
                self.unanswered = error
            return Failure(_status(error), str(error))
        return stored

    async def delete(self, kind: Kind, body: Json, grace: int | None = None) -> bool:
        metadata = body["metadata"]
        options: Json = {"preconditions": {"uid": metadata["uid"]}, "gracePeriodSeconds": grace}
        if kind == JOB:
            # A Job alone would by default leave its pod running.
            options["propagationPolicy"] = "Background"
        try:
            answer = await self._client.request("DELETE", self._path(kind, body), options)
        except (Refused, Unanswered) as error:
            if _status(error) not in _GONE:
                message = f"cannot delete {kind.name} {metadata['name']}: {error}"
                self.note_failure("DeleteRefused", message)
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
        except (Refused, Unanswered) as error:
            if _status(error) == HTTPStatus.NOT_FOUND:
                self.obstacles.append(_missing(kind))
            else:
                self.note_failure("ListRefused", str(error))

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

    async def write_status(self, status: Json) -> None:
        patch = {"metadata": {"uid": self.owner.uid}, "status": status}
        path = self._path(DEPLOYMENT, self.resource) + "/status"
        self._cache.put(DEPLOYMENT, await self._client.request("PATCH", path, patch))

    async def scale(self, replicas: int) -> bool:
        patch = {"metadata": {"uid": self.owner.uid}, "spec": {"replicas": replicas}}
        try:
            await self._client.request(
                "PATCH", self._path(DEPLOYMENT, self.resource) + "/scale", patch
            )
        except (Refused, Unanswered) as error:
            self.note_failure("PatchRefused", f"cannot change replicas: {error}")
            return False
        return True

    def emit(self, reason: str, message: str, *, warning: bool = False) -> None:
        self._events.emit(self.resource, reason, message, warning=warning)

    def note_failure(self, reason: str, message: str) -> None:
        self.obstacles.append(Trouble(reason, message[:_MESSAGE_LENGTH]))

    def note_failed_creation(self, kind: Kind, body: Json, error: Refused | Unanswered) -> None:
        message = f"cannot create a {kind.name}: {error}"
        if not kind.patched:
            # Each try may have a new name, which would make each try a new status.
            message = message.replace(body["metadata"]["name"], f"{self.owner.name}-*")
        if kind.provider and _status(error) == HTTPStatus.NOT_FOUND:
            self.obstacles.append(_missing(kind))
        else:
            self.note_failure("CreateRefused", message)

    def _companions(self) -> list[tuple[Kind, Json]]:
        return [(k, body) for k in COMPANIONS for body in self._cache.owned(k, self.resource)]

    async def _create_or_reclaim(self, kind: Kind, wanted: Json) -> Json | None:
        """Returns what was in the way, if that is ours without its label.

        A companion has a fixed name, so this also finds one whose creation went unanswered.
        """
        if self._failures[kind] >= _MOST_FAILURES_OF_A_KIND:
            return None
        try:
            try:
                self._cache.put(kind, await self._client.create(kind, wanted))
                return None
            except Refused as refusal:
                if refusal.status != HTTPStatus.CONFLICT:
                    raise
            actual = await self._client.request("GET", self._path(kind, wanted))
        except (Refused, Unanswered) as error:
            self._failures[kind] += 1
            self.note_failed_creation(kind, wanted, error)
            return None
        if is_owned(actual, self.resource):
            return actual
        taken = f"{kind.name} {wanted['metadata']['name']} exists and is not this resource's"
        self.note_failure("NameTaken", f"{taken}; delete it, or use another name")
        return None

    async def _patch(self, kind: Kind, actual: Json, patch: Json) -> None:
        try:
            self._cache.put(kind, await self._client.patch(self._path(kind, actual), patch))
        except (Refused, Unanswered) as error:
            if _status(error) == HTTPStatus.NOT_FOUND:
                self._cache.remove(kind, actual)
            message = f"cannot change {kind.name} {actual['metadata']['name']}: {error}"
            self.note_failure("PatchRefused", message)

    def _path(self, kind: Kind, body: Json) -> str:
        return kind.path(self.owner.namespace, body["metadata"]["name"])


def _status(error: Refused | Unanswered) -> int | None:
    return error.status if isinstance(error, Refused) else None


def _missing(kind: Kind) -> Trouble:
    lacking = f"the cluster has no {kind.name} of {kind.api_version}"
    return Trouble("MissingCRD", f"{lacking}; install {kind.provider}, or stop asking for it")


async def together(writes: Iterable[Awaitable[Result]]) -> list[Result]:
    """Waits for all even if one fails: the next pass must not plan while a write is under way."""
    results = []
    for result in await asyncio.gather(*writes, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
