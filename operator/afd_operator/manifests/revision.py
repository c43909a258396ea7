"""The ControllerRevision that pins a role's pods.

Its name hashes what the user wrote, and its data holds the rendered templates. So a new operator
restarts nothing, and a replacement pod is like the one that it replaces.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from afd_operator.api import arguments, names
from afd_operator.api.names import ROLES, Json, Role
from afd_operator.api.resource import AFDDeployment
from afd_operator.api.spec import Spec
from afd_operator.manifests.defaults import Defaults, Images, choose_defaults
from afd_operator.manifests.devices import claim_templates
from afd_operator.manifests.metadata import child_metadata, child_name, digest
from afd_operator.manifests.pod_template import pod_templates

# Changing what these hashes cover restarts every pod of every user.


def link_of(resource: AFDDeployment) -> str:
    """A hash of all that may decide whether an attention server and an FFN set fit each other."""
    spec = resource.spec
    return digest(
        [
            resource.metadata.uid,
            resource.metadata.annotations.get(names.RESTART_ANNOTATION),
            spec.accelerator,
            _without(spec.model.written(), "servedName", "tokenSecret"),
            spec.topology.ffn.written(),
            _without(spec.connector.written(), "failoverSeconds"),
            _without(spec.engine.written(), "resources", "device", "podTemplate"),
            *filter(None, [spec.scheduling.topology_key, _model_flags(spec), spec.colocated]),
        ]
    )


def revision_name(resource: AFDDeployment, role: Role) -> str:
    spec = resource.spec
    role = "attention" if spec.has_own_sets else role
    written = [link_of(resource), *(layer.written() for layer in spec.layers(role))]
    if role == "attention":
        written += [spec.model.written(), spec.connector.written(), spec.shape(role).written()]
    else:
        written.append(_without(spec.model.written(), "servedName"))
    if spec.has_own_sets:
        written.append(spec.ffn.written())
    written += filter(None, [spec.scheduling.written()])
    return child_name(resource.metadata, role, digest(written))


def current_revisions(
    resource: AFDDeployment, images: Images, existing: Mapping[str, Json]
) -> dict[Role, Json]:
    """Each role's revision for this spec: the one in `existing`, or else a new one.

    A fixed group, like a colocated pod, has one revision for both roles.
    """
    link = link_of(resource)
    defaults = choose_defaults(resource.spec, images)
    for other in existing.values():
        # A role that is edited alone must still fit the other, whatever today's defaults are.
        if other["metadata"]["labels"].get(names.LINK_LABEL) == link:
            pinned = {k: v for k, v in other["data"]["defaults"].items() if v is not None}
            defaults = dataclasses.replace(defaults, **pinned)
    number = 1 + max((other["revision"] for other in existing.values()), default=0)
    revisions: dict[Role, Json] = {}
    for roles in [ROLES] if resource.spec.has_own_sets else [(role,) for role in ROLES]:
        found = existing.get(revision_name(resource, roles[0]))
        revisions |= dict.fromkeys(
            roles, found or _revision(resource, roles, link, defaults, number)
        )
    return revisions


def needed_by(revision: Json) -> list[Json]:
    """The objects that its pods refer to."""
    return list(revision["data"].get("claimTemplates", []))


def _revision(
    resource: AFDDeployment, roles: Sequence[Role], link: str, defaults: Defaults, number: int
) -> Json:
    spec, role = resource.spec, roles[0]
    if spec.colocated:
        # The shards have no pods, but run in their server's.
        roles = [role]
    data: Json = {
        "defaults": dataclasses.asdict(defaults),
        "pods": pod_templates(resource, roles, link, defaults),
        "scheduling": spec.scheduling.written(),
        "claimTemplates": [made for each in roles for made in claim_templates(resource, each)],
    }
    if spec.upstream:
        data["roles"] = {each: spec.shape(each).pods for each in roles}
    if spec.colocated:
        data["colocated"] = True
    labels = {names.ROLE_LABEL: role, names.LINK_LABEL: link}
    return {
        "apiVersion": "apps/v1",
        "kind": "ControllerRevision",
        "metadata": child_metadata(resource.metadata, revision_name(resource, role), labels),
        "revision": number,
        "data": data,
    }


def _model_flags(spec: Spec) -> list[list[str]]:
    """Those of a role's own arguments that make it serve other weights."""
    return [
        [role, flag, value]
        for role in ROLES
        for flag in ("--revision", "--dtype", "--quantization", "--hf-overrides")
        if (value := arguments.value_of(getattr(spec, role).args, flag))
    ]


def _without(fields: Json, *keys: str) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}
