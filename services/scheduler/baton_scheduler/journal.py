"""Follows a request from arrival to end, and tells its account, spans, metrics and the log what happens."""

import asyncio
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import structlog

from baton.core.request import Finish
from baton.telemetry.traces import context_of, trace_id_of
from baton_scheduler.account import Account, Route
from baton_scheduler.asked import Asked
from baton_scheduler.classes import Endpoint
from baton_scheduler.errors import InvalidRequest, Overloaded, RequestError, ShuttingDown
from baton_scheduler.metrics.requests import RequestMetrics
from baton_scheduler.metrics.series import Count, Histogram
from baton_scheduler.policy.decision import Retry, Start
from baton_scheduler.recording.recorder import Recorder
from baton_scheduler.request_spans import RequestSpans
from baton_scheduler.validation import ValidRequest

log = structlog.get_logger()

MAX_LABEL_CHARS = 128


class Journals:
    """Opens each request's journal, and knows which requests a drain has to wait for."""

    def __init__(self, model: str, metrics: RequestMetrics, recorder: Recorder | None) -> None:
        self.model, self.metrics, self.recorder = model, metrics, recorder
        self.draining = False  # once set, no request is accepted
        self._accepted: set[Account] = set()
        self._drained = asyncio.Event()

    def open(self, operation: str, endpoint: Endpoint, tenant: str, headers: Mapping[str, str]) -> "Journal":
        """The caller must enter it at once."""
        journal = Journal(self, operation, endpoint, tenant, headers)
        if not self.draining:
            self._accepted.add(journal.account)
        if self.recorder:
            self.recorder.arrived(journal.account)
        return journal

    def check_accepted(self, account: Account) -> None:
        if account not in self._accepted:
            raise ShuttingDown("the scheduler is shutting down, and takes no new requests")

    @property
    def unfinished(self) -> int:
        return len(self._accepted)

    async def drained(self) -> None:
        """Returns once the requests that arrived before `draining` was set have ended."""
        if self._accepted:
            await self._drained.wait()

    def ended(self, account: Account, asked: Sequence[Asked]) -> None:
        self._accepted.discard(account)
        if self.draining and not self._accepted:
            self._drained.set()
        if self.recorder:
            self.recorder.ended(account, asked)
        self.metrics.ended(account)


