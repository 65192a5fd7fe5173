"""Generates records to their end, from a prompt that is pulled from another worker or computed here."""

from collections.abc import Collection, Iterable

from baton.core.events import Admitted, Emitted, Ended, Event, Prefilled, Returned
from baton.core.request import Attempt
from baton.core.steps import Step
from baton.rpc.stubs import fleet_pb2
from baton.worker.job import Job
from baton.worker.parts import Worker
from baton_decode.link_check import LinkChecks
from baton_decode.pull import Pull
from baton_decode.quarantine import Quarantine
from baton_decode.sources import Sources


class DecodeService:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._sources = Sources(worker)
        self._pulls: dict[Attempt, Pull] = {}
        self._jobs: dict[Attempt, Job] = {}  # those that the engine runs
        self._traced: dict[Attempt, Job] = {}  # those of them that generate, and whose spans are kept
        self._quarantine = Quarantine(worker)
        self._link_checks = LinkChecks(worker, self._sources, self._quarantine)

    @property
    def idle(self) -> bool:
        return not (self._pulls or self._jobs)

    def job(self, attempt: Attempt) -> Job | None:
        return self._jobs.get(attempt)

    def check_link(self, source: fleet_pb2.Peer) -> None:
        self._worker.tasks.create_task(self._link_checks.run(source))

    def start(self, order: fleet_pb2.Decode) -> None:
        if order.HasField("source"):
            job = Job(self._worker, order.record, "hand-off")
            self._pulls[job.record.attempt] = pull = Pull(self._worker, self._sources, job, order.source)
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
                    self._begin_decode(job)
                case Returned():
                    job.give_back(event)
                case Ended():
                    self._traced.pop(event.attempt, None)
                    self._jobs.pop(event.attempt).end()

    def hear_tokens(self, tokens: Iterable[Emitted], step: Step) -> None:
        if self._traced:
            for emitted in tokens:
                if job := self._traced.get(emitted.attempt):
                    job.emitted(emitted, step)

    def _begin_decode(self, job: Job) -> None:
        job.begin_decode()
        if job.traced:
            self._traced[job.record.attempt] = job

    async def _take_over(self, job: Job, pull: Pull) -> None:
        adopted = await pull.settle()
        del self._pulls[job.record.attempt]
        if adopted:
            self._begin_decode(job)
            self._jobs[job.record.attempt] = job
            return
        job.end()
        await self._quarantine.wait_out(self._worker.tasks.create_task(pull.drain()), len(pull.hand_off.pinned))
