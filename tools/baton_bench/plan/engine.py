"""A worker's engine in simulated time: the real batcher, with a cost model in place of the device."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, islice, repeat
from math import inf
from typing import Protocol

from baton.core.batcher import Batcher
from baton.core.cost import Shape
from baton.core.events import News
from baton.core.request import Token
from baton_bench.plan.clock import Clock
from baton_bench.plan.coasting import TOKEN_ID, Coast, CoastingBatcher, Streamed
from baton_bench.plan.hardware import Hardware, WorkerSetup

LONGEST_COAST = 256  # steps; their times are worked out in vain if a command comes first

Command = Callable[[Batcher], object]


class Listener(Protocol):
    def publish(self, news: News) -> None: ...
    def stream(self, choices: Sequence[Streamed], times_s: Sequence[float]) -> None: ...


class Host:
    """What the engines of one simulation share."""

    def __init__(self, clock: Clock, hardware: Hardware, last_tokens: Mapping[str, int], *, coasts: bool) -> None:
        self.clock, self.hardware = clock, hardware
        self.last_tokens = last_tokens  # after how many tokens a request's client will leave
        self.coasts = coasts and not hardware.crowding  # crowded steps depend on their neighbours'
        self.memory_pressure = 0.0  # the shares of their time for which the running steps wait for memory, summed


class Engine:
    """The twin of `EngineLoop`."""

    def __init__(self, host: Host, setup: WorkerSetup, listener: Listener) -> None:
        self.batcher = CoastingBatcher(setup.block_count, setup)
        self.stale_s = inf  # from when the scheduler would have heard of blocks that a coast has yet to take
        self._host, self._clock, self._listener = host, host.clock, listener
        self._commands: deque[tuple[float, Command]] = deque()
        self._idle = True
        self._step_start_s = inf
        self._memory_share = 0.0
        self._coast: Coast | None = None
        self._coast_ends_s: list[float] = []  # of each of its steps
        self._streamed_steps = 0

    def post(self, command: Command) -> None:
        now_s = self._clock.now_s
        self._commands.append((now_s, command))
        if self._idle:
            self._idle = False
            self._clock.at(now_s, self._iterate)
        elif self._coast and (steps := self._steps_ended() + 1) < len(self._coast_ends_s):
            del self._coast_ends_s[steps:]
            self._clock.at(self._coast_ends_s[-1], partial(self._end_coast, self._coast))

    def report_blocks(self) -> None:
        """Brings the scheduler's view of the pool up to now."""
        if self._coast:
            self._coast.take_blocks(self._steps_ended())
            step = self._coast.next_block_step
            self.stale_s = self._coast_ends_s[step] if step < len(self._coast_ends_s) else inf
            self._tell()

    def report_tokens(self) -> None:
        """Brings the clients up to now."""
        if self._coast and (steps := self._steps_ended()) > self._streamed_steps:
            times_s = self._coast_ends_s[self._streamed_steps : steps]
            self._streamed_steps = steps
            self._listener.stream(self._coast.advance(steps), times_s)

    def _iterate(self) -> None:
        host, commands = self._host, self._commands
        planned_s = self._step_start_s if host.hardware.overlaps else inf
        while commands and commands[0][0] <= planned_s:
            commands.popleft()[1](self.batcher)
        self._step_start_s = self._clock.now_s
        if host.coasts and (coast := self.batcher.coast(1 if commands else LONGEST_COAST, host.last_tokens)):
            self._begin_coast(coast)
        elif plan := self.batcher.plan():
            if self.batcher.has_events:
                self._tell()
            self._clock.after(self._step_s(Shape.of(plan)), self._end_step)
        else:
            self._step_start_s = inf
            if self._tell() or commands:
                self._clock.after(0, self._iterate)
            else:
                self._idle = True

    def _step_s(self, shape: Shape) -> float:
        host = self._host
        step_s = host.hardware.steps.step_s(shape)
        if not host.hardware.crowding:
            return step_s
        memory_s = host.hardware.steps.memory_s(shape)
        crowded_s = step_s + host.hardware.crowding * host.memory_pressure * memory_s
        self._memory_share = memory_s / step_s
        host.memory_pressure += self._memory_share
        return crowded_s

    def _end_step(self) -> None:
        self._host.memory_pressure -= self._memory_share
        work = self.batcher.commit(repeat(Token(TOKEN_ID), len(self.batcher.draws())))
        self.batcher.pace.observe(work, self._clock.now_s - self._step_start_s)
        self._tell()
        self._iterate()

    def _begin_coast(self, coast: Coast) -> None:
        shape, step_s = coast.first_shape, self._host.hardware.steps.step_s
        first_s = step_s(shape)
        growth_s = step_s(Shape(shape.decodes, 0, shape.context_tokens + shape.decodes)) - first_s
        lengths_s = accumulate(repeat(growth_s, coast.steps - 1), initial=first_s)
        self._coast_ends_s = list(islice(accumulate(lengths_s, initial=self._clock.now_s), 1, None))
        self._coast, self._streamed_steps, self.stale_s = coast, 0, self._coast_ends_s[0]
        self._clock.at(self._coast_ends_s[-1], partial(self._end_coast, coast))

    def _end_coast(self, coast: Coast) -> None:
        if coast is not self._coast:  # it was cut short
            return
        self.report_tokens()
        if len(self._coast_ends_s) > 1:
            self._step_start_s = self._coast_ends_s[-2]
        self._coast, self.stale_s = None, inf
        self._tell()
        self._iterate()

    def _steps_ended(self) -> int:
        return bisect_right(self._coast_ends_s, self._clock.now_s)

    def _tell(self) -> bool:
        if news := self.batcher.take_news():
            self._listener.publish(news)
        return news is not None
