"""Tells Kueue that a group is over. It would otherwise wait for the pods to be replaced."""

from collections.abc import Iterable
from http import HTTPStatus

from afd_operator.api.names import Json
from afd_operator.api.scheduling import KUEUE_GROUP_LABEL
from afd_operator.kube.client import Client, Refused
from afd_operator.kube.kinds import WORKLOAD

_FINALIZER = "kueue.x-k8s.io/managed"


async def release_ended_groups(client: Client, namespace: str, pods: Iterable[Json]) -> None:
    """Until its Workload is deleted, a group keeps its quota and its pods stay Terminating."""
    held, live = set(), set()
    for metadata in (pod["metadata"] for pod in pods):
        if group := metadata["labels"].get(KUEUE_GROUP_LABEL):
            if "deletionTimestamp" not in metadata:
                live.add(group)
            elif _FINALIZER in metadata.get("finalizers", []):
                held.add(group)
    for group in sorted(held - live):
        try:
            await client.request("DELETE", WORKLOAD.path(namespace, group))
        except Refused as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
