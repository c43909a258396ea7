"""One pass over one resource: observe, plan, act, report."""

import dataclasses
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from afd_operator.api import names
from afd_operator.api.names import ROLES, Json, Role
from afd_operator.api.resource import AFDDeployment
from afd_operator.api.schema import InvalidResource
from afd_operator.api.spec import Rollout, Spec
from afd_operator.api.topology import Topology
from afd_operator.controller.companions import companions_of_pods, is_spent
from afd_operator.controller.events import Events
from afd_operator.controller.executor import Executor, together
from afd_operator.controller.handshakes import suspects
from afd_operator.controller.nodes import Cordons
from afd_operator.controller.paths import link_holders
from afd_operator.controller.poller import Poller, Target
from afd_operator.kube.cache import Cache, Key
from afd_operator.kube.client import Client
from afd_operator.kube.kinds import POD, PROVISIONING_REQUEST, REVISION, WORKLOAD
from afd_operator.manifests.defaults import Images
from afd_operator.manifests.gang import scheduling_of
from afd_operator.manifests.metadata import GROUP_ID_LENGTH
from afd_operator.manifests.pod import GroupManifests
from afd_operator.manifests.render import declared_objects
from afd_operator.manifests.revision import current_revisions, needed_by
from afd_operator.planner.goal import Goal, Memory, Revision
from afd_operator.planner.plan import plan, revisions_in_use
from afd_operator.planner.pods import LinkPaths, Pod, Trouble
from afd_operator.planner.status import deadline_of, status_of
from afd_operator.planner.steps import Creation

# Kubernetes' own alphabet for generated names. It cannot spell words.
_ID_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
# So that one huge resource takes turns with the others, and notices when its spec changes.
_MOST_CREATIONS = 200
# The API server checks these in full, so they hold even where the rest of a spec is invalid.
_DECLARED_FIELDS = ("service", "networkPolicy", "autoscaling")


@dataclass(frozen=True)
class Surroundings:
    client: Client
    cache: Cache
    events: Events
    cordons: Cordons
    handshakes: Poller[Trouble]
    paths: Poller[LinkPaths]
    images: Images


@dataclass(frozen=True)
class Outcome:
    refused: bool = False
    wake_at: float | None = None
    # It made pods, and left the rest to its next pass.
    gave_way: bool = False


