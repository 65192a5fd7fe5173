"""A request as admission sees it, and one tenant's requests in one dispatcher."""

import math
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from baton_scheduler.policy.progress import Progress
from baton_scheduler.policy.tenants import Tenant


class Place(NamedTuple):
    """Where a request stands in its tenant's line. The lower goes first."""

    priority: int
    fresh: bool  # it has never started
    measure: float  # the policy's: expected work, or the deadline
    arrival: float


class Failures(NamedTuple):
    """Of a choice's attempts. `suspects` counts them."""

    in_a_row: int
    emitted: int  # by the last of them
    clearing_tokens: int  # so many more end the row


@dataclass(eq=False, slots=True)
class Ticket:
    progress: Progress
    line: "Line"
    place: Place
    short: bool  # in the sense of the reserve; never without one
    cost_s: float  # expected, in a worker's seconds
    expected_tokens: float  # what its tenant is charged until the true count is known
    expires_s: float  # unless it has started by then
    deadline_binds: bool  # and not the queue's longest wait
    priority: int  # at which it runs: that of its place, unless its age has raised it

    waiting: bool = False
    since_s: float = 0.0  # when this wait began
    passed: int = 0  # by shorter prompts, since it has aged
    seats: int = 0  # choices that workers have
    preemptions: int = 0  # by the scheduler
    yielded: bool = False  # it waits because of one of those
    next_claim_s: float = -math.inf
    failures: dict[int, Failures] = field(default_factory=dict)  # by choice; they go along to another pool

    @property
    def id(self) -> str:
        return self.progress.record.attempt.request_id

    @property
    def prompt_tokens(self) -> int:
        return self.progress.prompt_tokens


by_place = attrgetter("place")


class Line:
    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self.served = 0.0  # tokens for each unit of weight; only differences between lines mean anything

        self.waiting: list[Ticket] = []  # by place
        self.by_age: dict[Ticket, None] = {}  # the same, the longest wait first
        self.short: list[Ticket] = []  # some of them, in both orders
        self.short_by_age: dict[Ticket, None] = {}
        self.tokens = 0  # of their prompts
        self._costs_s: list[float] = []  # one for each of `waiting`
        self._cost_s = 0.0  # their sum

        self.open = 0  # requests that wait or run
        self.seats = 0
        self.typical_prompt = 0.0
        self.arrived_s = self.started_s = self.flooded_s = -math.inf  # when each last happened

    @property
    def weight(self) -> float:
        return self.tenant.rules.weight

    def add(self, ticket: Ticket) -> None:
        index = self.index(ticket.place)
        self.waiting.insert(index, ticket)
        self._costs_s.insert(index, ticket.cost_s)
        self._cost_s += ticket.cost_s
        self.tokens += ticket.prompt_tokens
        self.by_age[ticket] = None
        if ticket.short:
            insort(self.short, ticket, key=by_place)
            self.short_by_age[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        index = self.waiting.index(ticket, self.index(ticket.place))
        del self.waiting[index], self._costs_s[index], self.by_age[ticket]
        self._cost_s = self._cost_s - ticket.cost_s if self.waiting else 0.0
        self.tokens -= ticket.prompt_tokens
        if ticket.short:
            self.short.remove(ticket)
            del self.short_by_age[ticket]

    def index(self, place: tuple[float, ...]) -> int:
        """How many wait before this place, or before the start of one."""
        return bisect_left(self.waiting, place, key=by_place)

    def cost_s(self, count: int) -> float:
        """Of the first so many."""
        if 2 * count < len(self.waiting):
            return sum(self._costs_s[:count])
        return max(self._cost_s - sum(self._costs_s[count:]), 0.0)
