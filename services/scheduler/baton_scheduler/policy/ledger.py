"""The open requests of a dispatcher, and what follows when their attempts are taken back or they end."""

import math
from collections.abc import Callable, Collection, Sequence

from baton.core.request import Attempt
from baton_scheduler.errors import AttemptsExhausted, RequestError
from baton_scheduler.policy.admission import Admission
from baton_scheduler.policy.decision import Cancel, Cause, Decision, End, Retry
from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.lines import Ticket
from baton_scheduler.policy.progress import Placement, Progress
from baton_scheduler.policy.suspects import Suspects
from baton_scheduler.policy.workers import Worker


class Ledger:
    def __init__(self, fleet: Fleet, admission: Admission, suspects: Suspects, look_again: Callable[[], None]) -> None:
        """`look_again` is called whenever room may have come free, or the queue has changed."""
        self.tickets: dict[str, Ticket] = {}
        self.stranded: set[Ticket] = set()  # that the queue has found no worker able to hold
        self.decision = Decision([], [], [], [], [])  # the next one, so far
        self.now_s = -math.inf  # the latest that the dispatcher was told
        self._fleet, self._admission, self._suspects, self._look_again = fleet, admission, suspects, look_again

    def take_decision(self) -> Decision:
        decision, self.decision = self.decision, Decision([], [], [], [], [])
        return decision

    def find(self, attempt: Attempt) -> tuple[Progress | None, Placement | None]:
        ticket = self.tickets.get(attempt.request_id)
        return (ticket.progress, ticket.progress.placements.get(attempt.number)) if ticket else (None, None)

    def prefilled(self, request: Progress, placement: Placement) -> None:
        placement.note_prefilled()
        request.end(placement, ())
        self.changed(request)

    def abandon(self, request_id: str) -> None:
        if ticket := self.tickets.get(request_id):
            request = ticket.progress
            for placement in list(request.placements.values()):
                placement.prefilled = True  # nobody is left to wait for the report
                request.waiting.update(placement.choices)  # in case it is adopted
                self.withdraw(request, placement, tuple(placement.choices))
            self._forget(request_id, completed=False)

    def take_back(self, worker: Worker, attempt: Attempt, choices: Sequence[int], cause: Cause, reason: str) -> None:
        request, placement = self.find(attempt)
        if request is None or placement is None:
            return
        if worker is placement.prefill and placement.decoding and worker is not placement.decode:
            self.prefilled(request, placement)  # its part is done, and its report will not come later than this
        elif worker is placement.prefill or worker is placement.decode:
            # The decode worker may be the first to notice that its source has run out of time to drain.
            if cause != "preempted" and (worker.draining or (placement.prefill.draining and not placement.decoding)):
                cause = "drained"
            if running := placement.choices.intersection(choices or placement.choices):
                self.retry(request, placement, running, cause, f"{worker.id}: {reason}")

    def withdraw(self, request: Progress, placement: Placement, choices: Collection[int]) -> None:
        """Takes choices from workers that may still be running them, or holding blocks for them."""
        named = () if len(choices) == len(placement.choices) else tuple(sorted(choices))
        for worker in dict.fromkeys((placement.decode, placement.prefill)):
            if worker in self._fleet.workers:
                self.decision.cancels.append(Cancel(worker, placement.attempt, named))
        request.end(placement, choices)

    def retry(self, request: Progress, placement: Placement, choices: Collection[int], cause: Cause, why: str) -> None:
        self.withdraw(request, placement, choices)
        request.waiting.update(choices)
        self.changed(request)
        self.decision.retries.append(Retry(placement.attempt, why, cause))
        ticket = self.tickets[placement.attempt.request_id]
        if cause in ("worker_lost", "failed") and (failures := self._suspects.failed(ticket, choices)):
            problem = f"the request failed {failures} times in a row, last with a worker to itself ({why})"
            self.fail(ticket.id, AttemptsExhausted(f"{problem}; it may be the cause, so do not send it again"))

    def fail(self, request_id: str, error: RequestError) -> None:
        self.abandon(request_id)
        self.decision.ends.append(End(request_id, error))

    def changed(self, request: Progress) -> None:
        request_id = request.record.attempt.request_id
        if request.over:
            self._forget(request_id, completed=True)
            self.decision.ends.append(End(request_id, None))
        else:
            self._admission.update(self.tickets[request_id], self.now_s)
            self._look_again()

    def _forget(self, request_id: str, *, completed: bool) -> None:
        ticket = self.tickets.pop(request_id)
        self._admission.leave(ticket, self.now_s, completed=completed)
        self._suspects.forget(ticket)
        self.stranded.discard(ticket)
        self._look_again()
