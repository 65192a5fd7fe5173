"""Rebuilds a broken reply from the ids that its client received.

A message has its tokens together with all that they released. So reading the ids again leaves each choice holding back
just what it held back then.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from baton.core.request import Finish
from baton_scheduler.asked import AskedProgress
from baton_scheduler.checks import check_count, check_ids, within
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.limits import MAX_RESUMED_HELD_CHARS, MAX_RESUMED_TOKENS
from baton_scheduler.text.output import ChoiceText
from baton_scheduler.text.turn import TurnForm

TOKENS_AT_ONCE = 1024  # far quicker than one by one, and still too few to keep the GIL for long


class ResumedChoice(NamedTuple):
    ids: tuple[int, ...]
    spelling: bytes  # of all the ids
    text: ChoiceText  # has read them, and reads what follows
    owed: str  # text that they released, and the client lacks
    finish: Finish | None


@dataclass(frozen=True)
class Replay:
    """The rules by which the request's choices make text, and end."""

    vocab_size: int
    token_bytes: Mapping[int, bytes]
    max_tokens: int
    stops: Sequence[str]
    stop_token_ids: frozenset[int]
    form: TurnForm | None

    def choices(self, asked: Sequence[AskedProgress], n: int) -> dict[int, ResumedChoice]:
        """By index. Takes time, so it is not for the event loop. Raises InvalidRequest."""
        check_count("resume.choices", len(asked), n)
        if (count := sum(len(each.token_ids) for each in asked)) > MAX_RESUMED_TOKENS:
            raise InvalidRequest("resume.choices", f"has {count} ids, but at most {MAX_RESUMED_TOKENS} are allowed")
        resumed: dict[int, ResumedChoice] = {}
        for number, each in enumerate(asked):
            name = f"resume.choices[{number}]"
            if within(f"{name}.index", each.index, 0, n - 1, default=0) in resumed:
                raise InvalidRequest(f"{name}.index", f"is {each.index}, but an earlier entry has that choice")
            resumed[each.index] = self._choice(name, each)
        return resumed

    def _choice(self, name: str, asked: AskedProgress) -> ResumedChoice:
        field = f"{name}.token_ids"
        if len(asked.token_ids) > self.max_tokens:
            problem = f"has {len(asked.token_ids)} ids, but max_tokens, which counts them too, is {self.max_tokens}"
            raise InvalidRequest(field, problem)
        ids = check_ids(field, asked.token_ids, self.vocab_size)
        text = ChoiceText(self.token_bytes, self.stops, self.form)
        spelling, released, finish = bytearray(), bytearray(), None
        for start in range(0, len(ids) - 1, TOKENS_AT_ONCE):
            run = ids[start : min(start + TOKENS_AT_ONCE, len(ids) - 1)]
            data = b"".join(map(self.token_bytes.__getitem__, run))
            said, finish = text.read(data, None)
            if finish or not self.stop_token_ids.isdisjoint(run):
                raise InvalidRequest(field, "goes on past the choice's end; send the ids as they were received")
            spelling += data
            released += said.text.encode()
        if text.held_chars > MAX_RESUMED_HELD_CHARS:
            problem = f"ends {text.held_chars} characters into a tool call or white space, but at most"
            raise InvalidRequest(field, f"{problem} {MAX_RESUMED_HELD_CHARS} can be resumed; ask again without resume")
        if ids:
            length = Finish.LENGTH if len(ids) == self.max_tokens else None
            said, finish = text.add(ids[-1], Finish.STOP if ids[-1] in self.stop_token_ids else length)
            spelling += self.token_bytes[ids[-1]]
            released += said.text.encode()
        return ResumedChoice(
            ids, bytes(spelling), text, _rest(f"{name}.text_bytes", released, asked.text_bytes), finish
        )


def _rest(name: str, released: bytearray, received: int | None) -> str:
    if received is None:
        return ""
    if not 0 <= received <= len(released):
        raise InvalidRequest(name, f"is {received}, but these ids came with {len(released)} bytes of text, in UTF-8")
    try:
        return released[received:].decode()
    except UnicodeDecodeError:
        raise InvalidRequest(name, f"is {received}, which is inside a character; count bytes of UTF-8") from None
