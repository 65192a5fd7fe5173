"""Who may join the queue, and what the others are told."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from baton_scheduler.errors import Overloaded, RefusalCause
from baton_scheduler.policy.forecast import Forecast, Forecaster
from baton_scheduler.policy.lines import Line, Place, Ticket
from baton_scheduler.policy.queue import Ahead, Queue
from baton_scheduler.policy.rules import QueueRules

# A refusal at once is better than one after a wait, so a request is let in only if it is nearly sure to start in time.
SPREADS_OF_MARGIN = 2.5

HINT_SHARE = 1 / 4  # of the queue, that has gone when a hint's time is over
SHORTEST_HINT_S, UNKNOWN_HINT_S, LONGEST_HINT_S = 0.1, 1.0, 30.0


class Newcomer(NamedTuple):
    """Before its prompt is read, it is taken to be the shortest there is."""

    line: Line
    place: Place
    short: bool
    prompt_tokens: int
    start_by_s: float  # for the sake of its deadline
    requests: int = 1  # of a list of prompts


class Door:
    def __init__(self, rules: QueueRules, queue: Queue, forecaster: Forecaster) -> None:
        self._rules, self._queue, self._forecaster = rules, queue, forecaster

    def check(self, newcomer: Newcomer, now_s: float) -> list[Ticket]:
        """Raises Overloaded, or returns those that must leave a full queue for it."""
        forecast = self._forecast(newcomer, now_s)
        if (late_s := forecast.wait_s - forecast.spread_s + now_s - newcomer.start_by_s) > 0 and forecast.wait_s:
            problem = f"the wait would be about {_ms(forecast.wait_s)} ms, which is too long for the call's deadline"
            raise _refusal(problem, "deadline", forecast, late_s + forecast.spread_s)
        if (late_s := forecast.wait_s + SPREADS_OF_MARGIN * forecast.spread_s - self._rules.max_wait_s) > 0:
            most = f"--max-queue-wait-ms is {_ms(self._rules.max_wait_s)}"
            problem = f"the wait could be {_ms(self._rules.max_wait_s + late_s)} ms, and {most}"
            raise _refusal(problem, "wait", forecast, late_s)
        return self._make_room(newcomer, now_s)

    def waited_too_long(self, now_s: float) -> Overloaded:
        problem = f"no worker had room within --max-queue-wait-ms, which is {_ms(self._rules.max_wait_s)}"
        return _refusal(problem, "wait", self._forecast_for_all(now_s))

    def displaced(self, now_s: float) -> Overloaded:
        problem = "the queue is full, and a higher priority or another tenant's share needed this request's place"
        return _refusal(problem, "displaced", self._forecast_for_all(now_s))

    def _forecast(self, newcomer: Newcomer, now_s: float) -> Forecast:
        queue = self._queue
        ahead = queue.ahead_of(newcomer.line, newcomer.place)
        if newcomer.short and ahead.requests:  # it waits no longer than for the reserve alone
            share = min(queue.short_count / self._rules.short_share / ahead.requests, 1.0)
            ahead = Ahead(share * ahead.requests, share * ahead.cost_s)
        return self._forecaster.forecast(ahead, now_s)

    def _forecast_for_all(self, now_s: float) -> Forecast:
        cost_s = sum(line.cost_s(len(line.waiting)) for line in self._queue.lines)
        return self._forecaster.forecast(Ahead(self._queue.count, cost_s), now_s)

    def _make_room(self, newcomer: Newcomer, now_s: float) -> list[Ticket]:
        requests, tokens = self._excess(newcomer)
        if requests <= 0 and tokens <= 0:
            return []
        leaving, freed_tokens = [], 0
        for ticket in self._displaceable(newcomer):
            leaving.append(ticket)
            freed_tokens += ticket.prompt_tokens
            if len(leaving) >= requests and freed_tokens >= tokens:
                return leaving
        queue, rules = self._queue, self._rules
        kept = ", less --short-request-share" if rules.short_share and not newcomer.short else ""
        if requests > len(leaving):
            problem = f"{queue.count} requests are waiting, and --max-queued-requests is {rules.max_requests}{kept}"
            raise _refusal(problem, "requests", self._forecast_for_all(now_s))
        problem = f"{queue.tokens} prompt tokens are waiting, and --max-queued-tokens is {rules.max_tokens}{kept}"
        raise _refusal(problem, "tokens", self._forecast_for_all(now_s))

    def _excess(self, newcomer: Newcomer) -> tuple[int, int]:
        """By how many requests and tokens it would overfill the queue. An empty queue takes a prompt of any size."""
        queue, rules = self._queue, self._rules
        requests = queue.count + newcomer.requests - rules.max_requests
        tokens = queue.tokens + newcomer.prompt_tokens - rules.max_tokens
        if not newcomer.short:  # what short requests have not used of their reserve is not there for it
            requests += max(int(rules.short_share * rules.max_requests) - queue.short_count, 0)
            tokens += max(int(rules.short_share * rules.max_tokens) - queue.short_tokens, 0)
        return requests, tokens if queue.count else 0

    def _displaceable(self, newcomer: Newcomer) -> Iterator[Ticket]:
        """The last of tenants that would still fill more of the queue than its own, then its own lower priorities."""
        own = newcomer.line
        own_fill = self._fill(own, newcomer.requests, newcomer.prompt_tokens)
        for line in sorted(self._queue.lines, key=lambda line: (line is own, -self._fill(line, 0, 0))):
            requests = tokens = 0
            for ticket in reversed(line.waiting):
                if not ticket.place.fresh or (ticket.short and not newcomer.short):
                    continue
                requests, tokens = requests - 1, tokens - ticket.prompt_tokens
                if line is own and ticket.priority <= newcomer.place.priority:
                    break
                if line is not own and self._fill(line, requests, tokens) < own_fill:
                    break
                yield ticket

    def _fill(self, line: Line, more_requests: int, more_tokens: int) -> float:
        requests = (len(line.waiting) + more_requests) / self._rules.max_requests
        return max(requests, (line.tokens + more_tokens) / self._rules.max_tokens) / line.weight


def _refusal(problem: str, cause: RefusalCause, forecast: Forecast, late_s: float = 0.0) -> Overloaded:
    """Its hint is the time until the same request would get in with some room to spare, if no others came."""
    spare_s = min(max(HINT_SHARE * forecast.wait_s, SHORTEST_HINT_S), LONGEST_HINT_S)
    hint_s = late_s + (spare_s if forecast.spread_s else max(spare_s, UNKNOWN_HINT_S))
    return Overloaded(f"{problem}; try again later", _ms(hint_s), cause)


def _ms(seconds: float) -> int:
    return math.ceil(round(seconds * 1000, 6))
