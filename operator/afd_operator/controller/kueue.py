"""Tells Kueue that a group is over. It would otherwise wait for the pods to be replaced."""

from collections.abc import Iterable
from http import HTTPStatus

from afd_operator.api.names import Json
from afd_operator.api.scheduling import KUEUE_GROUP_LABEL
from afd_operator.kube.client import Client, Refused, Unanswered
from afd_operator.kube.kinds import WORKLOAD
from afd_operator.planner.troubles import Trouble

_FINALIZER = "kueue.x-k8s.io/managed"


async def release_ended_groups(
    client: Client, namespace: str, pods: Iterable[Json]
) -> list[Trouble]:
    """Until its Workload is deleted, a group keeps its quota and its pods stay Terminating.

    Returns an obstacle for each Workload that could not be deleted.
    """
    held, live, obstacles = set(), set(), []
    for metadata in (pod["metadata"] for pod in pods):
        if group := metadata["labels"].get(KUEUE_GROUP_LABEL):
            if "deletionTimestamp" not in metadata:
                live.add(group)
            elif _FINALIZER in metadata.get("finalizers", []):
                held.add(group)
    for group in sorted(held - live):
        try:
            await client.request("DELETE", WORKLOAD.path(namespace, group))
        except (Refused, Unanswered) as error:
            if getattr(error, "status", None) != HTTPStatus.NOT_FOUND:
                message = f"cannot delete {WORKLOAD.name} {group}: {error}"
                obstacles.append(Trouble("DeleteRefused", message))
    return obstacles
