"""Who holds the workers' seats, who is held back for whose sake, and who must give a seat up."""

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.lines import Line, Ticket
from baton_scheduler.policy.room import streams_s
from baton_scheduler.policy.rules import AGED_S
from baton_scheduler.policy.tenants import Tenant
from baton_scheduler.policy.workers import Worker

# A tenant floods while it has a backlog, is refused, or holds most of the seats of crowded workers.
FLOOD_REQUESTS = 4  # a backlog is so many, and at least one for each worker
FLOOD_S = 5.0  # for which it counts as flooding afterwards
PRESENT_S = 30.0  # after a tenant's last request, for which it is shielded from a flood
REVIEW_S = 0.1

MAX_PREEMPTIONS = 8  # of one request by the scheduler, so that it ends
SHARE_RATIO = 2  # a tenant takes seats only from one that would still have had this many times as many

# In multiples of a step's fixed cost, which bounds the time that shortened steps waste.
LEAST_STEP, LEAST_STREAMS_STEP = 4, 3


class Shield(NamedTuple):
    """What a flood is held to while it could delay other tenants."""

    streams_s: float  # the longest step of streams on a worker that takes prompts too
    prompt_tokens: int  # the most in a step


class Shares:
    def __init__(self, fleet: Fleet) -> None:
        self.shield: Shield | None = None
        self._fleet = fleet
        self._lines: dict[Tenant, Line] = {}
        self._seated: dict[Ticket, None] = {}  # the latest to start last
        self._priorities: Counter[int] = Counter()  # of those
        self._seats = self._short_seats = 0
        self._most_seats = 0.0  # of one line, for each unit of weight, at the last review
        self._review_s = -math.inf

    def line_of(self, tenant: Tenant) -> Line:
        if tenant not in self._lines:
            self._lines[tenant] = Line(tenant)
        return self._lines[tenant]

    def seat(self, ticket: Ticket, seats: int) -> None:
        """Notes how many it has now. Its priority must not change while it has any."""
        more = seats - ticket.seats
        self._seats += more
        self._short_seats += more * ticket.short
        ticket.line.seats += more
        self._most_seats = max(self._most_seats, ticket.line.seats / ticket.line.weight)
        if seats and not ticket.seats:
            self._seated[ticket] = None
            self._priorities[ticket.priority] += 1
        elif ticket.seats and not seats:
            del self._seated[ticket]
            self._priorities[ticket.priority] -= 1
            if not self._priorities[ticket.priority]:
                del self._priorities[ticket.priority]
        ticket.seats = seats

    # The reserve for short requests.

    def held(self) -> tuple[float, float]:
        """The shares of the workers' room that short requests hold, and that others would with one more."""
        if not self._seats:
            return 0.0, 0.0
        seat = (1 - self._fleet.room_share()) / self._seats
        long_seats = self._seats - self._short_seats
        return seat * self._short_seats, seat * (long_seats + 1) if long_seats else 0.0

    # Floods.

    def note_arrival(self, line: Line, prompt_tokens: int, now_s: float) -> None:
        if now_s - line.arrived_s > PRESENT_S:
            line.typical_prompt, self._review_s = prompt_tokens, now_s
        line.typical_prompt += (prompt_tokens - line.typical_prompt) / 8
        line.arrived_s = now_s
        if self._is_backed_up(line):
            self.note_flood(line, now_s)

    def note_flood(self, line: Line, now_s: float) -> None:
        if now_s - line.flooded_s > FLOOD_S:
            self._review_s = now_s
        line.flooded_s = now_s

    def floods(self, line: Line, now_s: float) -> bool:
        return now_s - line.flooded_s <= FLOOD_S or self._is_backed_up(line)

    def review(self, now_s: float) -> None:
        """Forgets tenants that have gone, and raises or lowers the shield."""
        if now_s < self._review_s:
            return
        self._review_s = now_s + REVIEW_S
        lines = [line for line in self._lines.values() if line.open or now_s - line.arrived_s <= PRESENT_S]
        self._lines = {line.tenant: line for line in lines}
        self._most_seats = max((line.seats / line.weight for line in lines), default=0.0)
        if len(lines) > 1 and any(map(_is_crowded, self._fleet.usable)):
            for line in lines:
                if 2 * line.seats > self._seats:
                    line.flooded_s = now_s
        flooding = {line for line in lines if self.floods(line, now_s)}
        shielded = [line for line in lines if line not in flooding and now_s - line.arrived_s <= PRESENT_S]
        self.shield = self._shield(shielded) if flooding and shielded else None

    def _is_backed_up(self, line: Line) -> bool:
        return len(line.waiting) >= max(FLOOD_REQUESTS, len(self._fleet.usable))

    def _shield(self, shielded: Collection[Line]) -> Shield | None:
        """A prompt waits for the step in progress, which should take half as long as the prompt itself."""
        cost = next((worker.cost for worker in self._fleet.usable if worker.cost), None)
        if cost is None or cost.prompt_token_s <= 0:
            return None
        prompt_s = cost.base_s + cost.prompt_token_s * min(line.typical_prompt for line in shielded)
        tokens = (max(prompt_s / 2, LEAST_STEP * cost.base_s) - cost.base_s) / cost.prompt_token_s
        # Streams delay a prompt in its own steps too, and a gap target leaves it only the rest of each.
        longest_s = min(prompt_s, self._fleet.targets.itl_s or math.inf) / 3
        # The tokens are coarse, as each change is an order to every worker.
        return Shield(max(longest_s, LEAST_STREAMS_STEP * cost.base_s), 16 * math.ceil(tokens / 16))

    # Preemption.

    def may_claim(self, claimant: Ticket, now_s: float) -> bool:
        """Whether `expendable` is worth its time."""
        if now_s < claimant.next_claim_s or not self._seated:
            return False
        return max(self._priorities) > claimant.priority or self._most_seats >= self._too_many(claimant, now_s)

    def expendable(self, claimant: Ticket, now_s: float) -> list[Ticket]:
        """Those that it may preempt: the lowest priority first, then the tenant with most seats, then the latest."""
        too_many = self._too_many(claimant, now_s)
        seats = {line: line.seats for line in self._lines.values()}
        found = []
        for ticket in reversed(self._seated):
            line = ticket.line
            over_share = line is not claimant.line and seats[line] / line.weight >= too_many
            if ticket.preemptions < MAX_PREEMPTIONS and ticket.priority + over_share > claimant.priority:
                seats[line] -= ticket.seats
                found.append(ticket)
        return sorted(found, key=lambda ticket: (-ticket.priority, -ticket.line.seats / ticket.line.weight))

    def _too_many(self, claimant: Ticket, now_s: float) -> float:
        """From how many seats for each unit of weight another tenant must make room for it."""
        line = claimant.line
        # Between tenants that both have a backlog, the queue's order does the sharing, and wastes no work.
        if claimant.yielded or (self.floods(line, now_s) and now_s - line.started_s < AGED_S):
            return math.inf
        return SHARE_RATIO * (line.seats + len(claimant.progress.waiting)) / line.weight


def _is_crowded(worker: Worker) -> bool:
    return worker.cost is not None and streams_s(worker) > LEAST_STREAMS_STEP * worker.cost.base_s
