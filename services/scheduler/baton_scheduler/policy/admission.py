"""Gives each request a ticket or a refusal, and keeps the queue and the tenants' accounts in step with its progress."""

import math
from dataclasses import replace

from baton_scheduler.errors import DeadlineTooNear, Overloaded, RequestError
from baton_scheduler.policy.door import Door, Newcomer
from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.forecast import Forecaster
from baton_scheduler.policy.lines import Place, Ticket
from baton_scheduler.policy.progress import Progress
from baton_scheduler.policy.queue import Queue
from baton_scheduler.policy.rules import QueueRules
from baton_scheduler.policy.shares import Shares
from baton_scheduler.policy.tenants import Tenant

PREFILL_TRUST = 2 / 3  # of a prompt's estimated time, this much is taken for certain

Refusal = tuple[Ticket, RequestError]


class Admission:
    def __init__(self, fleet: Fleet, rules: QueueRules) -> None:
        self.queue = Queue()
        self.shares = Shares(fleet)
        self.forecaster = Forecaster(fleet, rules.max_wait_s)
        self._fleet, self._rules = fleet, rules
        self._door = Door(rules, self.queue, self.forecaster)

    def check(self, tenant: Tenant, priority: int, deadline_s: float, count: int, now_s: float) -> None:
        """Raises what `enter` is sure to raise, whatever the prompts turn out to be."""
        tenant.check(now_s, count)
        place = self._place(tenant.priority_for(priority), math.inf, 0.0, deadline_s)
        short = self._rules.short_share > 0
        self._knock(Newcomer(self.shares.line_of(tenant), place, short, count, deadline_s, count), now_s)

    def enter(self, request: Progress, tenant: Tenant, deadline_s: float, now_s: float) -> tuple[Ticket, list[Refusal]]:
        """Raises a refusal, or queues the request. Those that it displaces are to be ended."""
        tenant.check(now_s)
        record, need, rules = request.record, request.next_need(), self._rules
        start_by_s = deadline_s
        if deadline_s < math.inf:
            start_by_s -= PREFILL_TRUST * (first_token_s := self._fleet.first_token_s(need))
            if start_by_s <= now_s:
                left = f"the call's deadline leaves {max(deadline_s - now_s, 0) * 1000:.0f} ms"
                raise DeadlineTooNear(f"{left}, but the first token would take {first_token_s * 1000:.0f} ms")

        line, cost_s, prompt_tokens = self.shares.line_of(tenant), self._fleet.cost_s(need), request.prompt_tokens
        place = self._place(tenant.priority_for(record.rank.priority), record.rank.arrival, cost_s, deadline_s)
        short = rules.short_share > 0 and prompt_tokens + request.most_output <= rules.short_tokens
        displaced = self._knock(Newcomer(line, place, short, prompt_tokens, start_by_s), now_s)
        refusals: list[Refusal] = [(ticket, self._door.displaced(now_s)) for ticket in displaced]

        ticket = Ticket(
            progress=request,
            line=line,
            place=place,
            short=short,
            cost_s=cost_s,
            expected_tokens=tenant.expected_tokens(prompt_tokens, request.most_output),
            expires_s=min(start_by_s, now_s + rules.max_wait_s),
            deadline_binds=start_by_s < now_s + rules.max_wait_s,
            priority=place.priority,
        )
        tenant.spend(now_s, requests=1, tokens=ticket.expected_tokens)
        line.open += 1
        self.queue.add(ticket, now_s)
        self.shares.note_arrival(line, prompt_tokens, now_s)
        self._fleet.arrived(need, now_s)
        return ticket, refusals

    def adopt(self, old: Ticket, now_s: float) -> Ticket:
        """It has passed a door once, and passes none here. Its tenant pays for it once."""
        request, line = old.progress, self.shares.line_of(old.line.tenant)
        ticket = replace(old, line=line, cost_s=self._fleet.cost_s(request.next_need()))
        if old.place.fresh:
            line.tenant.spend(now_s, tokens=ticket.expected_tokens)
        else:
            ticket.expected_tokens = ticket.prompt_tokens + request.output_tokens
        line.open += 1
        self.queue.add(ticket, now_s)
        return ticket

    def expired(self, now_s: float) -> Refusal | None:
        ticket = self.queue.next_to_expire
        if ticket is None or ticket.expires_s > now_s:
            return None
        if ticket.deadline_binds:
            return ticket, DeadlineTooNear("no worker had room in time for a first token before the call's deadline")
        return ticket, self._door.waited_too_long(now_s)

    def start(self, ticket: Ticket, priority: int, now_s: float) -> None:
        """Before its choices are placed, after which `update` is due."""
        self.queue.remove(ticket)
        self.shares.seat(ticket, 0)
        ticket.priority, ticket.yielded = priority, False
        ticket.line.started_s = now_s
        if ticket.place.fresh:
            self.queue.charge(ticket)
            self.forecaster.note_start(ticket.cost_s, now_s)
        ticket.place = Place(priority, False, 0.0, ticket.place.arrival)

    def update(self, ticket: Ticket, now_s: float) -> None:
        """After choices of it have been placed, taken back or ended."""
        request = ticket.progress
        self.shares.seat(ticket, sum(len(placement.choices) for placement in request.placements.values()))
        if request.waiting and not ticket.waiting:
            self.queue.add(ticket, now_s)

    def leave(self, ticket: Ticket, now_s: float, *, completed: bool) -> None:
        """Its tenant has paid for the tokens that were expected, and now pays for those that it got."""
        if ticket.waiting:
            self.queue.remove(ticket)
        self.shares.seat(ticket, 0)
        line, request = ticket.line, ticket.progress
        line.open -= 1
        if ticket.place.fresh:
            line.tenant.spend(now_s, tokens=-ticket.expected_tokens)
            return
        output_tokens = request.output_tokens
        owed = ticket.prompt_tokens + output_tokens - ticket.expected_tokens
        line.tenant.spend(now_s, tokens=owed)
        line.served += owed / line.weight
        if completed:
            line.tenant.completed(output_tokens, request.most_output)

    def _knock(self, newcomer: Newcomer, now_s: float) -> list[Ticket]:
        try:
            return self._door.check(newcomer, now_s)
        except Overloaded:
            if newcomer.line.waiting:
                self.shares.note_flood(newcomer.line, now_s)
            raise

    def _place(self, priority: int, arrival: float, cost_s: float, deadline_s: float) -> Place:
        policy = self._rules.policy
        measure = cost_s if policy == "shortest" else deadline_s if policy == "deadline" else 0.0
        return Place(0 if policy == "fcfs" else priority, True, measure, arrival)
