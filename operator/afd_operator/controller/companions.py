"""The objects that a resource's pods call for, as the pods are now."""

from collections.abc import Iterator, Mapping, Sequence

from afd_operator.api.names import ROLES, Json, Role
from afd_operator.api.resource import Metadata
from afd_operator.manifests.budget import disruption_budget
from afd_operator.manifests.pod import GroupManifests
from afd_operator.manifests.revision import needed_by
from afd_operator.manifests.service import headless_services
from afd_operator.planner.budgets import budgets
from afd_operator.planner.goal import Goal, Revision
from afd_operator.planner.pods import Pod
from afd_operator.planner.units import groups_of


def companions_of_pods(
    owner: Metadata, goal: Goal, pods: Sequence[Pod], revisions: Mapping[str, Json]
) -> Iterator[Json]:
    servers = goal.current["attention"]
    sources: list[Pod | Revision] = [*pods, servers]
    links: dict[str, Role] = {
        each.link: "attention" if each.colocated else "ffn" for each in sources if not each.upstream
    }
    collectives = servers.size > 1 or any(p.role == "attention" and p.group_size > 1 for p in pods)
    yield from headless_services(owner, links, collectives=collectives)
    for budget in budgets(goal, pods):
        yield disruption_budget(owner, *budget)
    for revision in revisions.values():
        yield from needed_by(revision)
    for group in (group for role in ROLES for group in groups_of(pods, role)):
        if (revision := revisions.get(group.revision, {})).get("data", {}).get("scheduling"):
            waits = any(pod.awaits_request for pod in group.pods)
            yield from GroupManifests(owner, revision, group.id).for_schedulers(awaits_nodes=waits)


def is_spent(request: Json) -> bool:
    """Cluster Autoscaler does no more for such a ProvisioningRequest, nor for its pods."""
    conditions = request.get("status", {}).get("conditions", [])
    final = ("Failed", "BookingExpired", "CapacityRevoked")
    return any(each["type"] in final and each["status"] == "True" for each in conditions)
