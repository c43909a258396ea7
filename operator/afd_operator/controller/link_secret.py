"""Creates a resource's link Secret, and finds out whether it is still there, without reading it.

`manifests/secret.py` says why a lost one is never made again under its old name while pods run.
"""

import secrets
import time
from collections.abc import Sequence
from http import HTTPStatus

from afd_operator.api.names import Json
from afd_operator.controller.declaration import Declaration
from afd_operator.controller.executor import Executor
from afd_operator.kube.client import Client, Refused, Unanswered
from afd_operator.kube.kinds import SECRET
from afd_operator.manifests.secret import generation_of, in_generation, link_secret
from afd_operator.planner.goal import Goal
from afd_operator.planner.pods import Pod
from afd_operator.planner.recent import Journal
from afd_operator.planner.steps import Creation
from afd_operator.planner.troubles import CONFIG_ERROR, Trouble


class LinkSecret:
    def __init__(
        self, client: Client, executor: Executor, declaration: Declaration, journal: Journal
    ) -> None:
        self._client, self._executor, self._declaration = client, executor, declaration
        self._journal = journal

    async def goal_if_lost(
        self, goal: Goal, creations: Sequence[Creation], pods: Sequence[Pod]
    ) -> Goal | None:
        """The goal with a new Secret, if the one that running pods have read is gone.

        Asking takes a request, so it waits until a pod needs the Secret.
        """
        holders = [pod for pod in _users(goal, pods) if pod.stops_at is None]
        cannot_start = any(pod.trouble and pod.trouble.reason == CONFIG_ERROR for pod in holders)
        is_needed = cannot_start or any(not each.revision.linkless for each in creations)
        # New revisions can be rendered only from a valid spec.
        can_render = goal.current["attention"].name in self._declaration.wanted
        if not (holders and is_needed and can_render and await self._is_absent(goal)):
            return None
        if time.time() < self._journal.lost_secrets.retry_at:
            # Something keeps deleting it, and each new one replaces every pod. An obstacle makes
            # the controller come back.
            message = "the link Secret keeps being deleted, so the next one is delayed"
            self._executor.obstacles.append(Trouble("LinkSecretLost", message))
            return None
        renewed = await self._declaration.goal(self._generation(goal) + 1)
        if renewed and self._generation(renewed) > self._generation(goal):
            self._journal.note_lost_secret(time.time())
            name = self._body(goal)["metadata"]["name"]
            message = f"Secret {name} was deleted, so all pods move to a new one"
            self._executor.emit("LinkSecretLost", message, warning=True)
        return renewed

    async def provide(
        self, goal: Goal, creations: list[Creation], pods: Sequence[Pod]
    ) -> list[Creation]:
        """Creates the Secret unless running pods have read it. Returns what can then be created."""
        users, upstream = _users(goal, pods), [c for c in creations if c.revision.linkless]
        if len(upstream) == len(creations) or any(pod.stops_at is None for pod in users):
            return creations
        try:
            await self._client.create(SECRET, body := self._body(goal))
        except (Refused, Unanswered) as error:
            exists = isinstance(error, Refused) and error.status == HTTPStatus.CONFLICT
            # A full quota refuses even a Secret that exists, and must not hold up a replacement.
            if not (exists or users):
                self._executor.note_failed_creation(SECRET, body, error)
                return upstream
        return creations

    async def _is_absent(self, goal: Goal) -> bool:
        """A dry run of its creation meets a conflict if it exists, and stores nothing if not."""
        path = SECRET.path(self._executor.owner.namespace)
        try:
            await self._client.request("POST", path, self._body(goal), {"dryRun": "All"})
        except (Refused, Unanswered):
            # Any other failure proves nothing. A new pod then gets the right value, or none.
            return False
        return True

    def _generation(self, goal: Goal) -> int:
        return generation_of(self._declaration.revisions[goal.current["attention"].name])

    def _body(self, goal: Goal) -> Json:
        owner = in_generation(self._executor.owner, self._generation(goal))
        return link_secret(owner, secrets.token_hex(32))


def _users(goal: Goal, pods: Sequence[Pod]) -> list[Pod]:
    """A goal holds only the revisions that use its own Secret, or none."""
    return [pod for pod in pods if pod.revision in goal.revisions and not pod.linkless]
