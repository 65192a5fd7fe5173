"""Reads a reply that comes as OpenAI's server-sent events."""

from contextlib import suppress
from typing import Any

import msgspec

from baton_bench.clients.interface import CallError
from baton_bench.clients.reception import Reception, Route, Usage

_MOST_LINE_BYTES = 16 * 2**20


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    route: Any = None  # Baton's; another server may mean something else by it
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class EventReader:
    """A reply is whole once its choice has a `finish_reason`. `[DONE]` says nothing: it follows errors too."""

    def __init__(self, reception: Reception) -> None:
        self._reception = reception
        self._unread = b""
        self._usage: _Usage | None = None
        self._finished = False

    def feed(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        if len(self._unread) > _MOST_LINE_BYTES:
            raise CallError("other", "the reply is not a stream of events")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) not in (b"[DONE]", b""):
                self._read(event)

    def end(self) -> None:
        self.feed(b"\n")
        if not self._finished:
            raise CallError("other", "the stream ended without a finish_reason")
        if usage := self._usage:
            cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
            self._reception.usage = Usage(usage.prompt_tokens, usage.completion_tokens, cached_tokens)
            if not self._reception.times:  # its tokens had no text
                self._reception.add("", usage.completion_tokens)

    def _read(self, event: bytes) -> None:
        try:
            chunk = _decode_chunk(event)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise CallError("other", f"the stream has an event that cannot be read: {error}") from None
        if chunk.error:
            raise CallError("other", f"the stream failed: {error_text(event)}")
        self._usage = chunk.usage or self._usage
        for choice in chunk.choices or ():
            text = choice.text or ""
            if delta := choice.delta:
                text = (delta.reasoning or delta.reasoning_content or "") + (delta.content or "")
            self._reception.add(text, chunk.usage.completion_tokens if chunk.usage else None)
            if choice.finish_reason in ("abort", "error"):
                raise CallError("other", f"the stream ended with the finish_reason {choice.finish_reason}")
            self._finished = self._finished or bool(choice.finish_reason)
        if chunk.route:
            with suppress(msgspec.ValidationError):
                self._reception.route = msgspec.convert(chunk.route, Route)


def error_text(body: bytes) -> str:
    """The message of an error in OpenAI's shape, or else all of it."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        match msgspec.json.decode(body):
            case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
                return message
    return body.decode(errors="replace")
