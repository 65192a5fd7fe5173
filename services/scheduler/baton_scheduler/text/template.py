"""A model's chat template, and what it takes to show it tools, calls and results."""

import hashlib
import inspect
import json
import re
from collections import deque
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from baton_scheduler.errors import InvalidRequest
from baton_scheduler.limits import MAX_RENDER_S, MAX_RENDERED_CHARS
from baton_scheduler.text.dialects import END_THINK, END_TOOL_CALL, THINK, TOOL_CALL, Dialect, Thinking
from baton_scheduler.text.time_limit import OutOfTime, time_limit

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Message = dict[str, Any]


class Conversation(NamedTuple):
    """Plain JSON values, in the shapes of OpenAI's API, except that a call's arguments are parsed."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]

    @property
    def has_tool_turns(self) -> bool:
        return any("tool_calls" in message or message["role"] == "tool" for message in self.messages)


_PROBE_TEXT = "Sounds the depth."
_PROBE_TOOL = {"name": "probe", "description": _PROBE_TEXT, "parameters": {"type": "object", "properties": {}}}
_PROBE_CALL = {"id": "probe0000", "type": "function", "function": {"name": "probe", "arguments": {}}}
_PROBE = Conversation(
    [
        {"role": "user", "content": "How deep?"},
        {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
        {"role": "tool", "content": "9", "tool_call_id": _PROBE_CALL["id"]},
    ],
    [{"type": "function", "function": _PROBE_TOOL}],
    {},
)
_PROBE_CALL_AS = {
    Dialect.HERMES: r'<tool_call>\s*\{"name": "probe", "arguments"',
    Dialect.LLAMA: r'\{"name": "probe", "parameters"',
    Dialect.MISTRAL_LIST: r'\[TOOL_CALLS\]\s*\[\{"name": "probe"',
    Dialect.MISTRAL_NAMED: r"\[TOOL_CALLS\]probe\[(CALL_ID|ARGS)\]",
}

_AFTER_RESULTS = "Now tell me the answer in plain words, if you can."  # or a small model repeats its call
_RENDERER_NAMES = {"self", "messages", "conversations", "raise_exception", "strftime_now"}
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")


class ChatTemplate:
    """Its dialect is found by how it writes a call, as a model's name or family says little about its template."""

    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._tokenizer = tokenizer
        source = str(tokenizer.chat_template)
        self._thinks = THINK in source or END_THINK in source
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*_RENDERER_NAMES, *arguments, *tokenizer.special_tokens_map}

        self._knows_tools = _PROBE_TEXT in self._try(_PROBE._replace(messages=_PROBE.messages[:1]))
        written = self._try(_PROBE)
        found = (dialect for dialect, pattern in _PROBE_CALL_AS.items() if re.search(pattern, written))
        self.dialect = next(found, None) if self._knows_tools else Dialect.HERMES  # None: one that Baton cannot read

    def render(self, conversation: Conversation) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidRequest("chat", "cannot be used, as this model has no chat template; send a prompt")
        if reserved := sorted(self._reserved.intersection(conversation.variables)):
            raise InvalidRequest("chat.chat_template_kwargs", f"sets {reserved[0]}, which is not the caller's to set")
        if conversation.tools and self.dialect is None:
            problem = "cannot be used, as this model's chat template has a format of tool calls that Baton cannot read"
            raise InvalidRequest("chat.tools", problem)
        adapted = self._adapt(conversation)
        try:
            prompt = self._apply(adapted)
        except Exception as error:  # a template is a program, and the caller's values can make it raise anything
            raise InvalidRequest("chat.messages", f"were rejected by the model's chat template: {error}") from None
        if len(prompt) > MAX_RENDERED_CHARS:  # tokenising takes many times the text's memory
            raise InvalidRequest(
                "chat.messages", "make the model's chat template write more text than any context holds"
            )
        return prompt

    def thinking_after(self, prompt: str) -> Thinking:
        ending = prompt[-64:].rstrip()
        if not self._thinks or ending.endswith(END_THINK):
            return Thinking.NO
        return Thinking.BEGUN if ending.endswith(THINK) else Thinking.MAYBE

    def _adapt(self, conversation: Conversation) -> Conversation:
        if not self._knows_tools:
            return Conversation(_in_plain_turns(conversation), [], conversation.variables)
        if self.dialect is Dialect.LLAMA:
            return conversation._replace(messages=_one_call_a_turn(conversation.messages))
        if self.dialect in (Dialect.MISTRAL_LIST, Dialect.MISTRAL_NAMED):
            return conversation._replace(messages=[_with_short_ids(message) for message in conversation.messages])
        return conversation

    def _apply(self, conversation: Conversation) -> str:
        # Hermes has a second template for tools, which is chosen by a list of them, even an empty one.
        chooses = isinstance(self._tokenizer.chat_template, dict) and conversation.has_tool_turns
        tools: Any = conversation.tools if conversation.tools or chooses else None
        try:
            with time_limit(MAX_RENDER_S):
                prompt = self._tokenizer.apply_chat_template(
                    conversation.messages, tools, tokenize=False, add_generation_prompt=True, **conversation.variables
                )
        except OutOfTime:
            raise TimeoutError(f"it had not ended after {MAX_RENDER_S} s of CPU time") from None
        return str(prompt)

    def _try(self, conversation: Conversation) -> str:
        try:
            return self._apply(conversation)
        except Exception:
            return ""


