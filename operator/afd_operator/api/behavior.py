"""A HorizontalPodAutoscaler's `behavior`, with the API server's own limits."""

from typing import Literal

from pydantic import Field

from afd_operator.api.schema import Schema


class Policy(Schema):
    type: Literal["Pods", "Percent"]
    value: int = Field(ge=1)
    period_seconds: int = Field(ge=1, le=1800)


class Direction(Schema):
    stabilization_window_seconds: int | None = Field(None, ge=0, le=3600)
    select_policy: Literal["Max", "Min", "Disabled"] = "Max"
    policies: list[Policy] = []


class Behavior(Schema):
    scale_up: Direction = Direction()
    scale_down: Direction = Direction()
