"""The middleware of a prefill server. It keeps a prompt's KV cache for a fitting decode server."""

from http import HTTPStatus

from afd_runtime.pairing.bodies import KV_PARAMS, App, Json, Receive, Send, editing, header
from afd_runtime.pairing.identity import IDENTITY_HEADER, identity_of

_MISMATCH = b"its model, tokenizer, chat template, or flags for tools, LoRA or images differ"


class Prefill:
    def __init__(self, app: App) -> None:
        self._app = app

    async def __call__(self, scope: Json, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        wanted = header(scope, IDENTITY_HEADER)
        if wanted and wanted != identity_of(scope["app"].state):
            await send({"type": "http.response.start", "status": HTTPStatus.CONFLICT})
            return await send({"type": "http.response.body", "body": _MISMATCH})

        async def edit(body: Json) -> Json:
            return body | {KV_PARAMS: {"do_remote_decode": True}} if wanted else body

        return await self._app(scope, editing(receive, edit), send)
