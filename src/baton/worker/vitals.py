"""What a worker reports by the clock: the use of its device, and what its steps cost."""

import asyncio
from collections.abc import Callable

from baton.core.cost import CostFit, Shape, StepCost
from baton.core.steps import Step
from baton.engine.loop import Command
from baton.rpc.stubs import cost_pb2
from baton.worker.device_use import Gauge
from baton.worker.link import Outbox

PERIOD_S = 1.0


class Vitals:
    """The measuring and the fitting are done on a thread that is neither the engine's nor the event loop's."""

    def __init__(self, gauge: Gauge, typical_cost: StepCost, outbox: Outbox, post: Callable[[Command], None]) -> None:
        self._gauge, self._outbox, self._post = gauge, outbox, post
        self._fit = CostFit(typical_cost)
        self._unseen: list[tuple[Shape, float]] = []  # a period's steps
        self._cost_is_news = False

    def stepped(self, step: Step) -> None:
        self._unseen.append((Shape.of(step.work.plan), step.duration_s))
        self._cost_is_news = True

    def restate(self) -> None:
        """For a scheduler that knows nothing yet."""
        self._cost_is_news = True

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            use = await asyncio.to_thread(self._gauge.read)
            self._outbox.report.device_use.CopyFrom(use)
            if self._cost_is_news:
                steps, self._unseen, self._cost_is_news = self._unseen, [], False
                if cost := await asyncio.to_thread(self._refit, steps):
                    self._spread(cost)

    def _spread(self, cost: StepCost) -> None:
        self._post(lambda batcher: batcher.pace.learn(cost))
        self._outbox.report.cost.CopyFrom(cost_pb2.StepCost(**cost._asdict(), steps=self._fit.steps))

    def _refit(self, steps: list[tuple[Shape, float]]) -> StepCost | None:
        for shape, seconds in steps:
            self._fit.observe(shape, seconds)
        return self._fit.cost()
