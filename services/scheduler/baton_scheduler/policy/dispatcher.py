"""The life of each request. Events change it, and `decide` says what is to be done about them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from baton.core.request import Attempt, Record
from baton_scheduler.errors import NoWorker
from baton_scheduler.policy.admission import Admission
from baton_scheduler.policy.decision import Decision, Start
from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.ledger import Ledger
from baton_scheduler.policy.lines import Ticket
from baton_scheduler.policy.links import Links, Pair, Verdict
from baton_scheduler.policy.progress import Begun, Placement, Progress
from baton_scheduler.policy.rules import QueueRules
from baton_scheduler.policy.suspects import Suspects
from baton_scheduler.policy.tenants import Tenant
from baton_scheduler.policy.turns import Go, Preempt, Turns
from baton_scheduler.policy.vacancy import Vacancy
from baton_scheduler.policy.workers import Worker, WorkerState

LOOK_AGAIN_S = 0.01  # at a blocked queue, when only the workers' reports of their load can have changed


class Dispatcher:
    """Every submitted request gets exactly one End, unless it is abandoned first. None is refused once it has started.

    Its driver must call `decide` after each event and by `next_wake_s`. It must also have the checks run that
    `links.start_checks` asks for, or nothing is handed off.
    """

    def __init__(self, fleet: Fleet, rules: QueueRules | None = None) -> None:
        self.fleet = fleet
        self.rules = rules or QueueRules()
        self._admission = Admission(fleet, self.rules)
        self._queue = self._admission.queue
        self._turns = Turns(fleet, self.rules, self._queue, self._admission.shares)
        self._suspects = Suspects(fleet)
        self._vacancy = Vacancy(fleet, self.rules.worker_wait_s)
        self._ledger = Ledger(fleet, self._admission, self._suspects, self.look_again)
        self._tickets = self._ledger.tickets
        self._anonymous = Tenant("default")
        self._look_s = -math.inf  # when the queue is next offered to the workers
        self._look_owed = False

    @property
    def queued(self) -> int:
        return self._queue.count

    @property
    def queued_tokens(self) -> int:
        return self._queue.tokens

    def queued_by_tenant(self) -> dict[str, int]:
        return {line.tenant.name: len(line.waiting) for line in self._queue.lines}

    @property
    def max_queued(self) -> int:
        return self.rules.max_requests

    @property
    def next_wake_s(self) -> float | None:
        first = self._queue.next_to_expire
        wake_s = min(first.expires_s if first else math.inf, self._look_s if self._look_owed else math.inf)
        if self._tickets:
            wake_s = min(wake_s, self._vacancy.until_s)
        return wake_s if wake_s < math.inf else None

    @property
    def workers(self) -> list[Worker]:
        return self.fleet.workers

    @property
    def usable(self) -> list[Worker]:
        return self.fleet.usable

    @property
    def links(self) -> Links:
        return self.fleet.links

    @property
    def largest(self) -> Worker | None:
        """While no worker is usable, the one whose successor is waited for."""
        return self.fleet.largest or self._vacancy.left_by

    @property
    def stranded(self) -> list[Ticket]:
        """The requests that wait for a worker's successor."""
        return self._too_long() if self._vacancy.left_by else []

    @property
    def serving(self) -> bool:
        return self.fleet.serving

    def state_of(self, worker: Worker) -> WorkerState:
        return self.fleet.state_of(worker)

    # From clients.

    def check_queue(
        self,
        now_s: float,
        *,
        tenant: Tenant | None = None,
        priority: int = 0,
        deadline_s: float | None = None,
        count: int = 1,
    ) -> None:
        """Raises Overloaded if `submit` would for so many requests, whatever their prompts. It spends nothing."""
        self._admission.check(tenant or self._anonymous, priority, _or_never(deadline_s), count, now_s)

    def submit(
        self,
        record: Record,
        block_size: int,
        now_s: float,
        *,
        tenant: Tenant | None = None,
        deadline_s: float | None = None,
        begun: Collection[Begun] = (),
    ) -> Ticket:
        """`block_size` is that of the record's hashes. The ticket is only for another dispatcher's `adopt`."""
        self._ledger.now_s = now_s
        if not self._tickets:  # or a wake is due for it. No decision follows a refusal, so that must end nobody else.
            self._review_vacancy(now_s)
        if not self.largest:
            raise NoWorker(self.fleet.why_no_worker())
        request = Progress(record, block_size, begun)
        ticket, displaced = self._admission.enter(request, tenant or self._anonymous, _or_never(deadline_s), now_s)
        self._tickets[ticket.id] = ticket
        for other, error in displaced:
            self._ledger.fail(other.id, error)
        self.look_again()
        return ticket

    def adopt(self, stranded: Ticket, now_s: float) -> Ticket:
        """Goes on with a request that another dispatcher has abandoned, or ended with NoWorker."""
        self._ledger.now_s = now_s
        ticket = self._admission.adopt(stranded, now_s)
        self._tickets[ticket.id] = ticket
        self._suspects.adopt(ticket)
        self.look_again()
        return ticket

    def abandon(self, request_id: str) -> None:
        self._ledger.abandon(request_id)

    def stop(self, attempt: Attempt, choice: int) -> None:
        """Ends a choice with the token that was just accepted, which its worker does not know to be the last."""
        request = self._tickets[attempt.request_id].progress
        self._ledger.withdraw(request, request.placements[attempt.number], (choice,))
        self.fleet.finished(len(request.emitted[choice]), request.record.max_tokens)
        self._ledger.changed(request)

    # From workers.

    def join(self, worker: Worker) -> None:
        self.fleet.join(worker)
        self._ledger.stranded.clear()
        self.look_again()

    def link_checked(self, reader: Worker, verdict: Verdict, now_s: float) -> Pair | None:
        """The answer to the check that the worker was last ordered to make."""
        self.look_again()
        return self.fleet.link_checked(reader, verdict, now_s)

    def drain(self, worker: Worker) -> None:
        """It keeps the work that it has, and gets no more."""
        self.fleet.drain(worker)
        self._vacancy.open_for(worker)
        self.look_again()

    def leave(self, worker: Worker) -> None:
        self.fleet.leave(worker)
        how = "has stopped" if worker.draining else "was lost"
        for ticket in list(self._tickets.values()):
            for placement in list(ticket.progress.placements.values()):
                self._ledger.take_back(worker, placement.attempt, (), "worker_lost", f"the worker {how}")
        self._vacancy.open_for(worker)
        self.look_again()

    def prefilled(self, worker: Worker, attempt: Attempt) -> bool:
        """Whether the report is about a current attempt, here and in `handed_off`."""
        request, placement = self._ledger.find(attempt)
        if request is None or placement is None or worker is not placement.prefill:
            return False
        self._ledger.prefilled(request, placement)
        return True

    def handed_off(self, worker: Worker, attempt: Attempt) -> bool:
        _, placement = self._ledger.find(attempt)
        if placement is None or worker is not placement.decode:
            return False
        placement.note_decoding()
        self.links.handed_off(placement.prefill, worker)
        self.look_again()
        return True

    def token(self, worker: Worker, attempt: Attempt, choice: int, position: int, token_id: int, last: bool) -> bool:
        """Whether this is the choice's next token. Duplicates and those of old attempts are not."""
        request, placement = self._ledger.find(attempt)
        if request is None or placement is None or choice not in placement.choices:
            return False
        emitted = request.emitted[choice]
        if position != len(emitted):
            if position > len(emitted):
                self._ledger.retry(request, placement, (choice,), "failed", f"{worker.id}: a token was skipped")
            return False
        emitted.append(token_id)
        if last:
            if worker is placement.decode:
                request.end(placement, (choice,))
            else:
                self._ledger.withdraw(request, placement, (choice,))
            self.fleet.finished(len(emitted), request.record.max_tokens)
            self._ledger.changed(request)
        return True

    def returned(
        self, worker: Worker, attempt: Attempt, choices: Sequence[int], *, preempted: bool, reason: str
    ) -> Pair | None:
        """No `choices` means all. Returns the link that this takes out of use, which then awaits a check."""
        _, placement = self._ledger.find(attempt)
        self._ledger.take_back(worker, attempt, choices, "preempted" if preempted else "failed", reason)
        if preempted or placement is None or placement.decoding:
            return None
        return self.links.hand_off_failed(placement.prefill, placement.decode, reason, self._ledger.now_s)

    def is_current(self, attempt: Attempt) -> bool:
        return self._ledger.find(attempt)[1] is not None

    def look_again(self) -> None:
        """Has the next `decide` offer the queue to the workers, however lately it has."""
        self._look_s = -math.inf

    def decide(self, now_s: float) -> Decision:
        self._ledger.now_s = now_s
        admission = self._admission
        admission.shares.review(now_s)
        self._review_vacancy(now_s)
        while refusal := admission.expired(now_s):
            self._ledger.fail(refusal[0].id, refusal[1])
        self._look_owed = self._queue.count > 0 and now_s < self._look_s
        if self._queue.count and not self._look_owed:
            self._take_turns(now_s)
            self._look_s = now_s + LOOK_AGAIN_S
            self._look_owed = bool(self._queue.count and self._ledger.decision.starts)
        admission.forecaster.note_queue(now_s, waiting=bool(self._queue.count and self.usable))
        step_tokens = admission.shares.shield.prompt_tokens if admission.shares.shield else None
        if tunings := self.fleet.tune(now_s, step_tokens=step_tokens):
            self._ledger.decision.tunings.extend(tunings)
            self._look_s, self._look_owed = now_s, self._queue.count > 0
        return self._ledger.take_decision()

    def _take_turns(self, now_s: float) -> None:
        self._suspects.review(now_s)
        if not self.fleet.longest_sequence and self._vacancy.left_by:
            return
        for suspect, cell in self._suspects.cells():
            self._isolate(suspect, cell, now_s)
        aside = self._ledger.stranded | self._suspects.held
        # Cancels are carried out before starts, so preemption must wait for the next look once anything has started.
        while move := self._turns.next_move(now_s, aside, may_preempt=not self._ledger.decision.starts):
            if isinstance(move, Go):
                self._start(move, now_s)
            elif isinstance(move, Preempt):
                for request_id in {placement.attempt.request_id for placement in move.victims}:
                    self._tickets[request_id].preemptions += 1
                for placement in move.victims:
                    self._preempt(placement, move.claimant)
            elif self._vacancy.left_by:
                self._ledger.stranded.add(move.ticket)
                aside.add(move.ticket)
            else:
                self._ledger.fail(move.ticket.id, NoWorker("the workers that could hold this request have left"))

    def _start(self, go: Go, now_s: float) -> None:
        ticket, need, site, rank = go
        self._admission.start(ticket, rank.priority, now_s)
        record = ticket.progress.place(need, site)
        self._ledger.decision.starts.append(Start(record if record.rank == rank else replace(record, rank=rank), site))
        self._admission.update(ticket, now_s)

    def _isolate(self, suspect: Ticket, cell: Worker, now_s: float) -> None:
        request = suspect.progress
        for other_id in dict.fromkeys(attempt.request_id for attempt in (*cell.prompts, *(a for a, _ in cell.streams))):
            if other_id != suspect.id and (other := self._tickets.get(other_id)):
                for attempt in [placement.attempt for placement in other.progress.placements.values()]:
                    self._ledger.take_back(
                        cell, attempt, (), "preempted", "a request that keeps failing is tried alone"
                    )
        while suspect.waiting and (site := self.fleet.in_isolation(need := request.next_need(), cell)):
            self._start(Go(suspect, need, site, request.record.rank._replace(priority=suspect.priority)), now_s)

    def _preempt(self, placement: Placement, claimant: Ticket) -> None:
        ticket = self._tickets[placement.attempt.request_id]
        ticket.yielded = True
        who = "a higher priority" if claimant.priority < ticket.priority else "another tenant's share"
        self._ledger.retry(ticket.progress, placement, tuple(placement.choices), "preempted", f"{who} needed its room")

    def _too_long(self) -> list[Ticket]:
        return [ticket for ticket in self._queue if not self.fleet.can_hold(ticket.progress.next_need())]

    def _review_vacancy(self, now_s: float) -> None:
        if (gone := self._vacancy.left_by) and self._vacancy.review(now_s):
            wait = f"--worker-wait, which is {self.rules.worker_wait_s:g} s"
            for ticket in self._too_long():
                self._ledger.fail(
                    ticket.id, NoWorker(f"{gone.id} has gone, and no worker took its place within {wait}")
                )


def _or_never(deadline_s: float | None) -> float:
    return math.inf if deadline_s is None else deadline_s
