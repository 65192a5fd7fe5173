"""Splits an assistant's turn into reasoning, text and tool calls, as it comes."""

import json
import re
import secrets
import string
from dataclasses import dataclass
from typing import NamedTuple

from baton_scheduler.text.dialects import ARGS, CALL_ID, END_THINK, END_TOOL_CALL, PYTHON_TAG, THINK, Dialect, Thinking
from baton_scheduler.text.parts import Said, ToolCall
from baton_scheduler.text.scanner import SPACE, Reading, Scanner

_NAME = re.compile(r"[A-Za-z0-9_.:-]*")
_PUNCTUATION = re.compile(r"\s*[{:,}]\s*")
_DECODER = json.JSONDecoder(parse_int=str)  # Python refuses to convert very long integers


@dataclass(frozen=True)
class TurnForm:
    """What to look for in a turn."""

    thinking: Thinking
    dialect: Dialect | None = None  # None: no calls
    tool_names: frozenset[str] = frozenset()
    parallel: bool = True
    formatted: bool = False  # the text follows a response format, so a marker inside it is part of it


class _Call(NamedTuple):
    name: str
    arguments: str


class TurnParser:
    """A call is held back until it is whole. What proves not to be a well-formed call of a known tool is text."""

    def __init__(self, form: TurnForm) -> None:
        self.call_count = 0
        self._form = form
        self._scan = Scanner()
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[ToolCall] = []
        self._reading = self._turn()

    @property
    def over(self) -> bool:
        """The turn has the one call that it may have."""
        return self.call_count > 0 and not self._form.parallel

    @property
    def held_chars(self) -> int:
        return self._scan.held_chars

    def feed(self, text: str, *, last: bool) -> Said:
        self._scan.text += text
        self._scan.ended = last
        next(self._reading, None)
        said = Said("".join(self._texts), "".join(self._thoughts), tuple(self._calls))
        for released in (self._texts, self._thoughts, self._calls):
            released.clear()
        return said

    def _turn(self) -> Reading[None]:
        scan, dialect = self._scan, self._form.dialect
        yield from self._reasoning()
        if dialect:
            yield from self._adjacent_calls(dialect)
        while dialect and not self._form.formatted and not self.over:
            if not (yield from scan.pass_on_until(dialect.opener, self._texts.append)):
                break
            if not (yield from self._adjacent_calls(dialect)):
                scan.at = scan.text.index(dialect.opener) + len(dialect.opener)
                self._texts.append(scan.cut())
        while not self.over and (yield from scan.more()):
            scan.at = len(scan.text)
            self._texts.append(scan.cut())

    def _reasoning(self) -> Reading[None]:
        scan, thinking = self._scan, self._form.thinking
        if thinking is Thinking.NO:
            return
        yield from scan.run(SPACE)
        if thinking is Thinking.MAYBE and not (yield from scan.take(THINK)):
            scan.at = 0
            return
        yield from scan.run(SPACE)
        scan.cut()
        yield from scan.pass_on_until(END_THINK, self._thoughts.append)
        yield from scan.run(SPACE)
        for closing in (END_THINK, "\n", "\n"):
            yield from scan.take(closing)
        scan.cut()

    def _adjacent_calls(self, dialect: Dialect) -> Reading[bool]:
        """Whether there were any. White space before them is dropped, and after them if it ends the turn."""
        scan, called = self._scan, False
        while not self.over and (calls := (yield from self._written_calls(dialect, follows_a_call=called))):
            scan.cut()
            called = True
            for call in calls if self._form.parallel else calls[:1]:
                self._calls.append(ToolCall(self.call_count, _new_id(), *call))
                self.call_count += 1
        scan.at = 0
        if called and not self.over:
            yield from scan.run(SPACE)
            if not (yield from scan.more()):
                scan.cut()
            scan.at = 0
        return called

    def _written_calls(self, dialect: Dialect, *, follows_a_call: bool) -> Reading[list[_Call]]:
        """The calls behind one opener, or none if any is malformed."""
        scan = self._scan
        if dialect is Dialect.LLAMA:
            if follows_a_call:
                yield from self._sign(";")
            yield from self._sign(PYTHON_TAG)
            return (yield from self._object(dialect))
        if not (yield from self._sign(dialect.opener)):
            return []
        if (yield from self._sign("[")):
            calls = yield from self._list(dialect)
        elif dialect is Dialect.HERMES:
            calls = yield from self._object(dialect)
        else:
            calls = yield from self._named()
        if calls and dialect is Dialect.HERMES and not (yield from self._sign(END_TOOL_CALL)):
            return [] if (yield from scan.more()) else calls  # models often end the turn in place of the closing tag
        return calls

    def _list(self, dialect: Dialect) -> Reading[list[_Call]]:
        calls: list[_Call] = []
        while call := (yield from self._object(dialect)):
            calls += call
            if not (yield from self._sign(",")):
                return calls if (yield from self._sign("]")) else []
        return []

    def _object(self, dialect: Dialect) -> Reading[list[_Call]]:
        yield from self._scan.run(SPACE)
        members = _members((yield from self._scan.braces())) or {}
        # Without its arguments, a Llama's call could not be told from an answer in JSON.
        absent = None if dialect is Dialect.LLAMA else "{}"
        name = _DECODER.decode(members.get("name", "null"))
        return self._call(name, members.get("arguments") or members.get("parameters") or absent)

    def _named(self) -> Reading[list[_Call]]:
        scan = self._scan
        name = yield from scan.run(_NAME)
        if (yield from scan.take(CALL_ID)):
            yield from scan.run(_NAME)
        yield from scan.take(ARGS)
        yield from scan.run(SPACE)
        return self._call(name, (yield from scan.braces()))

    def _call(self, name: object, arguments: str | None) -> list[_Call]:
        if isinstance(name, str) and name in self._form.tool_names and arguments and _members(arguments) is not None:
            return [_Call(name, arguments)]
        return []

    def _sign(self, literal: str) -> Reading[bool]:
        yield from self._scan.run(SPACE)
        return (yield from self._scan.take(literal))


def _members(text: str | None) -> dict[str, str] | None:
    """The values of a JSON object as they were written, since a round trip through floats would change numbers."""
    if text is None or not text.startswith("{"):
        return None
    members, at = {}, 0
    try:
        _DECODER.decode(text)
        while text.startswith('"', at := _past_punctuation(text, at)):
            key, at = _DECODER.raw_decode(text, at)
            start = _past_punctuation(text, at)
            _, at = _DECODER.raw_decode(text, start)
            members[key] = text[start:at]
    except (ValueError, RecursionError):
        return None
    return members


def _past_punctuation(text: str, at: int) -> int:
    match = _PUNCTUATION.match(text, at)
    return match.end() if match else at


def _new_id() -> str:
    """Nine letters and digits, which is all that Mistral's templates take back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
