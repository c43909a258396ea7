"""The kopf wiring. kopf only watches: with no change handlers, it writes nothing."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import kopf

from afd_operator.api.names import Json
from afd_operator.kube.client import Client, load_credentials, needs_proxy
from afd_operator.kube.kinds import Kind

Observer = Callable[[Kind, str | None, Json], None]


async def watch(
    client: Client, kinds: Sequence[Kind], namespaces: Sequence[str], observe: Observer
) -> None:
    """Runs until SIGINT or SIGTERM."""
    registry, settings = kopf.OperatorRegistry(), _settings()
    for kind in kinds:
        _register(registry, kind, observe)
        if kind.selector:
            settings.watching.label_selectors[kind.group, kind.version, kind.plural] = kind.selector

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        return await _connection(client.configuration)

    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
    )


def _register(registry: kopf.OperatorRegistry, kind: Kind, observe: Observer) -> None:
    @kopf.on.event(kind.group, kind.version, kind.plural, id=kind.plural, registry=registry)
    async def changed(event: kopf.RawEvent, **_: Any) -> None:
        observe(kind, event["type"], cast(Json, event["object"]))


class _NoDiffs(kopf.DiffBaseStorage):
    """kopf would copy and compare each object at each event, for change handlers that we lack."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        pass


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    # Scanning needs the right to list namespaces and CRDs in the whole cluster.
    settings.scanning.disabled = True
    # Without limits, a connection that a proxy has dropped would look like a quiet cluster.
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 10
    settings.watching.chunk_size = 500
    # The default gives up after a minute, and an API server may be away for longer.
    settings.networking.error_backoffs = itertools.repeat(1)
    return settings


async def _connection(configuration: Any) -> kopf.ConnectionInfo:
    """kopf would choose its own credentials, and might then watch another cluster."""
    await load_credentials(configuration)
    scheme, _, token = configuration.api_key.get("BearerToken", "").partition(" ")
    return kopf.ConnectionInfo(
        server=configuration.host,
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        scheme=scheme or None,
        token=token.strip() or None,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
        proxy_url=configuration.proxy,
        trust_env=needs_proxy(configuration),
    )
