"""Reads a text that is still being written.

Each way of reading is a generator that yields while the text so far leaves its answer open. So a parser made of them
reads as if it had the whole text, and cannot tell how that was split.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
# Failing at any other character keeps a broken call from swallowing the text after it.
_BETWEEN_STRINGS = re.compile(r"[\s\[\],:0-9+.Eaeflnrstu-]*")


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # what has not been cut off yet
        self.at = 0
        self.ended = False
        self._spaces: list[str] = []  # before `text`; set aside, so that a long run is not searched for each token

    @property
    def held_chars(self) -> int:
        return sum(map(len, self._spaces)) + len(self.text)

    def cut(self) -> str:
        """Takes away what has been read. Until then, setting `at` to 0 goes back to the last cut."""
        read, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        return read

    def more(self) -> Reading[bool]:
        while self.at == len(self.text) and not self.ended:
            yield
        return self.at < len(self.text)

    def take(self, literal: str) -> Reading[bool]:
        while not self.text.startswith(literal, self.at):
            if self.ended or not literal.startswith(self.text[self.at : self.at + len(literal)]):
                return False
            yield
        self.at += len(literal)
        return True

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run of a class of characters, which may be empty."""
        start = self.at
        while (yield from self.more()) and (match := characters.match(self.text, self.at)) and match[0]:
            self.at = match.end()
        return self.text[start : self.at]

    def pass_on_until(self, marker: str, emit: Callable[[str], None]) -> Reading[bool]:
        """Cuts off and emits all up to the white space before the marker, or before the end. Whether it was found."""
        spaces = self._spaces
        while True:
            found = self.text.find(marker)
            end = found if found >= 0 else len(self.text) - (0 if self.ended else _overlap(self.text, marker))
            self.at = passed = len(self.text[:end].rstrip())
            if passed:
                emit("".join(spaces) + self.cut())
                spaces.clear()
            if found >= 0 or self.ended:
                self.text = "".join(spaces) + self.text
                spaces.clear()
                return found >= 0
            if end > passed:
                self.at = end - passed
                spaces.append(self.cut())
            yield

    def braces(self) -> Reading[str | None]:
        """The text of what may be a JSON object, up to its closing brace."""
        start, depth = self.at, 0
        while True:
            if (yield from self.take("{")):
                depth += 1
            elif depth and (yield from self.take("}")):
                depth -= 1
                if not depth:
                    return self.text[start : self.at]
            elif not (depth and (yield from self._string())):
                return None
            yield from self.run(_BETWEEN_STRINGS)

    def _string(self) -> Reading[bool]:
        if not (yield from self.take('"')):
            return False
        while True:
            yield from self.run(_IN_STRING)
            if not ((yield from self.take("\\")) and (yield from self.more())):
                return (yield from self.take('"'))
            self.at += 1


def _overlap(text: str, marker: str) -> int:
    """How much of the marker's beginning the text ends with."""
    if marker[0] not in text:
        return 0
    return next((length for length in range(len(marker) - 1, 0, -1) if text.endswith(marker[:length])), 0)
