"""Why a pod is not ready, in words for the status."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from afd_operator.api import names
from afd_operator.api.names import Json

# The reasons of a pod that waits for devices, or for its turn in a queue.
UNSCHEDULABLE, GATED = "Unschedulable", "SchedulingGated"
# Among other things, the reason of a pod whose Secret does not exist.
CONFIG_ERROR = "CreateContainerConfigError"

_STARTING = {"ContainerCreating", "PodInitializing"}
_MESSAGE_LENGTH = 600

# What each of vLLM's processes says when the one below it has died, in place of the cause.
_REFERRAL = re.compile(r"root cause|Executor failed")
# The last line of a traceback, after whatever vLLM's logger and the supervisor put before it.
_EXCEPTION = re.compile(r"(?:^|[\])] )((?:\w+\.)*\w*(?:Error|Exception)(?:: .*)?)$")
# All that the log has on a worker that was killed by a signal.
_SUDDEN_DEATH = re.compile(r"Worker proc \S+ died unexpectedly.*")
# A traceback at one of these levels is of an error that was caught.
_HARMLESS = re.compile(r"\b(DEBUG|INFO|WARNING) \d\d-\d\d ")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# vLLM takes a path that does not exist for a name on the hub, whose client then rejects the name.
_ABSENT_PATH = re.compile(r"Repo id must [^\n]*: '([/.][^'\n]*)'")
_PATH_WITHOUT_CONFIG = re.compile(r"local directory specified: '([/.][^'\n]*)'")


@dataclass(frozen=True)
class Trouble:
    reason: str
    message: str

    @property
    def told(self) -> tuple[str, str]:
        return self.reason, self.message


@dataclass(frozen=True)
class Crash:
    """An exit of the engine whose cause is further up in the log than the pod's status reaches."""

    status: int
    # Tells it from the container's other exits.
    finished_at: str
    # The kubelet has the log as that of the previous container.
    is_previous: bool

    def explained_by(self, log: str) -> Trouble | None:
        cause = _root_cause(log)
        return _exit(names.ENGINE_CONTAINER, self.status, cause) if cause else None


def troubles_of(status: Json) -> Iterator[Trouble]:
    """Takes a pod's status. The most telling comes first."""
    for condition in status.get("conditions") or []:
        is_turned_away = condition.get("reason") in (UNSCHEDULABLE, GATED)
        if condition["type"] == "PodScheduled" and is_turned_away:
            yield Trouble(condition["reason"], _tail(condition.get("message", "")))
    if status.get("phase") == "Failed" and status.get("reason"):
        yield Trouble(status["reason"], _tail(status.get("message", "")))
    for kind in ("initContainerStatuses", "containerStatuses"):
        for container in status.get(kind) or []:
            if trouble := _container_trouble(container):
                yield trouble


def unexplained_crash(status: Json) -> Crash | None:
    for container in status.get("containerStatuses") or []:
        stop = _last_stop(container)
        if container["name"] == names.ENGINE_CONTAINER and stop.get("reason") != "OOMKilled":
            words = stop.get("message", "")
            if _REFERRAL.search(words) and not _root_cause(words):
                is_previous = "terminated" not in container.get("state", {})
                return Crash(stop["exitCode"], stop.get("finishedAt") or "", is_previous)
    return None


def _container_trouble(container: Json) -> Trouble | None:
    name, waiting = container["name"], container.get("state", {}).get("waiting", {})
    if waiting.get("reason", "CrashLoopBackOff") not in (*_STARTING, "CrashLoopBackOff"):
        return Trouble(waiting["reason"], _tail(waiting.get("message", "")))
    stop = _last_stop(container)
    if not stop or container.get("ready"):
        return None
    if name != names.ENGINE_CONTAINER and not stop["exitCode"]:
        return None
    words = stop.get("message", "")
    if _REFERRAL.search(words):
        words = _root_cause(words) or words
    return _exit(name, stop["exitCode"], words, killed=stop.get("reason") == "OOMKilled")


def _last_stop(container: Json) -> Json:
    states = (container.get(key, {}).get("terminated") for key in ("state", "lastState"))
    return next(filter(None, states), {})


def _exit(container: str, status: int, words: str, *, killed: bool = False) -> Trouble:
    if absent := _ABSENT_PATH.search(words):
        return Trouble("ModelNotFound", _absence(absent[1]))
    if folder := _PATH_WITHOUT_CONFIG.search(words):
        advice = "name the folder that holds the checkpoint itself"
        return Trouble(
            "ModelNotFound", f"spec.model.name: {folder[1]} has no config.json; {advice}"
        )
    # A device that runs out of memory shows only in the log.
    reason = "OutOfMemory" if killed or "out of memory" in words.lower() else "Crashed"
    message = f"container {container} exited with status {status}"
    return Trouble(reason, f"{message}: {_tail(words)}" if words else message)


def _absence(path: str) -> str:
    mount = names.MODEL_MOUNT
    if path.startswith(f"{mount}/"):
        return (
            f"spec.model.name: {path} is not in the volume; spec.model.volume is mounted at "
            f"{mount}, so it needs a folder {path.removeprefix(f'{mount}/')} with the checkpoint"
        )
    return (
        f"spec.model.name: {path} is not in the pod; put the checkpoint in spec.model.volume, "
        f"and use a path below {mount}"
    )


def _root_cause(log: str) -> str | None:
    """The last error before the first that only refers to it.

    Later errors are those of processes that died of the first death, and earlier ones were caught.
    """
    cause = None
    for line in _COLOUR.sub("", log).splitlines():
        if death := _SUDDEN_DEATH.search(line):
            cause = cause or death[0]
            break
        if _HARMLESS.search(line) or not (error := _EXCEPTION.search(line)):
            continue
        if not _REFERRAL.search(error[1]):
            cause = error[1]
        elif cause:
            break
    # An error says what is wrong in its first words, and goes on with advice.
    return cause[:_MESSAGE_LENGTH] if cause else None


def _tail(text: str) -> str:
    text = text.strip()
    return text if len(text) <= _MESSAGE_LENGTH else f"...{text[-_MESSAGE_LENGTH:]}"
