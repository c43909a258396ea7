"""Creates a resource's link Secret, and finds out whether it is still there, without reading it."""

import secrets
from http import HTTPStatus

from afd_operator.controller.executor import Executor
from afd_operator.kube.client import Client, Refused, Unanswered
from afd_operator.kube.kinds import SECRET
from afd_operator.manifests.secret import in_generation, link_secret


class LinkSecret:
    def __init__(self, client: Client, executor: Executor, generation: int) -> None:
        self._client, self._executor = client, executor
        self._body = link_secret(in_generation(executor.owner, generation), secrets.token_hex(32))
        self.name: str = self._body["metadata"]["name"]

    async def is_lost(self) -> bool:
        """A dry run of its creation meets a conflict if it exists, and stores nothing if not."""
        path = SECRET.path(self._executor.owner.namespace)
        try:
            await self._client.request("POST", path, self._body, {"dryRun": "All"})
        except (Refused, Unanswered):
            # Other failures prove nothing, and pods can only ever get the right value or none.
            return False
        return True

    async def provide(self, *, required: bool) -> bool:
        """Only for a Secret that no running pod has read. Returns whether pods may be created."""
        try:
            await self._client.create(SECRET, self._body)
        except (Refused, Unanswered) as error:
            exists = isinstance(error, Refused) and error.status == HTTPStatus.CONFLICT
            # A full quota refuses even a Secret that exists, and must not hold up a replacement.
            if required and not exists:
                self._executor.note_failed_creation(SECRET, self._body, error)
                return False
        return True
