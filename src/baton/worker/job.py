"""What a worker tells of one attempt: its spans, its log lines and its timings."""

import structlog
from opentelemetry.trace import Span, StatusCode

from baton.core.events import Prefilled, Returned
from baton.rpc.records import attempt_to_proto, record_from_proto
from baton.rpc.stubs import record_pb2
from baton.telemetry.traces import start_span, trace_id_of
from baton.worker.parts import Worker, now_s

log = structlog.get_logger()


class Job:
    """An order, from its arrival. It is in one phase at a time, each a span: `prefill` or `hand-off`, then `decode`."""

    def __init__(self, worker: Worker, message: record_pb2.Record, phase: str) -> None:
        self.record = record_from_proto(message)
        self._worker = worker
        self._trace_context = dict(message.trace_context)
        self._arrived_s = self._admitted_s = now_s()
        self._span: Span | None = self._start_span(phase)
        self._trace_id = trace_id_of(self._span)

    def begin(self, phase: str) -> None:
        self.end()
        self._span = self._start_span(phase)

    def end(self, attributes: dict[str, str | int | float] | None = None) -> None:
        """Ends the current phase, if there is one."""
        if self._span is not None:
            self._span.set_attributes(attributes or {})
            self._span.end()
            self._span = None

    def admitted(self) -> None:
        self._admitted_s = now_s()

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
                "baton.cached_tokens": event.cached_tokens,
                "baton.waited_ms": waited_ms,
            }
        )

    def handed_off(self, source_id: str, kv_bytes: int, handoff_ms: float) -> None:
        attempt, transport = attempt_to_proto(self.record.attempt), self._worker.transport.name
        self._worker.outbox.report.handed_off.add(attempt=attempt, kv_bytes=kv_bytes, handoff_ms=handoff_ms)
        self.end({"baton.source": source_id, "baton.transport": transport, "baton.kv_bytes": kv_bytes})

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
        if self._span is None:
            return
        if returned.preempted:
            self._span.add_event("preempted", {"baton.choices": returned.choices or self.record.choices})
        else:
            self._span.set_status(StatusCode.ERROR, returned.reason)

    def _start_span(self, phase: str) -> Span:
        request_id, number = self.record.attempt
        attributes: dict[str, str | int] = {
            "baton.worker": self._worker.worker_id,
            "baton.request_id": request_id,
            "baton.attempt": number,
        }
        return start_span(phase, self._trace_context, attributes)
