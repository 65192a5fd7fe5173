"""One call over all its attempts: the metadata, the deadline, and whether and when to try again."""

import math
import random
import re
import time
from collections.abc import Mapping
from typing import Any

import grpc

from baton_client._errors import (
    BatonError,
    DeadlineExceededError,
    OverloadedError,
    UnavailableError,
    read_error,
    read_metadata,
)
from baton_client.v1.inference_pb2 import GenerateRequest

try:
    from opentelemetry.propagate import inject as _inject_trace_context
except ImportError:

    def _inject_trace_context(_: dict[str, str]) -> None:  # type: ignore[misc]
        """Without OpenTelemetry there is none."""


FIRST_BACKOFF_S = 0.25
MAX_BACKOFF_S = 8.0
MAX_RESUME_BACKOFF_S = 1.0  # somebody is watching the pause
MAX_BREAKS = 5  # with nothing received between them: the request may be what breaks the server
JITTER = 0.25  # callers that were refused together must not come back together
MAX_TIMEOUT_S = 1e8  # three years; gRPC takes a far longer one for a deadline that has passed


class Attempts:
    def __init__(
        self, timeout_s: float, max_retries: int, resume_timeout_s: float, metadata: Mapping[str, str]
    ) -> None:
        """Starts the clock, and takes the trace context that is current now."""
        if math.isnan(timeout_s):
            raise ValueError("timeout is nan, but must be a number of seconds, or math.inf for none")
        self._deadline_s = time.monotonic() + timeout_s
        self._retries_left = max_retries
        self._backoff_s = FIRST_BACKOFF_S
        self._resume_timeout_s = resume_timeout_s
        self._resume_by_s: float | None = None  # once an admitted attempt has broken
        self._breaks = 0
        self.retrying = False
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

    def note_progress(self) -> None:
        self._breaks = self._retries_left = 0  # from here on, another attempt must be a resumed one

    def wait_after(self, error: BatonError, *, admitted: bool) -> float:
        """The seconds until the next attempt. Raises `error` if there is to be none."""
        if admitted and isinstance(error, UnavailableError) and self._resume_timeout_s:
            self._resume_by_s, self._backoff_s = time.monotonic() + self._resume_timeout_s, FIRST_BACKOFF_S
            self._breaks += 1
        wait_s = max(error.retry_after or 0, self._backoff_s) * random.uniform(1, 1 + JITTER)
        if self._resume_by_s is None:
            patient, most_s = self._retries_left > 0, MAX_BACKOFF_S
        else:
            patient = self._breaks < MAX_BREAKS and time.monotonic() + wait_s < self._resume_by_s
            most_s = MAX_RESUME_BACKOFF_S
        passing = isinstance(error, OverloadedError | UnavailableError)
        # Where the wait would outlast the deadline, the error says more than the timeout would, and says it sooner.
        if not (passing and patient) or wait_s >= self._left_s():
            raise error from None
        self._retries_left -= 1
        self._backoff_s = min(2 * self._backoff_s, most_s)
        self.retrying = True
        return wait_s

    def wait_after_unary(self, failure: Any, request: object) -> float:
        """As `wait_after`, for a grpc.RpcError. A request that was admitted keeps the seed that it was given."""
        seed = read_metadata(failure.initial_metadata()).get("x-baton-seed")
        if seed and isinstance(request, GenerateRequest):
            request.sampling.seed = int(seed)
        return self.wait_after(read_error(failure), admitted=bool(seed))

    def _left_s(self) -> float:
        return self._deadline_s - time.monotonic()


def check_metadata(key: str, value: str) -> tuple[str, str]:
    """grpcio's own refusals are obscure, and quote all of the metadata, the API key too."""
    if not re.fullmatch(r"[0-9a-z_.-]+", key) or key.endswith("-bin"):
        raise ValueError(f"the metadata key {key!r} must be of letters, digits and _.-, and not end in -bin")
    if not (isinstance(value, str) and value.isascii() and value.isprintable()):
        raise ValueError(f"the metadata value of {key!r} must be a string of printable ASCII")
    return key, value
