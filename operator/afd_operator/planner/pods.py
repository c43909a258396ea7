"""What is observed of a pod."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from afd_operator.api import names
from afd_operator.api.names import Json, Role

_STARTING = {"ContainerCreating", "PodInitializing"}
_MESSAGE_LENGTH = 600


@dataclass(frozen=True)
class Trouble:
    reason: str
    message: str

    @property
    def told(self) -> tuple[str, str]:
        return self.reason, self.message


@dataclass(frozen=True)
class LinkPaths:
    """How many links of one attention pod take each path."""

    direct: int
    nixl_device: int
    nixl_host: int
    # Why the first of those through host memory got no faster path.
    host_cause: str


@dataclass(frozen=True)
class Pod:
    name: str
    uid: str
    # All pods of a fixed group count as its server's, and are numbered through.
    role: Role
    group: str
    index: int
    group_size: int
    revision: str
    link: str
    created: float
    # How many of its forerunners in a row ended soon after they were made.
    failures: int = 0
    started: bool = False
    ready: bool = False
    # Its containers have stopped for good.
    ended: bool = False
    # Set once it is being deleted: when its grace period is over.
    stops_at: float | None = None
    grace: int = 0
    trouble: Trouble | None = None
    # What ended the unit that it replaces.
    last_failure: Trouble | None = None
    ended_at: float = math.inf
    fixed: bool = False
    # It holds a server and its set, and so is a fixed group by itself.
    colocated: bool = False
    scheduled: bool = False
    # It waits for the nodes of a ProvisioningRequest.
    awaits_request: bool = False
    # Its node has been cordoned under it.
    displaced: bool = False
    address: str | None = None
    expects_rdma: bool = False
    # What its status port last said, and whether the operator has yet to hear from that port.
    paths: LinkPaths | None = None
    paths_pending: bool = False

    @property
    def upstream(self) -> bool:
        return self.fixed and not self.colocated

    @classmethod
    def of(cls, pod: Json, cordoned: Mapping[str, float] = {}) -> Self | None:
        """None if someone took the operator's labels off, which releases the pod.

        `cordoned` says since when each such node has been so.
        """
        metadata, status = pod["metadata"], pod.get("status", {})
        labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
        conditions = {each["type"]: each for each in status.get("conditions") or []}
        node, member = pod.get("spec", {}).get("nodeName"), annotations.get(names.MEMBER_ANNOTATION)
        stop = _final_stop(pod)
        ended = bool(stop) or status.get("phase") in ("Failed", "Succeeded")
        reason, _, message = annotations.get(names.LAST_FAILURE_ANNOTATION, "").partition(": ")
        ready = not ended and conditions.get("Ready", {}).get("status") == "True"
        deleted, colocated = metadata.get("deletionTimestamp"), names.COLOCATED_LABEL in labels
        if labels.get(names.ROLE_LABEL) not in names.ROLES:
            return None
        try:
            created = seconds_of(metadata["creationTimestamp"])
            return cls(
                name=metadata["name"],
                uid=metadata["uid"],
                role="attention" if member else labels[names.ROLE_LABEL],
                group=labels[names.GROUP_LABEL],
                index=int(member or labels[names.POD_INDEX_LABEL]),
                group_size=int(annotations[names.GROUP_SIZE_ANNOTATION]),
                revision=labels[names.REVISION_LABEL],
                link=labels[names.LINK_LABEL],
                created=created,
                failures=int(annotations.get(names.FAILURES_ANNOTATION, 0)),
                started=status.get("phase", "Pending") != "Pending",
                ready=ready,
                ended=ended,
                stops_at=seconds_of(deleted) if deleted else None,
                grace=metadata.get("deletionGracePeriodSeconds", 0),
                last_failure=Trouble(reason, message) if message else None,
                ended_at=seconds_of(stop["finishedAt"]) if stop.get("finishedAt") else math.inf,
                fixed=bool(member) or colocated,
                colocated=colocated,
                scheduled=bool(node),
                awaits_request=not node and names.PROVISIONING_ANNOTATION in annotations,
                # One that came later tolerates the cordon, and so would its replacement.
                displaced=created <= cordoned.get(node, -math.inf),
                address=status.get("podIP"),
                expects_rdma=names.RDMA_ANNOTATION in annotations,
                trouble=None if ready else next(_troubles(status, conditions), None),
            )
        except (KeyError, ValueError):
            return None


def seconds_of(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def _final_stop(pod: Json) -> Json:
    """How the engine ended, if it will not be restarted. A sidecar may keep the pod running."""
    if pod.get("spec", {}).get("restartPolicy") == "Never":
        for container in pod.get("status", {}).get("containerStatuses") or []:
            if container["name"] == names.ENGINE_CONTAINER:
                return dict(container.get("state", {}).get("terminated", {}))
    return {}


def _troubles(status: Json, conditions: dict[str, Json]) -> Iterator[Trouble]:
    """The most telling first."""
    scheduling = conditions.get("PodScheduled", {})
    if scheduling.get("reason") in ("Unschedulable", "SchedulingGated"):
        yield Trouble(scheduling["reason"], _tail(scheduling.get("message", "")))
    if status.get("phase") == "Failed" and status.get("reason"):
        yield Trouble(status["reason"], _tail(status.get("message", "")))
    for kind in ("initContainerStatuses", "containerStatuses"):
        for container in status.get(kind) or []:
            if trouble := _container_trouble(container):
                yield trouble


def _container_trouble(container: Json) -> Trouble | None:
    state, name = container.get("state", {}), container["name"]
    waiting = state.get("waiting", {})
    if waiting.get("reason", "CrashLoopBackOff") not in (*_STARTING, "CrashLoopBackOff"):
        return Trouble(waiting["reason"], _tail(waiting.get("message", "")))
    stop = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if (
        not stop
        or container.get("ready")
        or (name != names.ENGINE_CONTAINER and not stop["exitCode"])
    ):
        return None
    # A device that runs out of memory shows only in the log.
    starved = (
        stop.get("reason") == "OOMKilled" or "out of memory" in stop.get("message", "").lower()
    )
    reason = "OutOfMemory" if starved else "Crashed"
    message = f"container {name} exited with status {stop['exitCode']}"
    return Trouble(reason, f"{message}: {_tail(stop['message'])}" if "message" in stop else message)


def _tail(text: str) -> str:
    text = text.strip()
    return text if len(text) <= _MESSAGE_LENGTH else f"...{text[-_MESSAGE_LENGTH:]}"
