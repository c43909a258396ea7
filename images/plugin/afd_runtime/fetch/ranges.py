"""Reads byte ranges of one file on a hub."""

import threading
from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import urlsplit

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from afd_runtime.fetch.repository import Repository
from afd_runtime.fetch.retries import SILENCE_SECONDS, FetchError, Interrupted, retrying


class RangesUnsupported(FetchError):
    pass


class HubFile:
    def __init__(self, repository: Repository, name: str, cancelled: threading.Event) -> None:
        self.name, self.size = name, repository.sizes[name]
        self._url = hf_hub_url(repository.name, name, revision=repository.commit)
        self._cancelled = cancelled
        self._location: str | None = None
        self._locating = threading.Lock()

    def read(self, start: int, end: int) -> bytearray:
        data = bytearray()

        def attempt() -> None:
            # After an interruption, only the bytes that are still missing are requested.
            if start + len(data) < end:
                self._stream(start + len(data), end, data.extend)
            if start + len(data) != end:
                raise Interrupted(f"{len(data)} of {end - start} bytes came")

        retrying(f"bytes {start} to {end} of {self.name}", attempt, self._cancelled)
        return data

    def _locate(self) -> str:
        """The hub limits the rate of requests and its CDN does not, so the hub is asked once."""
        with self._locating:
            if self._location is None:
                # With this header the hub names a plain URL, and does not answer in Xet's protocol.
                found = get_hf_file_metadata(self._url, headers={"Accept": "*/*"})
                self._location = str(found.location)
            return self._location

    def _stream(self, start: int, end: int, receive: Callable[[bytes], None]) -> None:
        location = self._locate()
        on_hub = urlsplit(location)[:2] == urlsplit(self._url)[:2]
        # A CDN's address is signed, and the token is for the hub alone.
        headers = build_hf_headers(token=None if on_hub else False)
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with get_session().stream(
            "GET", location, headers=headers, timeout=SILENCE_SECONDS
        ) as response:
            status = response.status_code
            if not on_hub and 400 <= status < 500 and status != HTTPStatus.TOO_MANY_REQUESTS:
                self._location = None
                raise Interrupted(f"the CDN answered {status}, so its address may have expired")
            hf_raise_for_status(response)
            sent = response.headers.get("Content-Range", "the whole file")
            if sent not in (f"bytes {start}-{end - 1}/{size}" for size in (self.size, "*")):
                raise RangesUnsupported(
                    f"the hub sent {sent} when asked for bytes {start}-{end - 1} of {self.name}"
                )
            for chunk in response.iter_bytes():
                receive(chunk)