class Journal:
    """Queue, prefill and hand-off times are those of the first attempt to get that far; later ones count as decode."""

    # From the first token on.
    _tokens: Count
    _gaps: Histogram

    def __init__(
        self, journals: Journals, operation: str, endpoint: Endpoint, tenant: str, headers: Mapping[str, str]
    ) -> None:
        self._journals = journals
        # A caller's own id is only a label: two live requests may carry the same.
        self.request_id = secrets.token_hex(12)
        self._labels = {"request_id": self.request_id}
        if caller_id := headers.get("x-request-id"):
            self._labels["caller_request_id"] = caller_id[:MAX_LABEL_CHARS]
        self._spans = RequestSpans(operation, headers)
        self.trace_context = context_of(self._spans.root)
        self.account = Account(
            endpoint, journals.model, time.monotonic(), Route(trace_id_of(self._spans.root), tenant=tenant)
        )
        self.usage, self.route = self.account.usage, self.account.route
        self.system_fingerprint = ""  # it changes if another model takes the request over
        self._asked: Sequence[Asked] = ()
        self._queue_ms: dict[int, float] = {}  # from arrival to each attempt
        self._last_token_s: dict[int, float] = {}  # of each choice
        self._prefilled = False

    def accept(self, asked: Sequence[Asked]) -> None:
        """Notes what a call asks for, before any of it is validated. Raises ShuttingDown if it came during a drain."""
        self._asked = asked
        self._journals.check_accepted(self.account)

    def validated(self, request: ValidRequest, model: str, pool: str) -> None:
        self.account.model, self.route.pool = model, pool
        self.account.request, self._asked = request, ()
        self.account.finishes = {index: each.finish for index, each in request.resumed.items() if each.finish}

    def queued(self) -> None:
        account = self.account
        assert account.request
        self.usage.prompt_tokens, self.route.seed = len(account.request.prompt_ids), account.request.sampling.seed
        account.queued_s = time.monotonic()
        self._spans.queued()
        self._journals.metrics.queued(account)

    def placed(self, start: Start, decided_ns: int) -> None:
        self.route.attempts = attempt = start.record.attempt.number
        if not self._prefilled:
            self._queue_ms[attempt] = (time.monotonic() - self.account.arrived_s) * 1000
            self.route.reason, self.route.prefill_worker = start.site.reason, start.site.prefill.id
            self.account.placement = start.site.kind
        self._spans.placed(start, decided_ns)

    def retried(self, retry: Retry) -> None:
        self._spans.retried(retry)
        ids = self._labels | {"trace_id": self.route.trace_id}
        log.debug("attempt returned", **ids, attempt=retry.attempt.number, reason=retry.reason)

    def prefilled(self, attempt: int, worker_id: str, cached_tokens: int, waited_ms: float, prefill_ms: float) -> None:
        self._spans.prefilled(attempt)
        if not self._prefilled:
            self._prefilled = True
            self.usage.cached_tokens = min(cached_tokens, self.usage.prompt_tokens)
            self.route.prefill_worker = worker_id
            self.route.queue_ms, self.route.prefill_ms = self._queue_ms[attempt] + waited_ms, prefill_ms
            self._journals.metrics.prefilled(self.account)

    def handed_off(self, transport: str, kv_bytes: int, handoff_ms: float) -> None:
        if self.route.transport == "none":
            self.route.transport, self.route.handoff_ms = transport, handoff_ms
        self.route.kv_bytes += kv_bytes

    def emitted(self, worker_id: str, choice: int, finish: Finish | None, now_s: float) -> None:
        """Runs for every token of every stream: keep it light."""
        account, route = self.account, self.route
        if account.first_token_s is None:
            account.first_token_s = now_s
            self._tokens, self._gaps = self._journals.metrics.first_token(account)
        if (before_s := self._last_token_s.get(choice)) is not None:
            self._gaps.observe(gap_s := now_s - before_s)
            if gap_s > account.longest_gap_s:
                account.longest_gap_s = gap_s
        self._last_token_s[choice] = account.last_token_s = now_s
        self._tokens.value += 1
        self.usage.output_tokens += 1
        route.decode_worker = worker_id
        route.decode_ms = max(0.0, (now_s - account.first_token_s) * 1000 - route.handoff_ms)
        if finish:
            account.finishes[choice] = finish

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        account = self.account
        account.outcome, account.ended_s = _outcome(error), time.monotonic()
        facts: dict[str, Any] = {**self._labels, "endpoint": account.endpoint, "model": account.model}
        facts |= {"tenant": self.route.tenant, "outcome": account.outcome, **asdict(self.usage)}
        if isinstance(error, InvalidRequest):
            facts["field"] = error.field
        elif isinstance(error, Overloaded):
            facts["refusal"] = account.refusal = error.cause
            facts["pool"] = self.route.pool
        if account.request and account.request.resumed:
            facts["resumed_tokens"] = account.request.resumed_tokens
        if self.route.attempts:
            facts |= asdict(self.route) | {"placement": account.placement}
        if account.ttft_s is not None:
            facts |= {"ttft_ms": account.ttft_s * 1000, "longest_gap_ms": account.longest_gap_s * 1000}
        facts |= {"trace_id": self.route.trace_id, "total_ms": (account.ended_s - account.arrived_s) * 1000}
        facts = {name: round(value, 2) if isinstance(value, float) else value for name, value in facts.items()}
        self._journals.ended(account, self._asked)
        self._spans.end(account, facts)
        log.info("request ended", **facts)


def _outcome(error: BaseException | None) -> str:
    if error is None:
        return "ok"
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    return error.reason.lower() if isinstance(error, RequestError) else "internal"
