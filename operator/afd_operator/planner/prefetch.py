"""How far a prefetch Job has come, from the Job and its pods."""

from collections.abc import Sequence
from dataclasses import dataclass

from afd_operator.api.names import Json
from afd_operator.planner.pods import seconds_of
from afd_operator.planner.troubles import Trouble, troubles_of

FETCHING, FAILED = "Prefetching", "PrefetchFailed"
# The Job controller has made a pod long before, unless the API server refuses it.
POD_SECONDS = 30


@dataclass(frozen=True)
class Fetch:
    job: str
    model: str
    done: bool = False
    failure: Trouble | None = None
    # The spec's pods wait for it. Those that were made before the Job do not.
    holds: bool = False

    @property
    def told(self) -> tuple[str, str]:
        return FETCHING, f"Job {self.job} is fetching {self.model}; new pods wait for it"


def is_done(job: Json, pods: Sequence[Json]) -> bool:
    """Pods are watched and Jobs are not, so a pod tells it first."""
    succeeded = any(pod.get("status", {}).get("phase") == "Succeeded" for pod in pods)
    return succeeded or _condition(job, "Complete") is not None


def failure_of(job: Json, pods: Sequence[Json], now: float) -> Trouble | None:
    name = job["metadata"]["name"]
    if failed := _condition(job, "Failed"):
        why = failed.get("message") or failed.get("reason")
        return Trouble(FAILED, f"Job {name} has given up: {why}; delete it to try again")
    if not pods:
        if now < seconds_of(job["metadata"]["creationTimestamp"]) + POD_SECONDS:
            return None
        return Trouble(FAILED, f"Job {name} has no pod; `kubectl describe job {name}` says why")
    newest = max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])
    if trouble := next(troubles_of(newest.get("status", {})), None):
        return Trouble(FAILED, f"Job {name}: {trouble.reason}: {trouble.message}")
    return None


def _condition(job: Json, kind: str) -> Json | None:
    conditions = job.get("status", {}).get("conditions") or []
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, "True")), None)
