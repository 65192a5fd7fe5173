"""Notes when the parts of a reply come, and works out the gaps between its tokens."""

from array import array
from itertools import accumulate, pairwise
from time import monotonic

import msgspec


class Usage(msgspec.Struct, frozen=True):
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


class Route(msgspec.Struct, frozen=True):
    """The part of Baton's route that is scored."""

    transport: str = "none"
    queue_ms: float | None = None
    prefill_ms: float | None = None
    handoff_ms: float | None = None
    attempts: int | None = None


class Reception:
    """`add` runs for every message of every stream, so all sums wait for the end."""

    def __init__(self, leave_after_tokens: int | None = None) -> None:
        self.times: list[float] = []  # of the messages that brought tokens, on the monotonic clock
        self.texts: list[str] = []
        self.usage = Usage()
        self.route: Route | None = None
        self.has_enough = False
        self.left_out: frozenset[str] = frozenset()  # options that the server refused
        self._totals: list[int] = []  # tokens so far, at each message
        self._totals_are_exact = True
        self._leave_after_tokens = leave_after_tokens

    def add(self, text: str, total: int | None) -> None:
        """`total` is the count of tokens so far, where the server gives it."""
        before = self._totals[-1] if self._totals else 0
        if not text and not (self._totals_are_exact and (total or 0) > before):  # such as a role, or a closing usage
            return
        if total is None or total <= before:
            if total is not None and total == before > 0:  # text that was held back, and no new token
                self.texts[-1] += text
                return
            total, self._totals_are_exact = before + 1, False
        self.times.append(monotonic())
        self.texts.append(text)
        self._totals.append(total)
        self.has_enough = self._leave_after_tokens is not None and total >= self._leave_after_tokens

    @property
    def output_tokens(self) -> int:
        return self.usage.output_tokens or (self._totals[-1] if self._totals else 0)

    @property
    def counts_messages(self) -> bool:
        """Whether, for want of any count from the server, each message was taken for one token."""
        return not self._totals_are_exact and not self.usage.output_tokens

    def gaps_s(self) -> "array[float]":
        """Tokens that came together share the wait for them. Those that came with the first have no known gap."""
        totals = self._totals if self._totals_are_exact else self._estimated_totals()
        gaps = array("f")
        for (then, before), (now, after) in pairwise(zip(self.times, totals, strict=True)):
            gaps.extend([(now - then) / (after - before)] * (after - before))
        return gaps

    def longest_pause_s(self) -> float | None:
        return max((now - then for then, now in pairwise(self.times)), default=None)

    def _estimated_totals(self) -> list[int]:
        """Each message has a token. The others go to the messages whose text is longer than that of a mean token."""
        tokens, messages = self.output_tokens, len(self.texts)
        token_length = sum(map(len, self.texts)) / tokens
        excess = list(accumulate(max(len(text) - token_length, 0) for text in self.texts))
        others_per_character = max(tokens - messages, 0) / excess[-1] if excess[-1] else 0
        return [count + round(so_far * others_per_character) for count, so_far in enumerate(excess, 1)]
