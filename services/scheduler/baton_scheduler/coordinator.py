"""Runs one pool: tells its dispatcher what happens, and carries out what it decides.

All of this runs on the event loop, and nothing here waits between an event and its decision.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import structlog

from baton.core.cost import StepCost
from baton.core.request import Record
from baton.rpc.records import attempt_from_proto, attempt_to_proto, record_to_proto, split_hashes
from baton.rpc.stubs import fleet_pb2
from baton_scheduler.errors import NoWorker, ShuttingDown
from baton_scheduler.journal import Journal
from baton_scheduler.link_checks import LinkChecks, Send, peer_of
from baton_scheduler.metrics.fleet import FleetMetrics, PoolName
from baton_scheduler.policy.decision import Start
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.fleet import Tuning
from baton_scheduler.policy.lines import Ticket
from baton_scheduler.policy.progress import Begun, Progress
from baton_scheduler.policy.tenants import Tenant
from baton_scheduler.policy.workers import Worker
from baton_scheduler.reply import Reply
from baton_scheduler.streams import Streams
from baton_scheduler.validation import ServedModel

log = structlog.get_logger()

TIMER_GRAIN_S = 0.001  # uvloop rounds to this, and a timer that rang early would be set again and again

# The one that can go on with a request whose own pool cannot. The flag says that it would otherwise fail now.
FallBack = Callable[[Progress, bool], "Coordinator | None"]


@dataclass(slots=True)
class _Custody:
    """Who has a request now."""

    coordinator: "Coordinator"
    ticket: Ticket
    fall_back: FallBack


class Coordinator:
    def __init__(self, name: PoolName, dispatcher: Dispatcher, metrics: FleetMetrics) -> None:
        self.dispatcher = dispatcher
        self._name, self._metrics = name, metrics
        self._streams = Streams(dispatcher, self._carry_out)
        self._live = self._streams.live
        self._custodies: dict[str, _Custody] = {}
        self._senders: dict[Worker, Send] = {}
        self._link_checks = LinkChecks(dispatcher, self._senders)
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = math.inf
        metrics.start_at_zero(name)

    def close(self) -> None:
        self._streams.catch_up_all()
        for request_id in list(self._live):
            self._streams.drop(request_id, ShuttingDown("the scheduler is shutting down"))
        self._carry_out()

    @contextmanager
    def admit(
        self,
        record: Record,
        block_size: int,
        model: ServedModel,
        journal: Journal,
        tenant: Tenant,
        deadline_s: float | None,
        fall_back: FallBack,
    ) -> Iterator[Reply]:
        """Queues a request, or raises RequestError. Leaving the block stops whatever work is left."""
        assert journal.account.request
        begun = [Begun(i, each.ids, each.finish is not None) for i, each in journal.account.request.resumed.items()]
        ticket = self.dispatcher.submit(
            record, block_size, time.monotonic(), tenant=tenant, deadline_s=deadline_s, begun=begun
        )
        custody = self._custodies[journal.request_id] = _Custody(self, ticket, fall_back)
        try:
            reply = self._streams.open(journal.account.request, model, journal)
            journal.queued()
            self._carry_out()
            yield reply
        finally:
            custody.coordinator._release(journal.request_id)

    def _release(self, request_id: str) -> None:
        del self._custodies[request_id]
        if self._live.pop(request_id, None):
            self.dispatcher.abandon(request_id)
            self._carry_out()

    def pass_on_stranded(self) -> None:
        if stranded := self.dispatcher.stranded:
            for ticket in stranded:
                self._pass_on(ticket.id, last_chance=False)
            self._carry_out()

    def _pass_on(self, request_id: str, *, last_chance: bool) -> bool:
        """Whether another pool goes on with a request for which this one has no worker left."""
        custody = self._custodies[request_id]
        heir = custody.fall_back(custody.ticket.progress, last_chance)
        if heir is None or heir is self:
            return False
        self.dispatcher.abandon(request_id)
        heir._live[request_id] = live = self._live.pop(request_id)
        heir._custodies[request_id] = self._custodies.pop(request_id)
        custody.coordinator, custody.ticket = heir, heir.dispatcher.adopt(custody.ticket, time.monotonic())
        live.journal.route.pool = heir._name.pool
        heir._carry_out()
        return True

    # For the fleet.

    def join(self, worker: Worker, send: Send) -> None:
        self._senders[worker], worker.heard_s = send, time.monotonic()
        self._metrics.joined(self._name, worker)
        self.dispatcher.join(worker)
        self._link_checks.order()
        self._carry_out()

    def drain(self, worker: Worker) -> None:
        self._begin_drain(worker)
        self._carry_out()

    def leave(self, worker: Worker) -> None:
        self._metrics.left(self._name, worker)
        self._streams.catch_up_all()
        self.dispatcher.leave(worker)
        self._link_checks.order()
        self._carry_out()
        del self._senders[worker]

    def report(self, worker: Worker, report: fleet_pb2.Report) -> None:
        dispatcher, worker.heard_s = self.dispatcher, time.monotonic()
        for done in report.prefilled:
            if dispatcher.prefilled(worker, attempt := attempt_from_proto(done.attempt)):
                journal = self._live[attempt.request_id].journal
                journal.prefilled(attempt.number, worker.id, done.cached_tokens, done.waited_ms, done.prefill_ms)
        for moved in report.handed_off:
            if dispatcher.handed_off(worker, attempt := attempt_from_proto(moved.attempt)):
                journal = self._live[attempt.request_id].journal
                journal.handed_off(worker.link.transport, moved.kv_bytes, moved.handoff_ms)
                self._metrics.handed_off(self._name, worker, moved)
        self._streams.take_tokens(worker, report)
        self._take_state(worker, report)  # before what is returned, which is no failure if the worker drains
        for ended in [back.attempt for back in report.returned] + [failed.attempt for failed in report.failed]:
            self._streams.catch_up(ended.request_id)
        for back in report.returned:
            attempt = attempt_from_proto(back.attempt)
            if link := dispatcher.returned(worker, attempt, back.choices, preempted=back.preempted, reason=back.reason):
                self._link_checks.given_up(link)
        for failed in report.failed:
            if dispatcher.is_current(attempt := attempt_from_proto(failed.attempt)):
                self._streams.drop_for_grammar(attempt.request_id, failed.reason)
        self._carry_out()

    def _take_state(self, worker: Worker, report: fleet_pb2.Report) -> None:
        worker.cached.difference_update(split_hashes(report.evicted_hashes))
        worker.cached.update(split_hashes(report.cached_hashes))
        if report.HasField("load"):
            worker.running, worker.kv_blocks_held = report.load.running, report.load.kv_blocks_held
        if report.HasField("cost"):
            worker.cost = StepCost(*(getattr(report.cost, name) for name in StepCost._fields))
        if report.HasField("steps"):
            self._metrics.stepped(worker, report.steps)
        if report.load.draining:
            self._begin_drain(worker)
        for found in report.links_checked:
            self._link_checks.answered(worker, found)

    def _begin_drain(self, worker: Worker) -> None:
        if not worker.draining:
            log.info("worker draining", worker=worker.id, running=worker.running)
            self.dispatcher.drain(worker)
            self._senders[worker](fleet_pb2.Order(no_more_work=fleet_pb2.NoMoreWork()))

    # Decisions.

    def _carry_out(self) -> None:
        decided_ns, now_s = time.time_ns(), time.monotonic()
        decision = self.dispatcher.decide(now_s)
        for worker, attempt, choices in decision.cancels:
            cancel = fleet_pb2.Cancel(attempt=attempt_to_proto(attempt), choices=choices)
            self._senders[worker](fleet_pb2.Order(cancel=cancel))
        for retry in decision.retries:
            if live := self._live.get(retry.attempt.request_id):
                live.journal.retried(retry)
                self._metrics.retried(self._name, retry.cause)
        for tuning in decision.tunings:
            self._tune(tuning)
        if any(tuning.role_changed for tuning in decision.tunings):
            self._link_checks.order()
        for start in decision.starts:
            self._start(start, decided_ns)
        for request_id, error in decision.ends:
            if not (isinstance(error, NoWorker) and self._pass_on(request_id, last_chance=True)):
                self._streams.end(request_id, error)
        self._set_timer(now_s)

    def _tune(self, tuning: Tuning) -> None:
        worker = tuning.worker
        tune = fleet_pb2.Tune(step_target_s=tuning.step_target_s or 0, prompt_tokens=tuning.prompt_tokens or 0)
        self._senders[worker](fleet_pb2.Order(tune=tune))
        if tuning.role_changed:
            log.info("role changed", worker=worker.id, role=tuning.role)
            self._metrics.role_changed(self._name, worker)

    def _start(self, start: Start, decided_ns: int) -> None:
        prefill, decode = start.site.prefill, start.site.decode
        live = self._live[start.record.attempt.request_id]
        live.journal.placed(start, decided_ns)
        live.reply.note_placed()
        self._metrics.placed(self._name, start.site)
        record = record_to_proto(start.record, live.journal.trace_context)
        source = None
        if prefill is not decode:
            source = peer_of(prefill)
            self._senders[prefill](fleet_pb2.Order(prefill=record))
        self._senders[decode](fleet_pb2.Order(decode=fleet_pb2.Decode(record=record, source=source)))

    def _set_timer(self, now_s: float) -> None:
        """Only ever to an earlier time: a decision too many does no harm."""
        wake_s = self.dispatcher.next_wake_s
        if wake_s is not None and wake_s < self._timer_s:
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(max(wake_s - now_s, 0) + TIMER_GRAIN_S, self._wake)
            self._timer_s = wake_s

    def _wake(self) -> None:
        self._timer, self._timer_s = None, math.inf
        self._carry_out()
