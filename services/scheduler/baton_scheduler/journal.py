"""The account of one request: its ids, usage and route, its spans, and its closing line in the log."""

import asyncio
import secrets
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import structlog
from opentelemetry.trace import SpanKind, StatusCode

from baton.telemetry.traces import context_of, start_span, trace_id_of
from baton_scheduler.errors import InvalidRequest, RequestError
from baton_scheduler.policy.placement import Site

log = structlog.get_logger()

MAX_LABEL_CHARS = 128


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


@dataclass(slots=True)
class Route:
    """The fields of `baton.v1.Route`."""

    trace_id: str
    prefill_worker: str = ""
    decode_worker: str = ""
    transport: str = "none"
    kv_bytes: int = 0
    reason: str = ""
    seed: int = 0
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    handoff_ms: float = 0.0
    decode_ms: float = 0.0
    attempts: int = 0


class Journal:
    """Queue, prefill and hand-off times are those of the first attempt to get that far; later ones count as decode."""

    def __init__(self, operation: str, headers: Mapping[str, str]) -> None:
        # A caller's own id is only a label: two live requests may carry the same.
        self.request_id = secrets.token_hex(12)
        self._labels = {"request_id": self.request_id}
        if caller_id := headers.get("x-request-id"):
            self._labels["caller_request_id"] = caller_id[:MAX_LABEL_CHARS]
        self.span = start_span(operation, headers, kind=SpanKind.SERVER)
        self.trace_context = context_of(self.span)
        self.usage = Usage()
        self.route = Route(trace_id_of(self.span))
        self._arrived_s = time.monotonic()
        self._queued_ns = time.time_ns()
        self._queue_ms: dict[int, float] = {}  # from arrival to each attempt
        self._first_token_s: float | None = None
        self._prefilled = False

    def queued(self, prompt_tokens: int, seed: int) -> None:
        self.usage.prompt_tokens, self.route.seed = prompt_tokens, seed
        start_span("prepare", self.span, start_ns=self._queued_ns).end()
        self._queued_ns = time.time_ns()

    def placed(self, attempt: int, site: Site) -> None:
        self.route.attempts = attempt
        if not self._prefilled:
            self._queue_ms[attempt] = self._elapsed_ms()
            self.route.reason, self.route.prefill_worker = site.reason, site.prefill.id
        attributes: dict[str, int | str] = {
            "baton.attempt": attempt,
            "baton.prefill_worker": site.prefill.id,
            "baton.decode_worker": site.decode.id,
            "baton.reason": site.reason,
        }
        start_span("queue", self.span, attributes, start_ns=self._queued_ns).end()

    def retried(self, attempt: int, reason: str) -> None:
        self._queued_ns = time.time_ns()
        self.span.add_event("returned", {"baton.attempt": attempt, "baton.reason": reason})
        log.debug("attempt returned", **self._labels, trace_id=self.route.trace_id, attempt=attempt, reason=reason)

    def prefilled(self, attempt: int, worker_id: str, cached_tokens: int, waited_ms: float, prefill_ms: float) -> None:
        if not self._prefilled:
            self._prefilled = True
            self.usage.cached_tokens = min(cached_tokens, self.usage.prompt_tokens)
            self.route.prefill_worker = worker_id
            self.route.queue_ms, self.route.prefill_ms = self._queue_ms[attempt] + waited_ms, prefill_ms

    def handed_off(self, transport: str, kv_bytes: int, handoff_ms: float) -> None:
        if self.route.transport == "none":
            self.route.transport, self.route.handoff_ms = transport, handoff_ms
        self.route.kv_bytes += kv_bytes

    def emitted(self, worker_id: str, now_s: float) -> None:
        if self._first_token_s is None:
            self._first_token_s = now_s
        self.usage.output_tokens += 1
        route = self.route
        route.decode_worker = worker_id
        route.decode_ms = max(0.0, (now_s - self._first_token_s) * 1000 - route.handoff_ms)

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        facts: dict[str, Any] = {**self._labels, "outcome": _outcome(error), **asdict(self.usage)}
        if isinstance(error, InvalidRequest):
            facts["field"] = error.field
        if self.route.attempts:
            facts |= asdict(self.route)
        facts = {name: round(value, 2) if isinstance(value, float) else value for name, value in facts.items()}
        facts |= {"trace_id": self.route.trace_id, "total_ms": round(self._elapsed_ms(), 2)}
        if self.span.is_recording():
            # OTLP's integers are signed, and a seed may need all 64 bits.
            self.span.set_attributes({f"baton.{k}": str(v) if k == "seed" else v for k, v in facts.items()})
            if isinstance(error, Exception):
                self.span.set_status(StatusCode.ERROR, _outcome(error))
        self.span.end()
        log.info("request ended", **facts)

    def _elapsed_ms(self) -> float:
        return (time.monotonic() - self._arrived_s) * 1000


def _outcome(error: BaseException | None) -> str:
    if error is None:
        return "ok"
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    return error.reason.lower() if isinstance(error, RequestError) else "internal"
