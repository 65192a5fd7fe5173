"""Joins the fronts to the fleet: tells the dispatcher what happens, and carries out what it decides.

All of this runs on the event loop, and nothing here waits between an event and its decision.
"""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import structlog

from baton.core.cost import StepCost
from baton.core.hashing import block_hashes
from baton.core.request import Attempt, Rank, Record
from baton.rpc.records import attempt_from_proto, attempt_to_proto, record_to_proto, split_hashes
from baton.rpc.stubs import fleet_pb2
from baton_scheduler.asked import Asked, AskedInput
from baton_scheduler.errors import InvalidRequest, Overloaded, ShuttingDown
from baton_scheduler.journal import Journal
from baton_scheduler.link_checks import LinkChecks, Send, peer_of
from baton_scheduler.observatory import Observatory
from baton_scheduler.policy.dispatcher import Dispatcher, Start
from baton_scheduler.policy.workers import Worker
from baton_scheduler.reply import Reply
from baton_scheduler.streams import Streams
from baton_scheduler.structure.trials import Trials
from baton_scheduler.validation import ServedModel, ValidRequest, tokenize, validate

log = structlog.get_logger()

MAX_PREPARING = 8192  # requests that wait to be tokenised, or for their grammar's trial

T = TypeVar("T")


class Prepared(NamedTuple):
    """A valid request that is not yet in the queue."""

    request: ValidRequest
    arrival: int
    block_size: int
    block_hashes: list[bytes]


