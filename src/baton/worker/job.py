"""What a worker tells of one attempt: its spans, its log lines and its timings."""

import time
from typing import NamedTuple

import structlog
from opentelemetry.trace import Span, StatusCode

from baton.core.events import Emitted, Prefilled, Returned
from baton.core.steps import Delay, Gaps, PromptChunk, Step
from baton.rpc.records import attempt_to_proto, record_from_proto
from baton.rpc.stubs import record_pb2
from baton.telemetry.traces import start_span, trace_id_of
from baton.worker.parts import Worker, now_s

log = structlog.get_logger()

Facts = dict[str, str | int | float]


class Copy(NamedTuple):
    """A hand-off that has been confirmed."""

    source_id: str
    kv_bytes: int
    reading_s: float  # for which a read was open
    first_token_s: float  # when that arrived
    reserved_s: float  # when the blocks here were


class Job:
    """An order, from its arrival. It is in one phase at a time, each a span: `prefill` or `hand-off`, then `decode`.

    One that is not `traced` makes no span after the first, which decides that.
    """

    def __init__(self, worker: Worker, message: record_pb2.Record, phase: str) -> None:
        self.record = record_from_proto(message)
        self._worker = worker
        self._trace_context = dict(message.trace_context)
        self._arrived_s = self._admitted_s = now_s()
        span = self._start_span(phase)
        self.traced = span.is_recording()
        self._span = span if self.traced else None
        self._trace_id = trace_id_of(span)
        self._gaps: Gaps | None = None  # from the first token on
        self._decoded_tokens = 0
        self._step_ended_s = 0.0  # of its prompt's latest chunk

    def begin_decode(self) -> None:
        if self.traced:
            self._span = self._start_span("decode")
            self._gaps = self._gaps or Gaps(self.record.attempt, self._step_ended_s)

    def end(self, facts: Facts | None = None) -> None:
        """Ends the current phase, if there is one."""
        if self._span is None:
            return
        self._span.set_attributes(facts or {})
        if self._gaps and self._gaps.cause:
            self._span.set_attributes(
                {
                    "baton.decoded_tokens": self._decoded_tokens,
                    "baton.longest_gap_ms": round(self._gaps.longest_s * 1000, 2),
                    "baton.longest_gap_cause": self._gaps.cause.value,
                }
            )
        self._span.end()
        self._span = None

    def admitted(self) -> None:
        self._admitted_s = now_s()

    def computed(self, chunk: PromptChunk, step: Step) -> None:
        # Where steps overlap, this one's start may lie before the order's arrival.
        started_s = max(step.started_s, self._arrived_s)
        self._admitted_s = min(self._admitted_s, started_s)  # the news of that may have been slow to get here
        if self._span is None:
            return
        self._step_ended_s = step.ended_s
        facts = {
            "baton.first_position": chunk.start,
            "baton.tokens": chunk.tokens,
            "baton.step_tokens": step.work.tokens,
            "baton.step_sequences": len(step.work.plan.chunks),
        }
        start_span("prefill chunk", self._span, facts, start_ns=_unix_ns(started_s)).end(_unix_ns(step.ended_s))

    def prefilled(self, event: Prefilled) -> None:
        waited_ms = (self._admitted_s - self._arrived_s) * 1000
        self._worker.outbox.report.prefilled.add(
            attempt=attempt_to_proto(event.attempt),
            cached_tokens=event.cached_tokens,
            waited_ms=waited_ms,
            prefill_ms=(now_s() - self._admitted_s) * 1000,
        )
        self.end(
            {
                "baton.prompt_tokens": len(self.record.prompt_ids),
                "baton.replayed_tokens": len(self.record.emitted_ids),
                "baton.cached_tokens": event.cached_tokens,
                "baton.waited_ms": round(waited_ms, 2),
            }
        )

    def read(self, kv_bytes: int, started_s: float) -> None:
        """One of a hand-off's reads has ended. There is at most one for each chunk."""
        if self._span is not None:
            facts = {"baton.kv_bytes": kv_bytes, "baton.gb_per_s": _gb_per_s(kv_bytes, now_s() - started_s)}
            start_span("kv read", self._span, facts, start_ns=_unix_ns(started_s)).end()

    def handed_off(self, copy: Copy) -> None:
        attempt, unhidden_s = self.record.attempt, now_s() - copy.first_token_s
        self._worker.outbox.report.handed_off.add(
            attempt=attempt_to_proto(attempt), kv_bytes=copy.kv_bytes, handoff_ms=unhidden_s * 1000
        )
        if not self.traced:
            return
        facts: Facts = {
            "baton.source": copy.source_id,
            "baton.transport": self._worker.transport.name,
            "baton.kv_bytes": copy.kv_bytes,
            "baton.handoff_ms": round(unhidden_s * 1000, 2),
        }
        if copy.kv_bytes:
            facts["baton.gb_per_s"] = _gb_per_s(copy.kv_bytes, copy.reading_s)
        self.end(facts)
        for_blocks_s = max(copy.reserved_s - copy.first_token_s, 0.0)
        waits = {Delay.BLOCKS: for_blocks_s, Delay.HAND_OFF: unhidden_s - for_blocks_s}
        self._gaps = Gaps(attempt, copy.first_token_s, waits)

    def emitted(self, emitted: Emitted, step: Step) -> None:
        # After a hand-off, the source's token is repeated.
        if self._gaps and emitted.position > len(self.record.emitted_ids):
            self._decoded_tokens += 1
            self._gaps.token(emitted.choice, step)

    def give_back(self, returned: Returned) -> None:
        self._worker.outbox.add_returned(returned)
        (log.info if returned.preempted else log.warning)(
            "preempted" if returned.preempted else "attempt failed",
            worker=self._worker.worker_id,
            request_id=returned.attempt.request_id,
            attempt=returned.attempt.number,
            trace_id=self._trace_id,
            reason=returned.reason,
        )
        if returned.preempted and self.traced:
            span = self._start_span("preemption")
            choices = returned.choices or self.record.choices
            span.set_attributes({"baton.reason": returned.reason, "baton.choices": choices})
            span.end()
        elif self._span is not None:
            self._span.set_status(StatusCode.ERROR, returned.reason)

    def _start_span(self, phase: str) -> Span:
        request_id, number = self.record.attempt
        facts: Facts = {"baton.worker": self._worker.worker_id, "baton.request_id": request_id, "baton.attempt": number}
        return start_span(phase, self._trace_context, facts)


def _gb_per_s(size: int, seconds: float) -> float:
    return float(f"{size / seconds / 1e9:.3g}")


def _unix_ns(monotonic_s: float) -> int:
    return time.time_ns() - round((now_s() - monotonic_s) * 1e9)
