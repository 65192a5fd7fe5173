"""Joins a worker's two services to its engine and its scheduler."""

import asyncio

from baton.core.events import News
from baton.core.steps import Step
from baton.grammar.constraints import Grammars
from baton.rpc.health import Health
from baton.rpc.records import attempt_from_proto
from baton.rpc.stubs import fleet_pb2
from baton.worker.parts import Worker
from baton.worker.vitals import Vitals
from baton_decode.service import DecodeService
from baton_prefill.service import PrefillService


class Services:
    """Gives each order and each of the engine's events to the service whose attempt it is."""

    def __init__(self, worker: Worker, grammars: Grammars, vitals: Vitals, health: Health) -> None:
        self.prefill, self.decode = PrefillService(worker), DecodeService(worker)
        self.in_fleet = False
        self.expects_work = True
        self.told_to_leave = asyncio.Event()
        self._worker, self._grammars, self._vitals, self._health = worker, grammars, vitals, health

    @property
    def idle(self) -> bool:
        return self.prefill.idle and self.decode.idle

    async def relay(self, queue: asyncio.Queue[News]) -> None:
        while True:
            news = await queue.get()
            self._worker.outbox.add_news(news)
            if news.step:  # before the events, which may end the spans that it belongs to
                self._hear_step(news, news.step)
            for event in news.events:
                (self.prefill if event.attempt in self.prefill else self.decode).hear(event)

    def learn(self, vocabulary: fleet_pb2.GetVocabularyResponse) -> None:
        if vocabulary.tokens:
            self._grammars.learn(vocabulary.tokens, vocabulary.end_token_ids)

    def attached(self) -> None:
        self._worker.post(lambda batcher: batcher.pool.restate_cache())
        self._vitals.restate()
        self._set_in_fleet(True)

    def obey(self, order: fleet_pb2.Order) -> None:
        if order.HasField("prefill"):
            self.prefill.start(order.prefill)
        elif order.HasField("decode"):
            self.decode.start(order.decode)
        elif order.HasField("cancel"):
            attempt = attempt_from_proto(order.cancel.attempt)
            (self.prefill if attempt in self.prefill else self.decode).cancel(attempt, tuple(order.cancel.choices))
        elif order.HasField("check_link"):
            self.decode.check_link(order.check_link)
        elif order.HasField("tune"):
            self._tune(order.tune)
        elif order.HasField("no_more_work"):
            self.expects_work = False
        elif order.HasField("leave"):
            self.told_to_leave.set()

    def detached(self) -> None:
        self.prefill.drop_all()
        self.decode.drop_all()
        self._tune(fleet_pb2.Tune())
        self._set_in_fleet(False)

    def _tune(self, tune: fleet_pb2.Tune) -> None:
        step_target_s, prompt_tokens = tune.step_target_s or None, tune.prompt_tokens or None
        self._worker.post(lambda batcher: batcher.pace.limit(step_target_s, prompt_tokens))

    def _set_in_fleet(self, in_fleet: bool) -> None:
        self.in_fleet = in_fleet
        self._worker.tasks.create_task(self._health.publish(ready=in_fleet and not self._worker.outbox.draining))

    def _hear_step(self, news: News, step: Step) -> None:
        self._vitals.stepped(step)
        for chunk in step.work.prompt_chunks:
            if job := self.prefill.job(chunk.attempt) or self.decode.job(chunk.attempt):
                job.computed(chunk, step)
        self.decode.hear_tokens(news.tokens, step)