class Coordinator:
    def __init__(
        self, model: ServedModel, dispatcher: Dispatcher, observatory: Observatory, text_threads: Executor
    ) -> None:
        self.model = model
        self.dispatcher = dispatcher
        self.observatory = observatory
        self.journals = observatory.journals
        self._text_threads = text_threads
        self._trials = Trials(model.vocab_size)
        self._arrivals = itertools.count()
        self._preparing = 0
        self._streams = Streams(dispatcher)
        self._live = self._streams.live
        self._senders: dict[Worker, Send] = {}
        self._link_checks = LinkChecks(dispatcher, self._senders)
        self._closed = False

    def close(self) -> None:
        self._closed = self.journals.draining = True
        self._trials.close()
        for request_id in list(self._live):
            self._streams.drop(request_id, ShuttingDown("the scheduler is shutting down"))
        self._carry_out()

    # For the fronts. These raise RequestError.

    async def tokenize(self, asked: AskedInput) -> list[int]:
        return await self._off_loop(self._text_threads, lambda: list(tokenize(asked, self.model)))

    async def prepare(self, asked: Asked) -> Prepared:
        arrival = next(self._arrivals)
        self.dispatcher.check_queue(time.monotonic())
        largest = self.dispatcher.largest
        block_size = largest.link.block_size if largest else 0

        def read() -> tuple[ValidRequest, list[bytes]]:
            request = validate(asked, self.model, largest.capacity if largest else None)
            return request, block_hashes(request.prompt_ids, block_size, b"") if block_size else []

        request, hashes = await self._off_loop(self._text_threads, read)
        if (grammar := request.grammar) and not self._closed and not self._trials.has_passed(grammar):
            await self._off_loop(self._trials.threads, lambda: self._trials.check(grammar))
        return Prepared(request, arrival, block_size, hashes)

    @contextmanager
    def admit(self, prepared: Prepared, journal: Journal) -> Iterator[Reply]:
        """Queues a request, or refuses it on entry. Leaving the block stops whatever work is left."""
        request, arrival, block_size, hashes = prepared
        grammar = request.grammar
        journal.validated(request)
        if self._closed:
            raise ShuttingDown("the scheduler is shutting down")
        record = Record(
            attempt=Attempt(journal.request_id, 0),
            rank=Rank(request.priority, arrival),
            prompt_ids=request.prompt_ids,
            sampling=request.sampling,
            max_tokens=request.max_tokens,
            stop_token_ids=request.stop_token_ids,
            choices=tuple(range(request.n)),
            block_hashes=tuple(hashes),
            grammar=grammar.text if grammar else "",
        )
        self.dispatcher.submit(record, block_size, time.monotonic())
        try:
            reply = self._streams.open(request, self.model, journal)
            journal.queued()
            self._carry_out()
            yield reply
        finally:
            if self._live.pop(journal.request_id, None):
                self.dispatcher.abandon(journal.request_id)
                self._carry_out()

    async def _off_loop(self, threads: Executor, work: Callable[[], T]) -> T:
        if self._preparing >= MAX_PREPARING:
            raise Overloaded(f"{self._preparing} requests are waiting to be read; try again later")
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        finally:
            self._preparing -= 1

    # For the fleet.

    def join(self, worker: Worker, send: Send) -> None:
        self._senders[worker] = send
        self.dispatcher.join(worker)
        self._link_checks.order()
        self._carry_out()

    def leave(self, worker: Worker) -> None:
        self.dispatcher.leave(worker)
        self._link_checks.order()
        self._carry_out()
        del self._senders[worker]

    def report(self, worker: Worker, report: fleet_pb2.Report) -> None:
        dispatcher = self.dispatcher
        for done in report.prefilled:
            if dispatcher.prefilled(worker, attempt := attempt_from_proto(done.attempt)):
                journal = self._live[attempt.request_id].journal
                journal.prefilled(attempt.number, worker.id, done.cached_tokens, done.waited_ms, done.prefill_ms)
        for moved in report.handed_off:
            if dispatcher.handed_off(worker, attempt := attempt_from_proto(moved.attempt)):
                journal = self._live[attempt.request_id].journal
                journal.handed_off(worker.link.transport, moved.kv_bytes, moved.handoff_ms)
                self.observatory.fleet.handed_off(worker, moved)
        self._streams.take_tokens(worker, report)
        self._take_state(worker, report)  # before what is returned, which is no failure if the worker drains
        for back in report.returned:
            attempt = attempt_from_proto(back.attempt)
            dispatcher.returned(worker, attempt, back.choices, preempted=back.preempted, reason=back.reason)
        for failed in report.failed:
            if dispatcher.is_current(attempt := attempt_from_proto(failed.attempt)):
                grammar = self._live[attempt.request_id].request.grammar
                assert grammar, "only a grammar can fail"
                self._streams.drop(
                    attempt.request_id, InvalidRequest(grammar.field, f"could not be kept to: {failed.reason}")
                )
        self._carry_out()

    def _take_state(self, worker: Worker, report: fleet_pb2.Report) -> None:
        worker.cached.difference_update(split_hashes(report.evicted_hashes))
        worker.cached.update(split_hashes(report.cached_hashes))
        if report.HasField("load"):
            worker.running, worker.kv_blocks_held = report.load.running, report.load.kv_blocks_held
        if report.HasField("cost"):
            worker.cost = StepCost(*(getattr(report.cost, name) for name in StepCost._fields))
        if report.load.draining and not worker.draining:
            log.info("worker draining", worker=worker.id, running=worker.running)
            self.dispatcher.drain(worker)
            self._senders[worker](fleet_pb2.Order(no_more_work=fleet_pb2.NoMoreWork()))
        for found in report.links_checked:
            self._link_checks.answered(worker, found)

    def _carry_out(self) -> None:
        decided_ns = time.time_ns()
        decision = self.dispatcher.decide(time.monotonic())
        for worker, attempt, choices in decision.cancels:
            cancel = fleet_pb2.Cancel(attempt=attempt_to_proto(attempt), choices=choices)
            self._senders[worker](fleet_pb2.Order(cancel=cancel))
        for retry in decision.retries:
            if live := self._live.get(retry.attempt.request_id):
                live.journal.retried(retry)
                self.observatory.fleet.retried(live.journal.account.pool, retry.cause)
        for start in decision.starts:
            self._start(start, decided_ns)
        for request_id, error in decision.ends:
            self._streams.end(request_id, error)

    def _start(self, start: Start, decided_ns: int) -> None:
        prefill, decode = start.site.prefill, start.site.decode
        journal = self._live[start.record.attempt.request_id].journal
        journal.placed(start, decided_ns)
        self.observatory.fleet.placed(start.site)
        record = record_to_proto(start.record, journal.trace_context)
        source = None
        if prefill is not decode:
            source = peer_of(prefill)
            self._senders[prefill](fleet_pb2.Order(prefill=record))
        self._senders[decode](fleet_pb2.Order(decode=fleet_pb2.Decode(record=record, source=source)))
