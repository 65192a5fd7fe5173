"""The callers: when each sends its request, what it gets, and when it leaves."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from baton_bench.outcome import Ending, Outcome
from baton_bench.plan.clock import Clock
from baton_bench.work.request import Request


@dataclass(slots=True)
class Call:
    """One request, as its caller sees it."""

    request: Request
    due_s: float
    token_times_s: list[float] = field(default_factory=list)
    cached_tokens: int | None = None
    queue_s: float | None = None
    handoff_s: float | None = None
    preemptions: int = 0

    def outcome(self, ending: Ending, error: str, now_s: float, origin_s: float) -> Outcome:
        times_s = self.token_times_s
        return Outcome(
            ending=ending,
            due_s=self.due_s - origin_s,
            ended_s=now_s - origin_s,
            prompt_tokens=self.request.prompt_tokens,
            output_tokens=len(times_s),
            first_token_s=times_s[0] - origin_s if times_s else None,
            gaps_s=np.diff(times_s).tolist(),
            error=error,
            cached_tokens=self.cached_tokens,
            queue_s=self.queue_s,
            handoff_s=self.handoff_s,
            preemptions=self.preemptions,
        )


class Callers:
    """Sends each request once it is due and, given a `concurrency`, once fewer than that many are open."""

    def __init__(
        self, clock: Clock, requests: Iterable[Request], concurrency: int | None, send: Callable[[Call], None]
    ) -> None:
        self.outcomes: list[Outcome] = []  # in the order of their ends
        self._clock, self._concurrency, self._send = clock, concurrency, send
        self._origin_s = clock.now_s
        self._requests = iter(requests)
        self._due: deque[Request] = deque()
        self._open = 0
        self._exhausted = False
        self._await_next()

    @property
    def finished(self) -> bool:
        return self._exhausted and not self._open

    def end(self, call: Call, ending: Ending, error: str = "") -> Outcome:
        self.outcomes.append(outcome := call.outcome(ending, error, self._clock.now_s, self._origin_s))
        self._open -= 1
        self._send_due()
        return outcome

    def _await_next(self) -> None:
        def become_due(request: Request) -> None:
            self._due.append(request)
            self._send_due()
            self._await_next()

        if request := next(self._requests, None):
            self._clock.at(self._origin_s + request.due_s, lambda: become_due(request))
        else:
            self._exhausted = True

    def _send_due(self) -> None:
        while self._due and (self._concurrency is None or self._open < self._concurrency):
            self._open += 1
            self._send(Call(self._due.popleft(), self._clock.now_s))
