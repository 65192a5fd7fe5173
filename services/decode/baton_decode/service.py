"""Generates records to their end, from a prompt that is pulled from another worker or computed here."""

import asyncio
from collections.abc import Collection

from baton.core.events import Admitted, Ended, Event, Prefilled, Returned
from baton.core.request import Attempt
from baton.rpc.stubs import fleet_pb2
from baton.worker.job import Job
from baton.worker.parts import Worker
from baton_decode.pull import Pull
from baton_decode.sources import Sources

# A read that outlasts its hand-off by so many lease terms is stuck. Only an exit gets its blocks back.
STUCK_AFTER_TERMS = 3
MOST_STUCK_SHARE = 0.25  # of the pool


class QuarantineFull(Exception):
    """Ends the worker, so that it can be started afresh."""


class DecodeService:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._sources = Sources(worker)
        self._pulls: dict[Attempt, Pull] = {}
        self._jobs: dict[Attempt, Job] = {}  # those that the engine runs
        self._stuck_blocks = 0

    def start(self, order: fleet_pb2.Decode) -> None:
        if order.HasField("source"):
            job = Job(self._worker, order.record, "hand-off")
            self._pulls[job.record.attempt] = pull = Pull(self._worker, job, order.source)
            self._worker.tasks.create_task(self._take_over(job, pull))
        else:
            job = Job(self._worker, order.record, "prefill")
            self._jobs[job.record.attempt] = job
            self._worker.post(lambda batcher: batcher.submit(job.record))

    def cancel(self, attempt: Attempt, choices: Collection[int] = ()) -> None:
        if attempt in self._pulls:
            self._pulls[attempt].cancel(choices)
        elif attempt in self._jobs:
            self._worker.post(lambda batcher: batcher.cancel(attempt, choices))

    def drop_all(self) -> None:
        for attempt in (*self._pulls, *self._jobs):
            self.cancel(attempt)

    def hear(self, event: Event) -> None:
        if pull := self._pulls.get(event.attempt):
            pull.hear(event)
        elif job := self._jobs.get(event.attempt):
            match event:
                case Admitted():
                    job.admitted()
                case Prefilled():
                    job.prefilled(event)
                    job.begin("decode")
                case Returned():
                    job.give_back(event)
                case Ended():
                    self._jobs.pop(event.attempt).end()

    async def _take_over(self, job: Job, pull: Pull) -> None:
        adopted = await pull.settle(self._sources)
        del self._pulls[job.record.attempt]
        if adopted:
            job.begin("decode")
            self._jobs[job.record.attempt] = job
            return
        job.end()
        try:
            await asyncio.wait_for(pull.drain(), STUCK_AFTER_TERMS * self._worker.lease_term_s)
        except TimeoutError:
            await self._bear_stuck_read(pull)

    async def _bear_stuck_read(self, pull: Pull) -> None:
        blocks, total = len(pull.hand_off.pinned), self._worker.block_count
        self._stuck_blocks += blocks
        if self._stuck_blocks > MOST_STUCK_SHARE * total:
            raise QuarantineFull(f"{self._stuck_blocks} of {total} KV blocks are held by reads that do not end")
        await pull.drain()
        self._stuck_blocks -= blocks
