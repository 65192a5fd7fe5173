"""The reader's side of a hand-off. Events change it, and `decide` says what is to be done about it."""

from collections.abc import Collection
from math import inf
from typing import NamedTuple

from baton.core.events import Emitted, Offered, Reserved, Returned
from baton.core.lease import Outcome, Verdict
from baton.core.request import Record

RENEWALS_PER_TERM = 4


class Read(NamedTuple):
    remote_blocks: tuple[int, ...]
    local_blocks: tuple[int, ...]


class HandOffDecision(NamedTuple):
    reserve: bool = False  # submit the record to the batcher, as a destination
    read: Read | None = None
    renew: bool = False  # for the source, as is the next
    all_read: bool = False
    adopt: tuple[Emitted, ...] = ()  # the blocks are good: go on from these tokens
    pin: tuple[int, ...] = ()  # to be held before the release, since an open read may still write to them
    release: bool = False  # cancel it in the batcher
    unpin: tuple[int, ...] = ()
    returned: Returned | None = None  # for the scheduler


class HandOff:
    """One read is open at a time, for all that has been offered since the last."""

    def __init__(self, record: Record, term_s: float, now_s: float) -> None:
        self.record = record
        self.verdict: Verdict | None = None
        self.settled = False  # the verdict has been acted on
        self.pinned: tuple[int, ...] = ()
        self.blocks_read = 0
        self.first_tokens: tuple[Emitted, ...] = ()
        self._term_s = term_s
        self._renew_s = now_s + term_s / RENEWALS_PER_TERM
        self._give_up_s = now_s + term_s
        self._choices = set(record.choices)
        self._submitted = False
        self._local: tuple[int, ...] | None = None
        self._remote: list[int] = []
        self._asked = 0  # blocks that are cached here, read or being read
        self._reading: tuple[int, ...] = ()
        self._all_read = False

    @property
    def over(self) -> bool:
        return self.settled and not self.pinned

    @property
    def wake_s(self) -> float:
        """When `decide` has something to say even if nothing happens. No timeout ends a read."""
        return inf if self.settled else min(self._renew_s, self._give_up_s)

    def reserved(self, reserved: Reserved) -> None:
        self._local, self._asked = reserved.blocks, reserved.cached_blocks

    def hear(self, now_s: float) -> None:
        """The source has sent something. Only its silence fails a hand-off, never a wait in either worker's queue."""
        self._give_up_s = now_s + self._term_s

    def offer(self, offered: Offered) -> None:
        self._remote += offered.blocks
        self.first_tokens = offered.tokens

    def read_ended(self, error: str | None = None) -> None:
        if error is None:
            self.blocks_read += len(self._reading)
        else:
            self.fail(f"its KV could not be read: {error}")
        self._reading = ()

    def cancel(self, choices: Collection[int] = ()) -> None:
        self._choices.difference_update(choices or tuple(self._choices))

    def fail(self, reason: str) -> None:
        self.end(Verdict(Outcome.FAILED, reason))

    def end(self, verdict: Verdict) -> None:
        if verdict.outcome is Outcome.CONFIRMED and not self._all_read:
            verdict = Verdict(Outcome.FAILED, "the prefill worker confirmed blocks that were not read yet")
        self.verdict = self.verdict or verdict

    def decide(self, now_s: float) -> HandOffDecision:
        if self.settled:
            unpin, self.pinned = (() if self._reading else self.pinned), self._reading
            return HandOffDecision(unpin=unpin)
        if not self._choices:
            self.verdict = Verdict(Outcome.NEEDLESS)
        elif now_s >= self._give_up_s:
            self.fail(f"the prefill worker has been silent for {self._term_s:g} s")
        elif self._local is not None and self.first_tokens and len(self._remote) != len(self._local):
            self.fail(f"the prefill worker offered {len(self._remote)} blocks for a prompt of {len(self._local)}")
        return self._settle(self.verdict) if self.verdict else self._proceed(now_s)

    def _proceed(self, now_s: float) -> HandOffDecision:
        # If the source's token is sure to be the last, no block will move.
        reserve = not self._submitted and self.record.max_tokens - len(self.record.emitted_ids) > 1
        self._submitted |= reserve
        if renew := now_s >= self._renew_s:
            self._renew_s = now_s + self._term_s / RENEWALS_PER_TERM
        read, all_read = None, False
        if self._local is not None and not self._reading:
            if self._asked < len(self._remote):
                self._reading = self._local[self._asked : len(self._remote)]
                read = Read(tuple(self._remote[self._asked :]), self._reading)
                self._asked = len(self._remote)
            elif self.first_tokens and not self._all_read:
                all_read = self._all_read = True
        return HandOffDecision(reserve, read, renew, all_read)

    def _settle(self, verdict: Verdict) -> HandOffDecision:
        self.settled = True
        if verdict.outcome is Outcome.CONFIRMED:
            return HandOffDecision(adopt=tuple(first for first in self.first_tokens if first.choice in self._choices))
        self.pinned = self._reading
        return HandOffDecision(pin=self.pinned, release=self._submitted, returned=verdict.returned(self.record.attempt))