class Reconciliation:
    def __init__(self, around: Surroundings, resource: Json) -> None:
        self._around = around
        self._cache = around.cache
        self._resource = resource
        self._executor = Executor(around.client, around.cache, around.events, resource)
        self._revisions = {r["metadata"]["name"]: r for r in self._cache.owned(REVISION, resource)}
        self._invalid: Trouble | None = None

    async def run(self, *, may_give_way: bool) -> Outcome:
        """Pods come first, since they take minutes to start and all else takes a moment."""
        executor, wakes = self._executor, []
        declared = self._parse()
        goal = self._goal(await self._pin_revisions(declared) or self._last_valid_revisions())
        if goal:
            pods = self._pods()
            step = plan(goal, pods, time.time(), _new_id)
            wakes.append(step.wake_at)
            # The plan's room for new pods counts on the deletions.
            room = await executor.delete_pods(step.deletions)
            created = room and await self._create(step.creations, first=not pods)
            if created and may_give_way and not executor.obstacles:
                return Outcome(gave_way=True)
            await self._tidy(goal, declared or self._declared_part())

        obstacle = self._invalid or next(iter(executor.obstacles), None)
        pods = self._with_answers(self._pods())
        status = status_of(self._resource, goal, pods, obstacle, time.time())
        await self._report(status)
        if goal and (deadline := deadline_of(status, goal)) and deadline > time.time():
            wakes.append(deadline)
        return Outcome(bool(executor.obstacles), min(filter(None, wakes), default=None))

    def _pods(self) -> list[Pod]:
        cordoned = self._around.cordons.since
        bodies = self._cache.owned(POD, self._resource)
        return [pod for body in bodies if (pod := Pod.of(body, cordoned))]

    def _parse(self) -> AFDDeployment | None:
        try:
            return AFDDeployment.parse(
                self._resource | {"apiVersion": names.API_VERSION, "kind": names.KIND}
            )
        except InvalidResource as error:
            self._note_invalid(error)
            return None

    def _note_invalid(self, error: InvalidResource) -> None:
        self._invalid = Trouble("InvalidSpec", str(error)[:4096])

    def _declared_part(self) -> AFDDeployment:
        spec = self._resource["spec"]
        fields = {key: spec[key] for key in _DECLARED_FIELDS if key in spec}
        fields["model"] = {"name": spec["model"]["name"]}
        return AFDDeployment.model_construct(
            api_version="serving.afd.dev/v1alpha1",
            kind="AFDDeployment",
            metadata=self._executor.owner,
            spec=Spec.parse(fields),
        )

    async def _pin_revisions(self, declared: AFDDeployment | None) -> dict[Role, str] | None:
        if not declared:
            return None
        try:
            current = current_revisions(declared, self._around.images, self._revisions)
        except InvalidResource as error:
            self._note_invalid(error)
            return None
        wanted = {revision["metadata"]["name"]: revision for revision in current.values()}
        new = [wanted[name] for name in wanted if name not in self._revisions]
        if not all(await together(self._executor.create(REVISION, each) for each in new)):
            return None
        self._revisions |= wanted
        return {role: revision["metadata"]["name"] for role, revision in current.items()}

    def _last_valid_revisions(self) -> dict[Role, str]:
        """What was serving before a bad edit is still healed and scaled."""
        return dict(self._resource.get("status", {}).get("revisions", {}))

    def _goal(self, current: dict[Role, str]) -> Goal | None:
        if not all(current.get(role) in self._revisions for role in ROLES):
            return None
        revisions = {name: Revision.of(body) for name, body in self._revisions.items()}
        spec, memory = self._resource["spec"], Memory.of(self._resource.get("status", {}))
        try:
            topology, rollout = Topology.parse(spec["topology"]), Rollout.parse(spec["rollout"])
        except InvalidResource:
            return None
        pinned = {role: revisions[current[role]] for role in ROLES}
        return Goal(spec["replicas"], topology, rollout, pinned, revisions, memory)

    async def _create(self, creations: Sequence[Creation], *, first: bool) -> bool:
        executor = self._executor
        needs_secret = not all(each.revision.upstream for each in creations)
        if not creations or (needs_secret and not await executor.ensure_secret(needed=first)):
            return False
        pods: defaultdict[str, list[Json]] = defaultdict(list)
        companions: list[Json] = []
        # Sets first: they are the slowest to load, and no server turns ready without one.
        for each in sorted(creations, key=lambda each: each.revision.role != "ffn"):
            if sum(map(len, pods.values())) >= _MOST_CREATIONS:
                break
            group = GroupManifests(executor.owner, self._revisions[each.revision.name], each.group)
            notes = _setback_annotations(each)
            pods[each.revision.name] += (group.pod(i, each.suffix, notes) for i in each.indexes)
            companions += needed_by(group.revision)
            companions += group.for_schedulers(awaits_nodes=not each.suffix)
        # The pods are made even if these are refused: node autoscalers see only pending pods.
        await executor.ensure(companions)
        return await executor.create_pods(pods.values())

    async def _tidy(self, goal: Goal, declared: AFDDeployment) -> None:
        executor, pods = self._executor, self._pods()
        in_use = revisions_in_use(goal, pods)
        revisions = {name: body for name, body in self._revisions.items() if name in in_use}
        # Deleted here, a spent request is made anew below.
        requests = self._cache.owned(PROVISIONING_REQUEST, self._resource)
        await executor.delete_all(PROVISIONING_REQUEST, filter(is_spent, requests))
        colocated = goal.current["attention"].colocated or any(pod.colocated for pod in pods)
        wanted = declared_objects(declared, colocated=colocated)
        wanted += companions_of_pods(executor.owner, goal, pods, revisions)
        await executor.prune(wanted)
        await executor.ensure(wanted)
        if scheduling_of(revisions[goal.current["attention"].name]).gang == "kueue":
            await executor.require(WORKLOAD)
        stored = self._cache.owned(REVISION, self._resource)
        await executor.delete_all(
            REVISION, (r for r in stored if r["metadata"]["name"] not in in_use)
        )

    def _with_answers(self, pods: list[Pod]) -> list[Pod]:
        """Adds what the pods' status ports have said about their handshakes and their paths."""
        key = Key(self._executor.owner.namespace, self._executor.owner.name)
        refusals = self._around.handshakes.follow(key, _targets(suspects(pods)))
        paths = self._around.paths.follow(key, _targets(link_holders(pods)))

        def informed(pod: Pod) -> Pod:
            if refusal := refusals.get(pod.uid):
                return dataclasses.replace(pod, trouble=refusal.answer)
            if report := paths.get(pod.uid):
                return dataclasses.replace(pod, paths=report.answer, paths_pending=report.pending)
            return pod

        return [*map(informed, pods)]

    async def _report(self, status: Json) -> None:
        before = self._resource.get("status", {})
        if status == before:
            return
        # A merge patch removes only what it sets to null.
        patch = dict.fromkeys(before) | status
        if fallback := status.get("fallbackRevisions"):
            patch["fallbackRevisions"] = dict.fromkeys(ROLES) | fallback
        await self._executor.write_status(patch)
        old, new = ({c["type"]: c for c in s.get("conditions", [])} for s in (before, status))
        for kind in ("Ready", "Degraded"):
            was, now = old.get(kind, {}), new[kind]
            if now["status"] == "True" and was.get("reason") != now["reason"]:
                reason = now["reason"] if kind == "Degraded" else kind
                self._executor.emit(reason, now["message"], warning=kind == "Degraded")


def _targets(pods: Sequence[Pod]) -> list[Target]:
    return [Target(pod.uid, pod.address) for pod in pods if pod.address]


def _setback_annotations(creation: Creation) -> dict[str, str]:
    if not (setback := creation.setback):
        return {}
    return {
        names.FAILURES_ANNOTATION: str(setback.failures),
        names.LAST_FAILURE_ANNOTATION: ": ".join(setback.cause.told),
    }


def _new_id() -> str:
    return "".join(random.choices(_ID_LETTERS, k=GROUP_ID_LENGTH))
