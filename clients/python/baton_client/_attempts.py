"""One call over all its attempts: the metadata, the deadline, and whether and when to try again."""

import math
import random
import re
import time
from collections.abc import Mapping
from typing import Any

import grpc

from baton_client._errors import BatonError, DeadlineExceededError, OverloadedError, UnavailableError

try:
    from opentelemetry.propagate import inject as _inject_trace_context
except ImportError:

    def _inject_trace_context(_: dict[str, str]) -> None:  # type: ignore[misc]
        """Without OpenTelemetry there is none."""


FIRST_BACKOFF_S = 0.25
MAX_BACKOFF_S = 8.0
JITTER = 0.25  # callers that were refused together must not come back together
MAX_TIMEOUT_S = 1e8  # three years; gRPC takes a far longer one for a deadline that has passed


class Attempts:
    def __init__(self, timeout_s: float, max_retries: int, metadata: Mapping[str, str]) -> None:
        """Starts the clock, and takes the trace context that is current now."""
        if math.isnan(timeout_s):
            raise ValueError("timeout is nan, but must be a number of seconds, or math.inf for none")
        self._deadline_s = time.monotonic() + timeout_s
        self._retries_left = max_retries
        self._backoff_s = FIRST_BACKOFF_S
        trace_context: dict[str, str] = {}
        _inject_trace_context(trace_context)
        merged = {key.lower(): value for key, value in (trace_context | dict(metadata)).items()}
        self._metadata = tuple(check_metadata(key, value) for key, value in merged.items())

    def keywords(self) -> dict[str, Any]:
        """For the stub's method, to make the next attempt."""
        left_s = self._left_s()
        if left_s <= 0:  # gRPC would send the request all the same
            raise DeadlineExceededError("the timeout passed before the call", grpc.StatusCode.DEADLINE_EXCEEDED)
        return {"timeout": left_s if left_s < MAX_TIMEOUT_S else None, "metadata": self._metadata}

    def wait_after(self, error: BatonError) -> float:
        """The seconds until the next attempt. Raises `error` if there is to be none."""
        wait_s = max(error.retry_after or 0, self._backoff_s) * random.uniform(1, 1 + JITTER)
        passing = isinstance(error, OverloadedError | UnavailableError)
        # Where the wait would outlast the deadline, the error says more than the timeout would, and says it sooner.
        if not passing or self._retries_left <= 0 or wait_s >= self._left_s():
            raise error from None
        self._retries_left -= 1
        self._backoff_s = min(2 * self._backoff_s, MAX_BACKOFF_S)
        return wait_s

    def _left_s(self) -> float:
        return self._deadline_s - time.monotonic()


def check_metadata(key: str, value: str) -> tuple[str, str]:
    """grpcio's own refusals are obscure, and quote all of the metadata, the API key too."""
    if not re.fullmatch(r"[0-9a-z_.-]+", key) or key.endswith("-bin"):
        raise ValueError(f"the metadata key {key!r} must be of letters, digits and _.-, and not end in -bin")
    if not (isinstance(value, str) and value.isascii() and value.isprintable()):
        raise ValueError(f"the metadata value of {key!r} must be a string of printable ASCII")
    return key, value
