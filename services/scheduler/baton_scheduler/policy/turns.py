"""Which waiting request is offered to the workers next, which may pass it, and for which others are preempted."""

from collections.abc import Container, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from baton.core.request import BEHIND_ALL, Rank
from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.lines import Ticket
from baton_scheduler.policy.need import Need
from baton_scheduler.policy.placement import Site, Wait
from baton_scheduler.policy.progress import Placement
from baton_scheduler.policy.queue import Queue, in_order, most_overdue, turn
from baton_scheduler.policy.room import streams_s
from baton_scheduler.policy.rules import QueueRules
from baton_scheduler.policy.shares import Shares

LOOKAHEAD = 32  # how many prompts that wait for a prefill worker a shorter one may pass
SHORTER = 3 / 4  # of such a prompt, in tokens or expected work: nothing longer is even tried
MAX_PASSED = 32  # how often that may happen to a request that has aged
AGED_TURN = 4  # one start in so many goes to a request that has aged

CLAIMANTS = 4  # of so many tenants, the first request may preempt
CLAIM_PAUSE_S = 0.25  # before the same request looks for others to preempt again


class Go(NamedTuple):
    ticket: Ticket
    need: Need
    site: Site
    rank: Rank


class Preempt(NamedTuple):
    claimant: Ticket
    victims: list[Placement]


class Stranded(NamedTuple):
    ticket: Ticket


class Turns:
    def __init__(self, fleet: Fleet, rules: QueueRules, queue: Queue, shares: Shares) -> None:
        self._fleet, self._rules, self._queue, self._shares = fleet, rules, queue, shares
        self._overtakings = 0  # starts since an aged request last had one, while one was waiting
        self._claimant: Ticket | None = None  # for which room has just been made

    def next_move(self, now_s: float, aside: Container[Ticket], *, may_preempt: bool) -> Go | Preempt | Stranded | None:
        """Each is to be carried out before the next is asked for. Those set `aside` neither move nor hold others up."""
        if not self._queue.lines:
            return None
        short_held, long_held = self._shares.held() if self._rules.short_share else (0.0, 0.0)
        only_short = long_held > 1 - self._rules.short_share + 1e-9
        head = next(in_order(self._queue.lines))
        overdue = most_overdue(self._queue.lines, head, now_s - self._rules.aged_s, only_short=only_short)
        blocked: list[Ticket] = []
        for ticket in self._candidates(overdue, aside, only_short, short_first=short_held < self._rules.short_share):
            if blocked and not _is_shorter(ticket, blocked[-1]):
                continue
            need = self._need_of(ticket, now_s)
            site = self._fleet.choose(need, now_s, now_s - ticket.since_s)
            if isinstance(site, Site):
                if self._is_held_back(need, site, now_s):
                    return None
                self._note_start(ticket, overdue, blocked, now_s)
                priority = min(ticket.priority, head.priority) if ticket is overdue else ticket.priority
                return Go(ticket, need, site, _rank(ticket, need, priority))
            if site is Wait.FOREVER:
                return Stranded(ticket)
            if site is Wait.FOR_ROOM:  # nothing passes it, or small requests would starve a large one
                if need.gives_way and (go := self._past_a_flood(aside, only_short, now_s)):
                    self._note_start(go.ticket, overdue, blocked, now_s)
                    return go
                break
            if ticket is self._claimant or ticket.passed >= MAX_PASSED:
                return None
            blocked.append(ticket)
        else:
            if blocked:
                return None
        return self._claim(aside, now_s) if may_preempt else None

    def _candidates(
        self, overdue: Ticket | None, aside: Container[Ticket], only_short: bool, *, short_first: bool
    ) -> Iterator[Ticket]:
        if self._claimant and (not self._claimant.waiting or self._claimant in aside):
            self._claimant = None
        if self._claimant:
            yield self._claimant
        if overdue and overdue not in aside and self._overtakings >= AGED_TURN - 1:
            yield overdue
        if only_short or short_first:
            yield from islice(_but(aside, in_order(self._queue.lines, only_short=True)), LOOKAHEAD)
        if not only_short:
            yield from islice(_but(aside, in_order(self._queue.lines)), LOOKAHEAD)

    def _past_a_flood(self, aside: Container[Ticket], only_short: bool, now_s: float) -> Go | None:
        """The room on prefill workers is not for a flood, so others may take it while the flood waits."""
        others = [line for line in self._queue.lines if not self._shares.floods(line, now_s)]
        if (ticket := next(_but(aside, in_order(others, only_short=only_short)), None)) is None:
            return None
        need = ticket.progress.next_need()
        site = self._fleet.choose(need, now_s, now_s - ticket.since_s)
        if isinstance(site, Site) and self._fleet.is_kept_from_floods(site.decode, need):
            return Go(ticket, need, site, _rank(ticket, need, ticket.priority))
        return None

    def _is_held_back(self, need: Need, site: Site, now_s: float) -> bool:
        """While only floods wait, a worker gets no more of them than leaves it at hand for others."""
        shield = self._shares.shield
        if shield is None or not all(self._shares.floods(line, now_s) for line in self._queue.lines):
            return False
        if site.prefill.prompts and site.prefill.prompt_tokens + need.known_tokens > shield.prompt_tokens:
            return True
        takes_prompts = not self._fleet.has_both_roles or site.decode.role == "prefill" or site.kind == "no_link"
        return takes_prompts and site.decode.sequences > 0 and streams_s(site.decode) > shield.streams_s

    def _note_start(self, ticket: Ticket, overdue: Ticket | None, blocked: list[Ticket], now_s: float) -> None:
        self._overtakings = 0 if overdue in (None, ticket) else self._overtakings + 1
        for other in blocked:
            other.passed += other.since_s <= now_s - self._rules.aged_s
        if ticket is self._claimant:
            self._claimant = None

    def _need_of(self, ticket: Ticket, now_s: float) -> Need:
        need = ticket.progress.next_need()
        gives_way = self._shares.shield is not None and self._shares.floods(ticket.line, now_s)
        return replace(need, gives_way=True) if gives_way else need

    def _claim(self, aside: Container[Ticket], now_s: float) -> Preempt | None:
        firsts = _but(aside, (line.waiting[0] for line in self._queue.lines))
        claimants = sorted((ticket for ticket in firsts if self._shares.may_claim(ticket, now_s)), key=turn)
        for claimant in claimants[:CLAIMANTS]:
            claimant.next_claim_s = now_s + CLAIM_PAUSE_S
            expendable = self._shares.expendable(claimant, now_s)
            if self._rules.short_share:  # the reserve is neither taken from short requests nor given to long ones
                expendable = [ticket for ticket in expendable if claimant.short or not ticket.short]
            running = (p for ticket in expendable for p in ticket.progress.placements.values() if p.choices)
            if expendable and (victims := self._fleet.victims(self._need_of(claimant, now_s), running)):
                self._claimant = claimant
                return Preempt(claimant, victims)
        return None


def _but(aside: Container[Ticket], tickets: Iterator[Ticket]) -> Iterator[Ticket]:
    return (ticket for ticket in tickets if ticket not in aside)


def _rank(ticket: Ticket, need: Need, priority: int) -> Rank:
    """It may differ between attempts. Workers cannot deadlock, as each attempt has one, and no two requests tie."""
    return Rank(priority, ticket.progress.record.rank.arrival + BEHIND_ALL * need.gives_way)


def _is_shorter(ticket: Ticket, other: Ticket) -> bool:
    return ticket.prompt_tokens <= SHORTER * other.prompt_tokens or ticket.cost_s <= SHORTER * other.cost_s
