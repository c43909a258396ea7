"""Asks the shards' /healthz, which the kubelet's probes leave out."""

import contextlib
import http.client
import math
import time
from http import HTTPStatus

_PERIOD_SECONDS = 0.5
_TIMEOUT_SECONDS = 5


class Probe:
    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        # When the last request that passed was sent, by `time.monotonic`.
        self.passed_at = -math.inf

    def ask_forever(self) -> None:
        while True:
            sent_at = time.monotonic()
            # Not urllib, which would send this through the user's HTTP proxy.
            connection = http.client.HTTPConnection(self._host, self._port, _TIMEOUT_SECONDS)
            with (
                contextlib.closing(connection),
                contextlib.suppress(OSError, http.client.HTTPException),
            ):
                connection.request("GET", "/healthz")
                if connection.getresponse().status == HTTPStatus.OK:
                    self.passed_at = sent_at
            time.sleep(_PERIOD_SECONDS)
