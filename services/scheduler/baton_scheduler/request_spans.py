"""The scheduler's spans of one request. None holds any of its text."""

import time
from collections.abc import Mapping
from typing import Any

from opentelemetry.trace import Span, SpanKind, StatusCode

from baton.telemetry.traces import start_span
from baton_scheduler.account import Account
from baton_scheduler.classes import wait_class
from baton_scheduler.policy.decision import Retry, Start


class RequestSpans:
    def __init__(self, operation: str, headers: Mapping[str, str]) -> None:
        self.root = start_span(operation, headers, kind=SpanKind.SERVER)
        self._since_ns = time.time_ns()  # the start of `prepare`, then of each wait in the queue
        self._waiting = False
        self._replay: Span | None = None
        self._last_attempt = 0
        self._replayed_after = 0  # the last attempt that was placed before the replay began

    def queued(self) -> None:
        start_span("prepare", self.root, start_ns=self._since_ns).end()
        self._since_ns, self._waiting = time.time_ns(), True

    def placed(self, start: Start, decided_ns: int) -> None:
        """`decided_ns` is when the decision was begun."""
        record, site = start
        self._last_attempt, self._waiting = record.attempt.number, False
        if not self.root.is_recording():
            return
        decided_ns = max(decided_ns, self._since_ns)
        attempt = {"baton.attempt": record.attempt.number}
        start_span("queue", self.root, attempt, start_ns=self._since_ns).end(decided_ns)
        where: dict[str, int | str] = {
            "baton.placement": site.kind,
            "baton.reason": site.reason,
            "baton.prefill_worker": site.prefill.id,
            "baton.decode_worker": site.decode.id,
            "baton.choices": len(record.choices),
            "baton.replayed_tokens": len(record.emitted_ids),
        }
        start_span("placement", self.root, {**attempt, **where}, start_ns=decided_ns).end()

    def retried(self, retry: Retry) -> None:
        self._end_replay()
        self._since_ns, self._waiting = time.time_ns(), True
        why = {"baton.cause": retry.cause, "baton.reason": retry.reason}
        self._replay = start_span("replay", self.root, {"baton.attempt": retry.attempt.number, **why})
        self._replayed_after = self._last_attempt

    def prefilled(self, attempt: int) -> None:
        if attempt > self._replayed_after:
            self._end_replay()

    def end(self, account: Account, facts: Mapping[str, Any]) -> None:
        """`facts` are those of the log line."""
        if self.root.is_recording():
            if self._waiting:
                start_span("queue", self.root, start_ns=self._since_ns).end()
            self._end_replay()
            # OTLP's integers are signed, and a seed may need all 64 bits.
            attributes = {f"baton.{name}": str(value) if name == "seed" else value for name, value in facts.items()}
            attributes |= _classes(account) | _gen_ai(account, account.response_id or facts["request_id"])
            if account.outcome not in ("ok", "cancelled"):
                attributes["error.type"] = account.outcome
                self.root.set_status(StatusCode.ERROR, account.outcome)
            self.root.set_attributes(attributes)
        self.root.end()

    def _end_replay(self) -> None:
        if self._replay:
            self._replay.end()
            self._replay = None


def _classes(account: Account) -> dict[str, Any]:
    """Jaeger finds a span by an attribute's exact value, and not by a range."""
    classes: dict[str, Any] = {}
    if account.request:
        classes["baton.prompt_length"], classes["baton.output_length"] = account.lengths
    if account.ttft_s is not None:
        classes["baton.ttft_class"] = wait_class(account.ttft_s)
    return classes


def _gen_ai(account: Account, response_id: str) -> dict[str, Any]:
    """As OpenTelemetry's conventions for generative AI name them."""
    attributes: dict[str, Any] = {"gen_ai.provider.name": "baton", "gen_ai.response.id": response_id}
    if request := account.request:
        attributes |= {
            "gen_ai.operation.name": "chat" if request.is_chat else "text_completion",
            "gen_ai.request.model": account.model,
            "gen_ai.request.max_tokens": request.max_tokens,
            "gen_ai.request.choice.count": request.n,
            "gen_ai.request.temperature": float(request.sampling.temperature),
            "gen_ai.request.top_p": float(request.sampling.top_p),
            "gen_ai.usage.input_tokens": len(request.prompt_ids),
            "gen_ai.usage.cache_read.input_tokens": account.usage.cached_tokens,
            "gen_ai.usage.output_tokens": account.usage.output_tokens,
        }
    if account.ttft_s is not None:
        attributes |= {"gen_ai.response.model": account.model, "gen_ai.response.time_to_first_chunk": account.ttft_s}
    if account.finishes:
        attributes["gen_ai.response.finish_reasons"] = [finish.value for _, finish in sorted(account.finishes.items())]
    return attributes
