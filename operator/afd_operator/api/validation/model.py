"""Whether the pods will find the model, and keep its cache, on `model.volume`."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from afd_operator.api.names import HOME_MOUNT, MODEL_MOUNT, MODEL_VOLUME, ROLES, SHM_MOUNT, Role
from afd_operator.api.schema import Problem
from afd_operator.api.spec_fields import SpecFields
from afd_operator.api.variables import with_values

HUB_CACHE_VARIABLE = "HF_HUB_CACHE"
# If HF_HUB_CACHE is unset, the first of these that is set puts Hugging Face's cache in this folder.
_FALLBACK_VARIABLES = {
    "HUGGINGFACE_HUB_CACHE": "$(HUGGINGFACE_HUB_CACHE)",
    "HF_HOME": "$(HF_HOME)/hub",
}
_LEADING_SHELL_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")


def users_hub_cache(spec: SpecFields, role: Role) -> str | None:
    """The folder on model.volume that the user chose by a variable which HF_HUB_CACHE overrides."""
    if not _caches_on_volume(spec) or spec.variable(role, HUB_CACHE_VARIABLE).field:
        return None
    for name, folder in _FALLBACK_VARIABLES.items():
        if spec.variable(role, name).field and not _is_off_the_volume(spec, role, name):
            return folder
    return None


def model_problems(spec: SpecFields) -> Iterator[Problem]:
    if any(not _has_own_image(spec, role) for role in _roles_without_the_path(spec)):
        yield _outside_the_volume(spec, "")


def model_warnings(spec: SpecFields) -> Iterator[Problem]:
    if _roles_without_the_path(spec):
        yield _outside_the_volume(spec, "unless the image has it, ")
    for role in spec.roles_in_use if _caches_on_volume(spec) else ():
        for name in (HUB_CACHE_VARIABLE, "MODELSCOPE_CACHE", *_FALLBACK_VARIABLES):
            field, value = spec.variable(role, name)
            is_fallback = name in _FALLBACK_VARIABLES
            if is_fallback and spec.variable(role, HUB_CACHE_VARIABLE).field:
                continue
            if _is_off_the_volume(spec, role, name):
                outcome = f"stay in {MODEL_MOUNT}" if is_fallback else "are not kept there"
                yield Problem(
                    f"spec.{field}",
                    f"{name} is {value or 'empty'}, which is outside model.volume, "
                    f"so models {outcome}; remove it, or use a folder below {MODEL_MOUNT}",
                )
    if _caches_on_volume(spec) and not spec.unsplit:
        yield from _caches_apart(spec)


def _caches_apart(spec: SpecFields) -> Iterator[Problem]:
    """A variable that only one role has makes the volume hold the model twice."""
    for name in (HUB_CACHE_VARIABLE, *_FALLBACK_VARIABLES):
        attention, ffn = (spec.variable(role, name) for role in ROLES)
        if attention.field and ffn.field:
            return
        role, given = (ROLES[0], attention) if attention.field else (ROLES[1], ffn)
        is_default = name == HUB_CACHE_VARIABLE and given.value == MODEL_MOUNT
        if given.field and not is_default and not _is_off_the_volume(spec, role, name):
            yield Problem(
                f"spec.{given.field}",
                f"only this role has {name}, so each role may download the model into a folder "
                "of its own; set it in engine.env",
            )
            return


def _caches_on_volume(spec: SpecFields) -> bool:
    return bool(spec.model.volume) and not spec.model.is_path


def _is_off_the_volume(spec: SpecFields, role: Role, variable: str) -> bool:
    """Whether the variable names a folder outside model.volume. False if its value is unknown."""

    def value_of(name: str) -> str | None:
        field, value = spec.variable(role, name)
        return HOME_MOUNT if name == "HOME" and not field else value

    value = value_of(variable)
    if value is None or (folder := with_values(value, value_of)).startswith("$("):
        return False
    # The hub's client expands ${NAME} by itself.
    if found := _LEADING_SHELL_VARIABLE.match(folder):
        if not (start := value_of(found[1] or found[2])) or "$" in start:
            return False
        folder = start + folder[found.end() :]
    mounts = _mounts(spec, role)
    return not any(_is_within(folder, path) for path in mounts if mounts[path] == MODEL_VOLUME)


def _roles_without_the_path(spec: SpecFields) -> list[Role]:
    """The roles in whose pods `model.name` is on no volume, although there is a `model.volume`."""
    if not (spec.model.volume and spec.model.is_path):
        return []
    return [role for role in spec.roles_with_pods if not _may_have_the_path(spec, role)]


def _may_have_the_path(spec: SpecFields, role: Role) -> bool:
    pod = spec.pod_settings(role)
    path = posixpath.join(str(pod["containers"][0].get("workingDir", "")), spec.model.location)
    # An init container can copy the checkpoint into one of the operator's own volumes.
    filled = (HOME_MOUNT, SHM_MOUNT) if pod.get("initContainers") else ()
    return any(_is_within(path, folder) for folder in (*_mounts(spec, role), *filled))


def _has_own_image(spec: SpecFields, role: Role) -> bool:
    return any(each.image or each.template_container().get("image") for each in spec.layers(role))


def _outside_the_volume(spec: SpecFields, condition: str) -> Problem:
    name = spec.model.name
    example = f"{MODEL_MOUNT}/{PurePosixPath(name).name}"
    return Problem(
        "spec.model.name" if condition else "model.name",
        f"{name} is outside model.volume, which is mounted at {MODEL_MOUNT}; "
        f"{condition}use its path there, such as {example}",
    )


def _mounts(spec: SpecFields, role: Role) -> dict[str, object]:
    """The name of the volume at each path of the engine container that may hold a model."""
    own = spec.pod_settings(role)["containers"][0].get("volumeMounts", [])
    return {MODEL_MOUNT: MODEL_VOLUME} | {str(each["mountPath"]): each.get("name") for each in own}


def _is_within(path: str, folder: str) -> bool:
    return PurePosixPath(posixpath.normpath(path)).is_relative_to(folder)
