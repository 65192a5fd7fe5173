"""Turns a choice's tokens into text as they come.

Each token stands for fixed bytes, so the work for a token is a look-up. The decode stream of `tokenizers` cannot be
flushed, and decodes a growing window for as long as the text ends in a broken character.
"""

import re
from codecs import utf_8_decode
from collections.abc import Mapping, Sequence
from functools import lru_cache

from tokenizers import Tokenizer

from baton.core.request import Finish
from baton_scheduler.text.parts import Said
from baton_scheduler.text.stops import StopFilter
from baton_scheduler.text.turn import TurnForm, TurnParser

# So many are worth remembering. A whole vocabulary would take tens of MB, and fill so slowly as to look like a leak.
COMMON_TOKENS = 4096

# A byte-level vocabulary writes printable Latin-1 bytes as themselves, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class TokenBytes(dict[int, bytes]):
    """The bytes that each token adds to a text, found at first use. Control tokens and unknown ids add none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # SentencePiece decoders drop the space that begins a text, so a token is decoded behind another.
        self._anchor_ids = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(tokenizer.decode(self._anchor_ids))

    def __missing__(self, token_id: int) -> bytes:
        text: str = self._tokenizer.decode([*self._anchor_ids, token_id])[self._anchor_length :]
        data = text.encode()
        if "\ufffd" in text:  # part of a character, whose bytes only the token's name tells
            name = self._tokenizer.id_to_token(token_id) or ""
            if fallback := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", name):
                data = bytes.fromhex(fallback[1])
            elif all(letter in _BYTE_OF_LETTER for letter in name):
                data = bytes(_BYTE_OF_LETTER[letter] for letter in name)
        self[token_id] = data
        return data


@lru_cache(COMMON_TOKENS)
def _whole(data: bytes) -> Said | None:
    """What a token says by itself, unless it has part of a character."""
    try:
        return Said(data.decode())
    except UnicodeDecodeError:
        return None


class ChoiceText:
    """The text of one choice. It holds back half a character, and what may become a tool call or a stop string.

    Stop strings apply to the text alone, not to reasoning or calls.
    """

    def __init__(self, token_bytes: Mapping[int, bytes], stops: Sequence[str], form: TurnForm | None = None) -> None:
        self._token_bytes = token_bytes
        self._stops = StopFilter(stops) if stops else None
        self._parser = TurnParser(form) if form else None
        self._plain = not (stops or form)
        self._partial = b""

    @property
    def held_chars(self) -> int:
        """Of what may become a call."""
        return self._parser.held_chars if self._parser else 0

    def add(self, token_id: int, finish: Finish | None) -> tuple[Said, Finish | None]:
        """What this token releases, and why the choice ends with it, if it does."""
        if self._plain and not finish and not self._partial and (whole := _whole(self._token_bytes[token_id])):
            return whole, None
        return self.read(b"" if finish is Finish.STOP else self._token_bytes[token_id], finish)

    def read(self, data: bytes, finish: Finish | None) -> tuple[Said, Finish | None]:
        """As `add`, for the bytes of any number of tokens."""
        data = self._partial + data
        text, used = utf_8_decode(data, "replace", finish is not None)
        self._partial = data[used:]
        parser, stops = self._parser, self._stops
        said = parser.feed(text, last=finish is not None) if parser else Said(text)
        if parser and parser.over:
            finish = Finish.STOP
        if stops:
            said = Said(stops.feed(said.text, last=finish is not None), said.reasoning, said.calls)
            finish = Finish.STOP if stops.matched else finish
        return said, Finish.TOOL_CALLS if finish is Finish.STOP and parser and parser.call_count else finish
