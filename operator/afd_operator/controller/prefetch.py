"""Keeps a resource's prefetch Job, and holds its spec back until that Job is done.

A spec that is held is not pinned to revisions. So, as with an invalid spec, the pods of the last
one go on being replaced and scaled, and the planner needs to know nothing of this.
"""

import dataclasses
import time
from http import HTTPStatus

from afd_operator.api.names import Json
from afd_operator.controller.declaration import Declaration
from afd_operator.controller.executor import Executor, Failure
from afd_operator.kube.cache import Cache, Key, is_owned
from afd_operator.kube.client import Client, Refused, Unanswered
from afd_operator.kube.kinds import JOB, POD
from afd_operator.manifests.prefetch import prefetch_job
from afd_operator.planner.prefetch import FAILED, FETCHING, Fetch, failure_of, is_done

# Jobs are only listed, so that an operator with no right to them still serves all else.
LOOK_AGAIN_SECONDS = 10


class Prefetch:
    def __init__(self, client: Client, cache: Cache, executor: Executor) -> None:
        self._client, self._cache, self._executor = client, cache, executor
        self._key = Key(executor.owner.namespace, executor.owner.name)

    async def follow(self, declaration: Declaration) -> Fetch | None:
        """None if the spec asks for no Job, or is invalid."""
        resource, jobs = declaration.parsed, self._cache.owned(JOB, self._executor.resource)
        if resource and not resource.spec.model.prefetch:
            await self._executor.delete_all(JOB, jobs)
            return None
        if not (resource and (revisions := declaration.rendered(declaration.generation))):
            return None
        wanted = prefetch_job(resource, revisions["attention"])
        name = wanted["metadata"]["name"]
        await self._executor.delete_all(JOB, (j for j in jobs if j["metadata"]["name"] != name))
        is_pinned = all(r["metadata"]["name"] in declaration.revisions for r in revisions.values())
        fetch = Fetch(name, resource.spec.model.name, holds=not is_pinned)

        job = next((each for each in jobs if each["metadata"]["name"] == name), None)
        if not (job and is_done(job, self._pods(job))):
            job = await self._fresh(wanted, job, fetch)
        if job and is_done(job, self._pods(job)):
            if fetch.holds and self._was_held():
                self._executor.emit("Prefetched", f"Job {name} has fetched {fetch.model}")
            return dataclasses.replace(fetch, done=True, holds=False)
        failure = failure_of(job, self._pods(job), time.time()) if job else None
        return dataclasses.replace(fetch, failure=failure)

    async def _fresh(self, wanted: Json, cached: Json | None, fetch: Fetch) -> Json | None:
        """The Job as it is now, made anew if it is gone. None after a failure, which is noted."""
        try:
            job = await self._client.request("GET", JOB.path(self._key.namespace, fetch.job))
        except (Refused, Unanswered) as error:
            if getattr(error, "status", None) != HTTPStatus.NOT_FOUND:
                self._executor.note_failure("ListRefused", f"cannot read Job {fetch.job}: {error}")
                return None
        else:
            self._cache.put(JOB, job)
            return job
        if cached:
            self._cache.remove(JOB, cached)
        if isinstance(made := await self._executor.create(JOB, wanted), Failure):
            return None
        self._executor.emit(FETCHING, f"Job {fetch.job} fetches {fetch.model}")
        return made

    def _pods(self, job: Json) -> list[Json]:
        return [pod for pod in self._cache.labelled(POD, self._key) if is_owned(pod, job)]

    def _was_held(self) -> bool:
        conditions = self._executor.resource.get("status", {}).get("conditions", [])
        return any(e["type"] == "Ready" and e["reason"] in (FETCHING, FAILED) for e in conditions)
