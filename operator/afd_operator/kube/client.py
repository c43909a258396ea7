"""Calls the API server with plain JSON, which is far cheaper than the generated models."""

import json
import os
import urllib.parse
import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping
from http import HTTPStatus
from typing import Any

import aiohttp
import yaml
from kubernetes.aio import client, config
from prometheus_client import Counter
from pydantic_core import from_json

from afd_operator.api.names import Json
from afd_operator.kube.kinds import Kind

REQUESTS = Counter("afd_operator_api_requests", "Requests other than watches", ["method", "code"])

# Just over the API server's own limit, so a write that times out is no longer under way.
_TIMEOUT_SECONDS = 65
_PAGE_SIZE = 500
# Otherwise a misspelt field of a podTemplate or the like would be dropped in silence.
_STRICT = {"fieldValidation": "Strict"}


class NoCredentials(Exception):
    pass


class Refused(Exception):
    """The API server said no, and changed nothing."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Unanswered(Exception):
    """The request may or may not have taken effect."""


async def load_credentials(configuration: Any) -> None:
    """$KUBECONFIG if it is set, else the pod's service account, else ~/.kube/config."""
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("KUBECONFIG"):
            config.load_incluster_config(configuration)
        else:
            await config.load_kube_config(
                os.environ.get("KUBECONFIG") or "~/.kube/config",
                client_configuration=configuration,
                persist_config=False,
            )
    except (config.ConfigException, OSError, TypeError, yaml.YAMLError) as error:
        advice = "point KUBECONFIG at a kubeconfig file, or run in a pod"
        raise NoCredentials(f"found no cluster ({error}); {advice}") from None


def needs_proxy(configuration: Any) -> bool:
    """Told to consult the environment, aiohttp does so in a thread for every request."""
    server = urllib.parse.urlsplit(configuration.host)
    named = server.scheme in urllib.request.getproxies()
    return named and not urllib.request.proxy_bypass(server.hostname)


class Client:
    def __init__(self, configuration: Any) -> None:
        self.configuration = configuration
        configuration.client_session_kwargs = {"trust_env": needs_proxy(configuration)}
        self._api = client.ApiClient(configuration)
        # Asked before each write, so that a pass stops where its leader's term ends.
        self.may_write: Callable[[], bool] = lambda: True

    @classmethod
    async def connect(cls) -> "Client":
        configuration = client.Configuration()
        await load_credentials(configuration)
        return cls(configuration)

    async def close(self) -> None:
        await self._api.close()

    async def pages(self, kind: Kind, namespace: str | None) -> AsyncIterator[Json]:
        query = {"limit": str(_PAGE_SIZE)}
        if kind.selector:
            query["labelSelector"] = kind.selector
        while True:
            page = await self.request("GET", kind.path(namespace), query=query)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def create(self, kind: Kind, body: Json) -> Json:
        return await self.request("POST", kind.path(body["metadata"]["namespace"]), body, _STRICT)

    async def patch(self, path: str, changes: Json) -> Json:
        return await self.request("PATCH", path, changes, _STRICT)

    async def request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: Mapping[str, str] = {},
        *,
        fenced: bool = True,
    ) -> Json:
        if fenced and method != "GET" and not self.may_write():
            raise Unanswered(f"{method} {path}: not sent, since this operator does not lead")
        media = "application/merge-patch+json" if method == "PATCH" else "application/json"
        _, url, headers, _, _ = await self._api.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": media},
            auth_settings=["BearerToken"],
        )
        try:
            response = await self._api.call_api(
                method, url, headers, body, _request_timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
            )
            content = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            REQUESTS.labels(method, "none").inc()
            raise Unanswered(f"{method} {path}: {str(error) or 'timed out'}") from None
        REQUESTS.labels(method, response.status).inc()
        if response.status < HTTPStatus.MULTIPLE_CHOICES:
            return dict(from_json(content))
        message = _message(content) or f"HTTP {response.status}"
        if response.status == HTTPStatus.UNAUTHORIZED:
            # Tokens from a kubeconfig's plugin expire.
            await load_credentials(self.configuration)
        if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.TOO_MANY_REQUESTS):
            raise Unanswered(f"{method} {path}: {message}")
        # An admission webhook that is down shows as a 500, and its owner needs to hear of that.
        if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR and "webhook" not in message:
            raise Unanswered(f"{method} {path}: {message}")
        raise Refused(response.status, message)


def _message(content: bytes) -> str:
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return content.decode(errors="replace").strip()[:500]
