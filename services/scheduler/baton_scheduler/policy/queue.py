"""The requests that wait, and their order: by priority, then by their tenants' shares, then by the policy."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Collection, Iterator
from operator import attrgetter
from typing import NamedTuple

from baton_scheduler.policy.lines import Line, Place, Ticket

_by_expiry = attrgetter("expires_s")


class Ahead(NamedTuple):
    """What is expected to start before some request."""

    requests: float
    cost_s: float


class Queue:
    """Start-time fair queueing, in tokens. A tenant earns no credit while it asks for nothing."""

    def __init__(self) -> None:
        self.lines: dict[Line, None] = {}  # in which somebody waits
        self.count = self.tokens = 0
        self.short_count = self.short_tokens = 0
        self._expiring: list[Ticket] = []  # those that have never started
        self._level = 0.0  # `served` of the line that started last, before that start

    def __iter__(self) -> Iterator[Ticket]:
        return (ticket for line in self.lines for ticket in line.waiting)

    @property
    def next_to_expire(self) -> Ticket | None:
        return self._expiring[0] if self._expiring else None

    def add(self, ticket: Ticket, now_s: float) -> None:
        line = ticket.line
        if not line.waiting:
            line.served = max(line.served, min([self._level, *(other.served for other in self.lines)]))
            self.lines[line] = None
        line.add(ticket)
        ticket.waiting, ticket.since_s, ticket.passed = True, now_s, 0
        self._count(ticket, 1)
        if ticket.place.fresh:
            insort(self._expiring, ticket, key=_by_expiry)

    def remove(self, ticket: Ticket) -> None:
        ticket.line.remove(ticket)
        if not ticket.line.waiting:
            del self.lines[ticket.line]
        ticket.waiting = False
        self._count(ticket, -1)
        if ticket.place.fresh:
            first = bisect_left(self._expiring, ticket.expires_s, key=_by_expiry)
            del self._expiring[self._expiring.index(ticket, first)]

    def charge(self, ticket: Ticket) -> None:
        """For its first start."""
        line = ticket.line
        self._level = line.served
        for other in self.lines:
            # What a tenant forgoes by its lower priority is not owed to it later.
            if other.waiting[0].priority > ticket.priority:
                other.served = max(other.served, line.served)
        line.served += ticket.expected_tokens / line.weight

    def ahead_of(self, own: Line, place: Place) -> Ahead:
        """All that has a higher priority, those before it in its own line, and others' shares of that time."""
        before, higher = own.index(place), own.index((place.priority,))
        requests, cost_s = float(before), own.cost_s(before)
        shared_s = (cost_s - own.cost_s(higher)) / own.weight
        for line in self.lines:
            if line is not own:
                higher, no_lower = line.index((place.priority,)), line.index((place.priority + 1,))
                higher_s = line.cost_s(higher)
                equal_s = line.cost_s(no_lower) - higher_s
                share = min(shared_s * line.weight / equal_s, 1.0) if equal_s > 0 else 0.0
                requests += higher + share * (no_lower - higher)
                cost_s += higher_s + share * equal_s
        return Ahead(requests, cost_s)

    def _count(self, ticket: Ticket, sign: int) -> None:
        self.count += sign
        self.tokens += sign * ticket.prompt_tokens
        if ticket.short:
            self.short_count += sign
            self.short_tokens += sign * ticket.prompt_tokens


def in_order(lines: Collection[Line], *, only_short: bool = False) -> Iterator[Ticket]:
    """Good until the queue changes."""
    lists = [line.short if only_short else line.waiting for line in lines]
    return iter(lists[0]) if len(lists) == 1 else heapq.merge(*lists, key=turn)


def turn(ticket: Ticket) -> tuple[int, bool, float, float]:
    """The order between lines. A stream that a worker broke off goes on first, as a client is reading it."""
    place = ticket.place
    return place.priority, place.fresh or ticket.yielded, ticket.line.served, place.arrival


def most_overdue(lines: Collection[Line], head: Ticket, aged_since_s: float, *, only_short: bool) -> Ticket | None:
    """The longest wait of the least served tenant. Age sets priority and policy aside, but not the shares."""
    oldest = (next(iter(line.short_by_age if only_short else line.by_age), None) for line in lines)
    overdue = [t for t in oldest if t and t.since_s <= aged_since_s and t.line.served <= head.line.served]
    return min(overdue, key=lambda ticket: (ticket.line.served, ticket.since_s), default=None)
