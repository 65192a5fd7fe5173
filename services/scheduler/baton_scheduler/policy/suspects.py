"""Tells a request that kills workers from those that only shared a worker with it, or were unlucky.

Each choice counts the attempts that failed under it, and starts over once it gets a few tokens further.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.lines import Ticket
from baton_scheduler.policy.progress import Progress
from baton_scheduler.policy.workers import Worker

# Workers that die together are missed one by one. So from this failure on, a request waits until each worker has been
# heard from or given up, and does not use up its attempts on those that are dead already.
ROLL_CALL_AT = 2
ISOLATED_AT = 3
BLAMED_AT = 4

CLEARING_TOKENS = 8  # more than one, which a replay gives even to a request that kills in its first decode step
LATE_REPORT_S = 0.25  # a dead worker's last reports may be read this much later than another's death


class _Count(NamedTuple):
    failures: int
    cleared_at: int  # emitted tokens


@dataclass(slots=True)
class _Case:
    counts: dict[int, _Count] = field(default_factory=dict)  # by choice
    failed_s: float | None = None  # None: since the last review
    cell: Worker | None = None  # that runs nothing else
    cell_was_idle: bool = False  # otherwise, the last step of what was moved away may be what kills it

    def failures(self, request: Progress) -> int:
        live = request.waiting.union(*(placement.choices for placement in request.placements.values()))
        return max((self.failures_of(request, choice) for choice in live), default=0)

    def failures_of(self, request: Progress, choice: int) -> int:
        count = self.counts.get(choice)
        return count.failures if count and len(request.emitted[choice]) < count.cleared_at else 0


class Suspects:
    def __init__(self, fleet: Fleet) -> None:
        self.held: set[Ticket] = set()  # that the queue must pass over, as of the last review
        self._fleet = fleet
        self._cases: dict[Ticket, _Case] = {}
        self._open: dict[Ticket, _Case] = {}  # those of them that have failed more than once
        self._due: list[Ticket] = []  # to be run in isolation

    def failed(self, ticket: Ticket, choices: Collection[int]) -> int | None:
        """Notes a failed attempt. If the request is to blame, returns how many there were in a row."""
        request, case = ticket.progress, self._cases.setdefault(ticket, _Case())
        for choice in choices:
            cleared_at = len(request.emitted[choice]) + CLEARING_TOKENS
            case.counts[choice] = _Count(case.failures_of(request, choice) + 1, cleared_at)
        failures, case.failed_s = max(case.counts[choice].failures for choice in choices), None
        if failures >= ROLL_CALL_AT:
            self._open[ticket] = case
        return failures if failures >= BLAMED_AT + (not case.cell_was_idle) else None

    def forget(self, ticket: Ticket) -> None:
        if case := self._cases.pop(ticket, None):
            _release(case)
            self._open.pop(ticket, None)

    def review(self, now_s: float) -> None:
        """Before the queue is offered to the workers."""
        self.held, self._due = set(), []
        all_heard_s = self._fleet.all_heard_s if self._open else now_s
        for ticket, case in list(self._open.items()):
            failures = case.failures(ticket.progress)
            if case.failed_s is None:
                case.failed_s = now_s
            if failures < ISOLATED_AT or (case.cell and not self._fleet.is_staying(case.cell)):
                _release(case)
            if failures < ROLL_CALL_AT:
                del self._open[ticket]
            elif all_heard_s < case.failed_s + LATE_REPORT_S:
                self.held.add(ticket)
            elif failures >= ISOLATED_AT:
                self.held.add(ticket)
                self._due.append(ticket)

    def cells(self) -> Iterator[tuple[Ticket, Worker]]:
        """The waiting suspects whose turn it is, each with the worker that is to run it and nothing else."""
        for ticket in self._due:
            case = self._cases[ticket]
            if ticket.waiting and not case.cell and (cell := self._fleet.to_isolate(ticket.progress.next_need())):
                case.cell, cell.isolated = cell, True
                case.cell_was_idle = not (cell.sequences or cell.prompts or cell.running)
            if ticket.waiting and case.cell:
                yield ticket, case.cell


def _release(case: _Case) -> None:
    if case.cell:
        case.cell.isolated, case.cell = False, None
