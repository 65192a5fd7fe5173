"""The source's side of a hand-off. Events change a lease, and `decide` says what is to be done about it.

Nothing but a verdict frees the blocks, and there is only one verdict. So a confirmation proves that they held the
prompt's KV during every read.
"""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from baton.core.events import Emitted, Offered, Returned
from baton.core.request import Attempt, Record


class Outcome(Enum):
    CONFIRMED = auto()
    NEEDLESS = auto()  # nobody wants the blocks any more, and the scheduler knows
    PREEMPTED = auto()
    FAILED = auto()


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str = ""

    @classmethod
    def of(cls, returned: Returned) -> "Verdict":
        return cls(Outcome.PREEMPTED if returned.preempted else Outcome.FAILED, returned.reason)

    def returned(self, attempt: Attempt) -> Returned | None:
        """What the scheduler must be told."""
        if self.outcome in (Outcome.CONFIRMED, Outcome.NEEDLESS):
            return None
        return Returned(attempt, (), self.outcome is Outcome.PREEMPTED, self.reason)


class LeaseDecision(NamedTuple):
    compute: Record | None  # for the batcher, as a source
    release: bool  # cancel it in the batcher
    offer: Offered | None  # for the reader, as is the verdict
    verdict: Verdict | None
    returned: Returned | None  # for the scheduler


class Lease:
    """Begins with the scheduler's order or the reader's call, whichever comes first."""

    def __init__(self, attempt: Attempt, term_s: float, now_s: float) -> None:
        self.attempt = attempt
        self.expires_s = now_s + term_s
        self.verdict: Verdict | None = None
        self.opened = False
        self.over = False  # it may be forgotten
        self._term_s = term_s
        self._record: Record | None = None
        self._choices: set[int] = set()
        self._unsent_blocks: list[int] = []
        self._unsent_tokens: tuple[Emitted, ...] = ()
        self._computing = False
        self._settled = False  # the batcher and the scheduler have been told of the verdict
        self._answered = False  # and so has the reader

    def order(self, record: Record, now_s: float) -> None:
        self._record, self._choices = record, set(record.choices)
        self.renew(now_s)

    def open(self, now_s: float) -> None:
        self.opened = True
        self.renew(now_s)

    def renew(self, now_s: float) -> None:
        # A reader cannot keep alive a lease whose order never comes.
        if self._record:
            self.expires_s = now_s + self._term_s

    def offer(self, offered: Offered) -> None:
        self._unsent_blocks += offered.blocks
        self._unsent_tokens = offered.tokens
        if finished := [emitted.choice for emitted in offered.tokens if emitted.finish]:
            self.cancel(finished)

    def cancel(self, choices: Collection[int] = ()) -> None:
        self._choices.difference_update(choices or tuple(self._choices))
        if not self._choices:
            self.end(Verdict(Outcome.NEEDLESS))

    def end(self, verdict: Verdict) -> None:
        self.verdict = self.verdict or verdict

    def decide(self, now_s: float) -> LeaseDecision:
        expired = now_s >= self.expires_s
        if expired:
            lapse = "the lease on its blocks expired" if self._record else "the prefill worker has no such order"
            self.end(Verdict(Outcome.FAILED, lapse))
        if self.verdict is None:
            compute = None if self._computing else self._record
            self._computing = self._record is not None
            return LeaseDecision(compute, False, self._take_offer(), None, None)

        settle = self._record is not None and not self._settled
        answer = self.opened and not self._answered
        self._settled |= settle
        self._answered |= answer
        # Until both have come, it stays to answer the one that is late.
        self.over = expired or (self._settled and self._answered)
        returned = self.verdict.returned(self.attempt) if settle else None
        return LeaseDecision(None, settle and self._computing, None, self.verdict if answer else None, returned)

    def _take_offer(self) -> Offered | None:
        if not self.opened or not (self._unsent_blocks or self._unsent_tokens):
            return None
        offer = Offered(self.attempt, tuple(self._unsent_blocks), self._unsent_tokens)
        self._unsent_blocks, self._unsent_tokens = [], ()
        return offer
