"""Tells a request that kills workers from those that only shared a worker with it, or were unlucky.

Each choice counts the attempts that failed under it, and starts over once it gets a few tokens further.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.lines import Failures, Ticket
from baton_scheduler.policy.workers import Worker

# Workers that die together are missed one by one. So from this failure on, a request waits until each worker has been
# heard from or given up, and does not use up its attempts on those that are dead already.
ROLL_CALL_AT = 2
ISOLATED_AT = 3
BLAMED_AT = 5  # one death alone may be chance, or come from the last step of what was moved away

CLEARING_TOKENS = 8  # more than one, which a replay gives even to a request that kills in its first decode step
DOUBT = 4  # times as many after each relapse, or one that kills every few tokens would do so to its end
LATE_REPORT_S = 0.25  # a dead worker's last reports may be read this much later than another's death


@dataclass(slots=True)
class _Case:
    failed_s: float | None = None  # None: since the last review
    cell: Worker | None = None  # that runs nothing else


class Suspects:
    def __init__(self, fleet: Fleet) -> None:
        self.held: set[Ticket] = set()  # that the queue must pass over, as of the last review
        self._fleet = fleet
        self._cases: dict[Ticket, _Case] = {}
        self._due: list[Ticket] = []  # to be run in isolation

    def failed(self, ticket: Ticket, choices: Collection[int]) -> int | None:
        """Notes a failed attempt. If the request is to blame, returns how many there were in a row."""
        for choice in choices:
            ticket.failures[choice] = _one_more(ticket, choice)
        case = self._cases.setdefault(ticket, _Case())
        failures, case.failed_s = max(ticket.failures[choice].in_a_row for choice in choices), None
        return failures if failures >= BLAMED_AT else None

    def adopt(self, ticket: Ticket) -> None:
        if ticket.failures:
            self._cases[ticket] = _Case()

    def forget(self, ticket: Ticket) -> None:
        if case := self._cases.pop(ticket, None):
            _release(case)

    def review(self, now_s: float) -> None:
        """Before the queue is offered to the workers."""
        self.held, self._due = set(), []
        all_heard_s = self._fleet.all_heard_s if self._cases else now_s
        for ticket, case in list(self._cases.items()):
            failures = _most_in_a_row(ticket)
            if case.failed_s is None:
                case.failed_s = now_s
            if failures < ISOLATED_AT or (case.cell and not self._fleet.is_staying(case.cell)):
                _release(case)
            if failures < ROLL_CALL_AT:
                del self._cases[ticket]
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
            if ticket.waiting and case.cell:
                yield ticket, case.cell


def _in_a_row(ticket: Ticket, choice: int) -> int:
    last = ticket.failures.get(choice)
    return last.in_a_row if last and len(ticket.progress.emitted[choice]) < last.emitted + last.clearing_tokens else 0


def _most_in_a_row(ticket: Ticket) -> int:
    request = ticket.progress
    live = request.waiting.union(*(placement.choices for placement in request.placements.values()))
    return max((_in_a_row(ticket, choice) for choice in live), default=0)


def _one_more(ticket: Ticket, choice: int) -> Failures:
    before, emitted = _in_a_row(ticket, choice), len(ticket.progress.emitted[choice])
    if not (last := ticket.failures.get(choice)):
        return Failures(1, emitted, CLEARING_TOKENS)
    relapsed = not before and last.in_a_row < ISOLATED_AT  # one that has got on alone has earned no more doubt
    return Failures(before + 1, emitted, last.clearing_tokens * (DOUBT if relapsed else 1))


def _release(case: _Case) -> None:
    if case.cell:
        case.cell.isolated, case.cell = False, None
