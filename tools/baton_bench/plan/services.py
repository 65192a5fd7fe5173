"""A worker's prefill and decode services in simulated time, around the real lease and hand-off."""

from collections.abc import Callable, Collection, Sequence
from math import inf
from typing import Protocol

from baton.core.events import Event, News, Offered, Recalled, Reserved, Returned
from baton.core.handoff import HandOff, Read
from baton.core.lease import Lease, Outcome, Verdict
from baton.core.request import Attempt, Record
from baton.core.roster import MADE_ROOM
from baton.core.sequence import Part
from baton_bench.plan.coasting import Streamed
from baton_bench.plan.engine import Engine, Host
from baton_bench.plan.hardware import WorkerSetup
from baton_scheduler.policy.fleet import Tuning
from baton_scheduler.policy.workers import Worker


class Scheduler(Protocol):
    def report(self, worker: Worker, news: News, returned: Sequence[Returned]) -> None: ...
    def stream(self, worker: Worker, streamed: Streamed, times_s: Sequence[float]) -> None: ...
    def handed_off(self, worker: Worker, attempt: Attempt, handoff_s: float) -> None: ...
    def returned(self, worker: Worker, returned: Returned) -> None: ...


class Services:
    """Takes any order, as a real worker does whatever its role."""

    def __init__(self, host: Host, setup: WorkerSetup, worker: Worker, scheduler: Scheduler) -> None:
        self.worker, self.scheduler = worker, scheduler
        self.engine = Engine(host, setup, self)
        self.engine.batcher.pace.learn(worker.cost)
        self.transfers: dict[Attempt, Transfer] = {}
        self.link_free_s = 0.0  # reads to or from one worker take turns

    def generate(self, record: Record) -> None:
        self.engine.post(lambda batcher: batcher.submit(record))

    def tune(self, tuning: Tuning) -> None:
        self.engine.post(lambda batcher: batcher.pace.limit(tuning.step_target_s, tuning.prompt_tokens))

    def cancel(self, attempt: Attempt, choices: Collection[int]) -> None:
        if transfer := self.transfers.get(attempt):
            transfer.cancel(self, choices)
        else:
            self.engine.post(lambda batcher: batcher.cancel(attempt, choices))

    def publish(self, news: News) -> None:
        returned = []
        for event in news.events:
            if transfer := self.transfers.get(event.attempt):
                transfer.hear(self, event)
            elif isinstance(event, Returned):
                returned.append(event)
        self.scheduler.report(self.worker, news, returned)

    def stream(self, streamed: Streamed, times_s: Sequence[float]) -> None:
        self.scheduler.stream(self.worker, streamed, times_s)


class Transfer:
    """Both ends of one hand-off. No worker falls silent here, so the lease has no term."""

    def __init__(self, host: Host, record: Record, source: Services, reader: Services) -> None:
        self._clock, self._hardware = host.clock, host.hardware
        self._record, self._source, self._reader = record, source, reader
        self._lease, self._hand_off = Lease(record.attempt, inf, 0.0), HandOff(record, inf, 0.0)
        self._last_offer_s = 0.0

    def begin(self) -> None:
        self._source.transfers[self._record.attempt] = self._reader.transfers[self._record.attempt] = self
        self._lease.order(self._record, 0.0)
        self._lease.open(0.0)
        self._advance_source()
        self._advance_reader()

    def cancel(self, side: Services, choices: Collection[int]) -> None:
        (self._lease if side is self._source else self._hand_off).cancel(choices)
        self._advance(side)

    def hear(self, side: Services, event: Event) -> None:
        machine = self._lease if side is self._source else self._hand_off
        match event:
            case Offered():
                self._lease.offer(event)
            case Reserved():
                self._hand_off.reserved(event)
            case Recalled():
                machine.end(Verdict(Outcome.PREEMPTED, MADE_ROOM))
            case Returned():
                machine.end(Verdict.of(event))
            case _:
                return
        self._advance(side)

    def _advance(self, side: Services) -> None:
        if side is self._source:
            self._advance_source()
        else:
            self._advance_reader()

    def _send(self, side: Services, deliver: Callable[[], None]) -> None:
        def arrive() -> None:
            deliver()
            self._advance(side)

        self._clock.after(self._hardware.message_s, arrive)

    def _advance_source(self) -> None:
        compute, release, offer, verdict, returned = self._lease.decide(0.0)
        source, attempt = self._source, self._record.attempt
        if compute:
            source.engine.post(lambda batcher: batcher.submit(compute, Part.SOURCE))
        if release:
            source.engine.post(lambda batcher: batcher.cancel(attempt))
        if offer:
            self._last_offer_s = self._clock.now_s
            self._send(self._reader, lambda: self._hand_off.offer(offer))
        if verdict:
            del source.transfers[attempt]
            self._send(self._reader, lambda: self._hand_off.end(verdict))
        if returned:
            self._clock.after(0, lambda: source.scheduler.returned(source.worker, returned))

    def _advance_reader(self) -> None:
        decision = self._hand_off.decide(0.0)
        reader, record = self._reader, self._record
        if decision.reserve:
            reader.engine.post(lambda batcher: batcher.submit(record, Part.DESTINATION))
        if decision.read:
            self._read(decision.read)
        if decision.all_read:
            self._send(self._source, lambda: self._lease.end(Verdict(Outcome.CONFIRMED)))
        if decision.adopt:
            reader.engine.post(lambda batcher: batcher.adopt(record.attempt, decision.adopt))
            reader.scheduler.handed_off(reader.worker, record.attempt, self._clock.now_s - self._last_offer_s)
        if decision.release:
            reader.engine.post(lambda batcher: batcher.pool.hold(decision.pin))
            reader.engine.post(lambda batcher: batcher.cancel(record.attempt))
        if decision.unpin:
            reader.engine.post(lambda batcher: batcher.pool.release(decision.unpin))
        if returned := decision.returned:
            self._clock.after(0, lambda: reader.scheduler.returned(reader.worker, returned))
        if self._hand_off.settled and reader.transfers.pop(record.attempt, None) is not None and not decision.adopt:
            self._send(self._source, lambda: self._lease.end(Verdict(Outcome.NEEDLESS)))

    def _read(self, read: Read) -> None:
        def end() -> None:
            self._hand_off.read_ended()
            self._advance_reader()

        source, reader = self._source, self._reader
        size = len(read.local_blocks) * reader.worker.link.block_size * self._hardware.kv_token_bytes
        start_s = max(self._clock.now_s, source.link_free_s, reader.link_free_s)
        source.link_free_s = reader.link_free_s = start_s + size / self._hardware.link_bytes_per_s
        self._clock.at(reader.link_free_s, end)
