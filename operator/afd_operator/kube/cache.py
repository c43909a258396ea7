"""The operator's view of the cluster, which never goes back in time.

Watch events, lists and the answers to its own writes all go in, and the newest version of an object
wins. So the next pass sees a pod that was just created, however late the watch is.

The one exception is an etcd that is restored from a backup, where the cluster itself goes back. So
a list overrules all that the cache knew when that list began, whatever the versions say.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from afd_operator.api.names import DEPLOYMENT_LABEL, Json
from afd_operator.kube.kinds import DEPLOYMENT, POD, WATCHED, Kind


class Key(NamedTuple):
    """An AFDDeployment."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Cache:
    def __init__(self, changed: Callable[[Key], None]) -> None:
        self._changed = changed
        self._objects: defaultdict[Kind, dict[Key, dict[str, Json]]] = defaultdict(dict)
        self._keys: dict[str, Key] = {}
        # By UID, with the namespace: the last version of each object deleted since the last list.
        self._deleted: defaultdict[Kind, dict[str, tuple[str, int]]] = defaultdict(dict)
        # News from before a list is already part of it.
        self._listed: dict[tuple[Kind, str | None], int] = {}

    def deployments(self) -> list[Key]:
        return list(self._objects[DEPLOYMENT])

    def deployment(self, key: Key) -> Json | None:
        # A deleted one may linger beside its successor, if the watch missed its end.
        return max(self._objects[DEPLOYMENT].get(key, {}).values(), key=_version, default=None)

    def owned(self, kind: Kind, owner: Json) -> list[Json]:
        return [e for e in self.labelled(kind, _key(DEPLOYMENT, owner)) if is_owned(e, owner)]

    def labelled(self, kind: Kind, key: Key) -> list[Json]:
        """Also those of a deleted resource of that name."""
        return list(self._objects[kind].get(key, {}).values())

    def newest_version(self, kind: Kind, namespace: str | None) -> int:
        """A list that begins now has at least this version, unless etcd was restored."""
        versions = [self._listed.get((kind, namespace), 0)]
        for key, found in self._objects[kind].items():
            if namespace in (None, key.namespace):
                versions += map(_version, found.values())
        deleted = self._deleted[kind].values()
        return max(versions + [last for where, last in deleted if namespace in (None, where)])

    def put(self, kind: Kind, body: Json) -> None:
        """An unwatched kind comes only from a pass's own write, which must not cut its back-off."""
        scopes = (None, body["metadata"]["namespace"])
        listed = max(self._listed.get((kind, scope), 0) for scope in scopes)
        if _version(body) > max(listed, self._last_version(kind, body["metadata"]["uid"])):
            self._store(kind, body, is_news=kind in WATCHED)

    def remove(self, kind: Kind, body: Json) -> None:
        metadata = body["metadata"]
        if self._last_version(kind, metadata["uid"]) <= _version(body):
            self._deleted[kind][metadata["uid"]] = metadata["namespace"], _version(body)
            self._drop(kind, metadata["uid"], is_news=kind in WATCHED)

    def replace(
        self, kind: Kind, namespace: str | None, items: Iterable[Json], version: int, known: int = 0
    ) -> None:
        """Takes in a whole list, the only news of what was deleted while a watch was down.

        `known` is what `newest_version` returned before the list began.
        """
        listed, settled = set(), max(version, known)
        for item in items:
            listed.add(uid := item["metadata"]["uid"])
            if self._last_version(kind, uid) <= settled:
                self._store(kind, item)
        for key, found in list(self._objects[kind].items()):
            for uid, body in list(found.items()):
                if (
                    namespace in (None, key.namespace)
                    and uid not in listed
                    and _version(body) <= settled
                ):
                    self._drop(kind, uid)
        self._listed[kind, namespace] = version
        self._deleted[kind] = {
            uid: (where, last)
            for uid, (where, last) in self._deleted[kind].items()
            if last > settled or namespace not in (None, where)
        }

    def forget(self, kind: Kind) -> None:
        for uid in [uid for found in self._objects[kind].values() for uid in found]:
            self._drop(kind, uid)

    def _last_version(self, kind: Kind, uid: str) -> int:
        if key := self._keys.get(uid):
            return _version(self._objects[kind][key][uid])
        return self._deleted[kind].get(uid, ("", 0))[1]

    def _store(self, kind: Kind, body: Json, *, is_news: bool = True) -> None:
        uid, key = body["metadata"]["uid"], _key(kind, body)
        if self._keys.get(uid, key) != key:
            self._drop(kind, uid)
        self._keys[uid] = key
        found = self._objects[kind].setdefault(key, {})
        before, found[uid] = found.get(uid), slim(kind, body)
        if is_news and (before is None or _content(before) != _content(found[uid])):
            self._changed(key)

    def _drop(self, kind: Kind, uid: str, *, is_news: bool = True) -> None:
        if key := self._keys.pop(uid, None):
            del self._objects[kind][key][uid]
            if not self._objects[kind][key]:
                del self._objects[kind][key]
            if is_news:
                self._changed(key)


def slim(kind: Kind, body: Json) -> Json:
    """Leaves out the bulk that is never read."""
    kept = {key: body[key] for key in kind.read if key in body}
    if kind == POD and "spec" in kept:
        kept["spec"] = {k: v for k, v in kept["spec"].items() if k in ("nodeName", "restartPolicy")}
    return kept | {"metadata": {k: v for k, v in body["metadata"].items() if k != "managedFields"}}


def _content(body: Json) -> Json:
    return body | {"metadata": body["metadata"] | {"resourceVersion": None}}


def is_owned(body: Json, owner: Json) -> bool:
    references = body["metadata"].get("ownerReferences", [])
    return any(reference["uid"] == owner["metadata"]["uid"] for reference in references)


def _key(kind: Kind, body: Json) -> Key:
    metadata = body["metadata"]
    name = (
        metadata["name"]
        if kind == DEPLOYMENT
        else metadata.get("labels", {}).get(DEPLOYMENT_LABEL, "")
    )
    return Key(metadata["namespace"], name)


def _version(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])
