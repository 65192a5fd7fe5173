"""Writes the grammar of a whole turn: its reasoning, and then its calls or its answer.

Whatever it allows, `text.turn` must read back as it was meant.
"""

from collections.abc import Mapping
from typing import NamedTuple

from baton_scheduler.chat_validation import Tool, ToolUse
from baton_scheduler.structure.formats import Format, json_rule, literal
from baton_scheduler.text.dialects import ARGS, CALL_ID, END_THINK, END_TOOL_CALL, PYTHON_TAG, THINK, Dialect, Thinking
from baton_scheduler.text.turn import TurnForm

_ANY_TEXT = "/(?s:.*)/"


class Grammar(NamedTuple):
    field: str  # to blame if it fails
    text: str


def write_grammar(answer: Format | None, use: ToolUse, form: TurnForm, marker_ids: Mapping[str, int]) -> Grammar | None:
    """None if the model is free. A required call leaves no room for an answer."""
    if not (answer or use.required or any(tool.strict for tool in use.tools)):
        return None
    writer = _Writer(marker_ids)
    if answer and not use.required:
        writer.rules.append(answer.rules)
    if form.dialect is None:
        body = "answer"
    elif use.required:
        body = writer.calls(use, form.dialect)
    elif answer:
        body = f"(answer | {writer.calls(use, form.dialect)})"
    else:
        body = writer.text_and_calls(use, form.dialect)
    start = f"start: {writer.reasoning(form.thinking)} {body}"
    return Grammar(answer.field if answer and not use.required else "chat.tools", "\n".join([start, *writer.rules]))


class _Writer:
    """Each method returns an expression, and adds the rules that it refers to."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._marker_ids = marker_ids

    def reasoning(self, thinking: Thinking) -> str:
        if thinking is Thinking.NO:
            return ""
        thought = self._up_to("thought", END_THINK) + r' "\n\n"'
        return thought if thinking is Thinking.BEGUN else f"({self._marker(THINK)} {thought})?"

    def calls(self, use: ToolUse, dialect: Dialect) -> str:
        opener, rest = self._marker(dialect.opener), self._after_opener(use, dialect)
        if dialect is Dialect.LLAMA:
            return f"{opener}? {rest}" if PYTHON_TAG in self._marker_ids else rest
        if dialect is Dialect.MISTRAL_LIST or not use.parallel:
            return f"{opener} {rest}"
        if dialect is Dialect.MISTRAL_NAMED:
            return f"({opener} {rest})+"
        # A model that begins a new paragraph has finished calling. Were that barred, it would be forced to call again.
        return rf'{opener} {rest} ("\n" {opener} {rest})* ("\n" "\n"?)?'

    def text_and_calls(self, use: ToolUse, dialect: Dialect) -> str:
        rest = self._after_opener(use, dialect)
        if dialect is not Dialect.LLAMA:
            return f"({self._up_to('text_and_opener', dialect.opener)} {rest})* {_ANY_TEXT}"
        # A brace opens a call only at the start, and nothing may follow the calls, as a brace would open another.
        self.rules.append(rf"PROSE: /\s*[^\s{{](?s:.*)/ & ~/(?s:.*){PYTHON_TAG.replace('|', '[|]')}(?s:.*)/")
        return f"(PROSE | {self._marker(PYTHON_TAG)}? {rest})"

    def _after_opener(self, use: ToolUse, dialect: Dialect) -> str:
        calls = " | ".join(self._call(tool, dialect, held=use.required or tool.strict) for tool in use.tools)
        self.rules.append(f"call: {calls}")
        match dialect:
            case Dialect.HERMES:
                return rf'"\n" call "\n" {self._marker(END_TOOL_CALL)}'
            case Dialect.LLAMA:
                return 'call ("; " call)*' if use.parallel else "call"
            case Dialect.MISTRAL_LIST:
                return '" "? "[" call (", " call)* "]"' if use.parallel else '" "? "[" call "]"'
            case Dialect.MISTRAL_NAMED:
                return "call"

    def _call(self, tool: Tool, dialect: Dialect, *, held: bool) -> str:
        arguments = f"arguments_{len(self.rules)}"
        schema = (tool.parameters if held else {}) | {"type": "object"}
        self.rules.append(f"{arguments}: {json_rule(f'{tool.field}.parameters', schema)}")
        if dialect is Dialect.MISTRAL_NAMED:
            call_id = f"({self._marker(CALL_ID)} /[A-Za-z0-9]{{9}}/)?" if CALL_ID in self._marker_ids else ""
            return f"{literal(tool.name)} {call_id} {self._marker(ARGS)} {arguments}"
        # Cut into the same lexemes as JSON is. The lexer never goes back, so a longer one would shut out an answer.
        name_key, name, arguments_key = (literal(f'"{word}"') for word in ("name", tool.name, dialect.arguments_key))
        return f'"{{" {name_key} /: ?/ {name} /, ?/ {arguments_key} /: ?/ {arguments} "}}"'

    def _marker(self, marker: str) -> str:
        """As the token that the model was trained on, if it has one."""
        return f"<[{self._marker_ids[marker]}]>" if marker in self._marker_ids else literal(marker)

    def _up_to(self, name: str, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        self.rules.append(f"{name}[lazy]: {_ANY_TEXT} {literal(marker)}")
        return name
