"""The `status` of an AFDDeployment."""

from typing import Literal

from pydantic import Field

from afd_operator.api.schema import Schema


class Condition(Schema):
    type: str
    """Ready (all is as declared), Available (it can answer), Progressing or Degraded."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """Why, in one word for programs."""
    message: str
    """Why, for people."""
    observed_generation: int | None = None
    """The generation of the spec that this describes."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When `status` last changed."""


class Revisions(Schema):
    attention: str | None = None
    """The name of a ControllerRevision for attention servers."""
    ffn: str | None = None
    """The name of one for FFN sets. With an upstream connector the two are the same."""


class Paths(Schema):
    direct: int
    """Links whose shard maps attention's device memory, as in a colocated pod."""
    nixl_device: int
    """Links on which NIXL moves rows between the devices' memories, by RDMA or NVLink."""
    nixl_host: int
    """Links on which NIXL moves rows through host memory, which is several times slower."""


class Moment(Schema):
    time: int
    """In seconds since 1970."""
    servers: int
    """A number of servers, or a change of it."""


class ServerScalingState(Schema):
    message: str
    """What the built-in autoscaler last saw and decided."""
    level: float | None = None
    """The servers that the load calls for, smoothed."""
    trend: float | None = None
    """By how many that grows in an hour, smoothed."""
    capacity: float | None = None
    """The requests that one server has been seen to run at once."""
    is_capacity_proven: bool | None = None
    """Whether a queue has shown that a server can run no more than that."""
    refusal: str | None = None
    """Why the last change of `replicas` could not be made."""
    recommendations: list[Moment] = []
    """When each number of servers was last called for, within the stabilization windows."""
    changes: list[Moment] = []
    """The changes of `replicas` that the policies in `behavior` still count."""


class SetScalingState(Schema):
    message: str
    """What was last seen and decided."""
    count: int
    """The sets that the load calls for, without spares."""
    wanted: int | None = None
    """Another number that the load has called for, but not yet for long enough."""
    since: int | None = None
    """Since when it has, in seconds since 1970."""


class ScalingState(Schema):
    time: int
    """When the load was last judged, in seconds since 1970."""
    servers: ServerScalingState | None = None
    """With `provider: builtin`."""
    sets: SetScalingState | None = None
    """With `autoscaling.sets`."""


class Status(Schema):
    # Helm 4, Flux and others take a resource with no status for ready. With this default, one that
    # the operator has not yet seen reads as behind its spec, and they wait.
    observed_generation: int = -1
    """The generation of the spec that this describes, or -1 until the operator has seen it."""
    selector: str | None = None
    """A label selector that matches one pod of each attention server."""
    replicas: int | None = None
    """Attention servers that exist and are not stopping."""
    ready_replicas: int | None = None
    """Attention servers whose pods are all ready."""
    updated_replicas: int | None = None
    """Attention servers that match the spec."""
    sets: int | None = None
    """FFN sets that exist and are not stopping."""
    ready_sets: int | None = None
    """FFN sets whose pods are all ready."""
    updated_sets: int | None = None
    """FFN sets that match the spec."""
    paths: Paths | None = None
    """How many links of the ready servers take each path. Unset while none reports one: only the
    mailbox connector has paths."""
    autoscaling: ScalingState | None = None
    """What the operator's own autoscaling remembers, so that another operator can carry on."""
    revisions: Revisions | None = None
    """The revisions of the last valid spec."""
    fallback_revisions: Revisions | None = None
    """During an update, the revisions that served before it. Lost pods are made from them while
    the update waits or is paused."""
    rosters: list[str] | None = None
    """For each running group of pods that restart as one: its name, and a hash of their UIDs."""
    last_progress_time: str | None = Field(None, json_schema_extra={"format": "date-time"})
    """When the work under way began, or last advanced."""
    url: str | None = None
    """Where clients in the cluster reach the OpenAI-compatible API."""
    conditions: list[Condition] = Field(
        [],
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Ready, Available, Progressing and Degraded."""
