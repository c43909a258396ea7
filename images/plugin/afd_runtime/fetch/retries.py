"""Retries a request to a hub with exponential back-off, while its errors are transient.

The hub's library retries only some of its calls, and between tries it closes the one HTTP client
that all threads share. Several of its calls have no time limit, and get one here.
"""

import contextlib
import itertools
import random
import threading
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar

from huggingface_hub.utils import get_session, parse_ratelimit_headers

from afd_runtime.log import logger

Result = TypeVar("Result")

# These waits add up to over five minutes, which is the window of the hub's rate limits.
MOST_TRIES = 12
FIRST_WAIT_SECONDS = 0.5
SILENCE_SECONDS = 60
"""How long a request waits for its next byte. A CDN that lacks a range is slow to begin."""
_LONGEST_WAIT_SECONDS = 90
_LONGEST_RETRY_AFTER_SECONDS = 600
_TRANSIENT = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class FetchError(Exception):
    """Its text is for the user."""


class Interrupted(Exception):
    """An answer ended early, or its address has expired."""


def retrying(
    what: str, attempt: Callable[[], Result], cancelled: threading.Event | None = None
) -> Result:
    cancelled = cancelled or threading.Event()
    for tries in itertools.count(1):
        # This is checked on every try, since the library replaces its client after some errors.
        if _limit_silence not in (hooks := get_session().event_hooks["request"]):
            hooks.append(_limit_silence)
        try:
            return attempt()
        except FetchError:
            raise
        except Exception as error:
            transient = _transient_cause(error)
            if transient is None or tries == MOST_TRIES:
                after = f" in {tries} tries" if transient else ""
                # An HTTP error is not chained, since its traceback would log the signed URL.
                cause = None if status_of(transient or error) else error
                raise FetchError(f"cannot fetch {what}{after}: {_describe(error)}") from cause
            # Jitter keeps a deployment's pods from all retrying at one moment.
            wait = min(FIRST_WAIT_SECONDS * 2 ** (tries - 1), _LONGEST_WAIT_SECONDS)
            wait = _retry_after(transient) + wait * random.uniform(1, 1.25)
            logger.warning(
                "Fetching %s: %s. Try %d of %d follows in %.1f s",
                *(what, _describe(transient), tries + 1, MOST_TRIES, wait),
            )
        if cancelled.wait(wait):
            break
    raise FetchError(f"{what} is no longer needed")


def _limit_silence(request: Any) -> None:
    limits = request.extensions["timeout"]
    request.extensions["timeout"] = {stage: limits[stage] or SILENCE_SECONDS for stage in limits}


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _transient_cause(error: BaseException | None) -> BaseException | None:
    """The library wraps some errors in its own, so this looks at their causes too."""
    while error is not None:
        if status := status_of(error):
            return error if status in _TRANSIENT or status >= 500 else None
        # By name, since the library's releases differ in which HTTP client they use.
        is_network = any(cls.__name__ == "TransportError" for cls in type(error).__mro__)
        if is_network or isinstance(error, Interrupted | ConnectionError):
            return error
        error = error.__cause__
    return None


def _retry_after(transient: Any) -> float:
    if not status_of(transient):
        return 0
    limit, seconds = parse_ratelimit_headers(transient.response.headers), 0
    if limit and not limit.remaining:
        seconds = limit.reset_in_seconds
    with contextlib.suppress(ValueError):
        seconds = int(transient.response.headers.get("Retry-After", ""))
    return min(max(seconds, 0), _LONGEST_RETRY_AFTER_SECONDS)


def _describe(error: BaseException) -> str:
    """The library's own text would put a signed address into the log."""
    if not (status := status_of(error)):
        return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(".")
    said = getattr(error, "server_message", None)
    text = f"the hub answered {status}" + (f" ({said})" if said else "")
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        text += "; check the name and the revision, and give a gated or private model a token"
    return text