def _in_plain_turns(conversation: Conversation) -> list[Message]:
    """For a template that would drop them: tools, results, and calls in the Hermes dialect, as text."""
    messages: list[Message] = []
    for are_results, group in groupby(conversation.messages, lambda message: message["role"] == "tool"):
        if are_results:
            # In words: a model that was not trained on tags around a result tends to copy them.
            results = (f"The function returned: {message['content']}" for message in group)
            messages.append({"role": "user", "content": "\n".join([*results, _AFTER_RESULTS])})
        else:
            messages += (_with_calls_as_text(message, tagged=bool(conversation.tools)) for message in group)
    if conversation.tools:
        first, guide = messages[0], _tool_guide(conversation.tools)
        parts = (first["content"], guide) if first["role"] == "system" else (guide, first["content"])
        messages[0] = first | {"content": "\n\n".join(parts)}
    return messages


def _tool_guide(tools: list[dict[str, Any]]) -> str:
    return "\n".join(
        [
            "You can call these functions:",
            *(_json(tool["function"]) for tool in tools),
            "To call one, write:",
            _call_text('{"name": "its name", "arguments": {"a parameter": "its value"}}'),
        ]
    )


def _with_calls_as_text(message: Message, *, tagged: bool) -> Message:
    """The model tends to copy the tags, so it sees them only if it may call."""
    calls = [
        _call_text(_json(call)) if tagged else f"Let me call {call['name']} with {_json(call['arguments'])}."
        for call in (entry["function"] for entry in message.get("tool_calls", ()))
    ]
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    return plain | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _call_text(call: str) -> str:
    return f"{TOOL_CALL}\n{call}\n{END_TOOL_CALL}"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Llama's template refuses a turn with several calls, so each gets a turn of its own, followed by its result."""
    turns: list[Message] = []
    rest = deque(messages)
    while rest:
        message = rest.popleft()
        if len(message.get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        results: dict[str, list[Message]] = {}
        while rest and rest[0]["role"] == "tool":
            results.setdefault(rest[0]["tool_call_id"], []).append(rest.popleft())
        for call in message["tool_calls"]:
            turns += [message | {"tool_calls": [call]}, *results.pop(call["id"], ())]
            message = {"role": "assistant", "content": ""}
        turns += (result for unasked in results.values() for result in unasked)
    return turns


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates take only ids of nine letters and digits. Baton's are such, but a history may have others."""

    def short(call_id: str) -> str:
        return call_id if _MISTRAL_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message
