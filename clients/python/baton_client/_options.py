"""What a caller passes in. All of it is plain data, and None is unset."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Required, TypedDict


class Message(TypedDict, total=False):
    """One turn of a conversation. `Choice.message` gives the assistant's."""

    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: str | None
    tool_calls: Sequence[Mapping[str, str]] | None
    """The `id`, `name` and `arguments` of each call that an assistant's turn made."""
    tool_call_id: str | None
    """The call whose result a `tool` message holds."""
    reasoning: str | None
    name: str | None


class Tool(TypedDict, total=False):
    """A function that the model may call."""

    name: Required[str]
    description: str | None
    parameters: Mapping[str, Any] | None
    """The JSON Schema of its arguments."""
    strict: bool | None
    """Hold its calls to `parameters` even where the model is free not to call it."""


class NamedTool(TypedDict):
    name: str


Prompt = str | Sequence[int] | Sequence[Message]


class CallOptions(TypedDict, total=False):
    timeout: float | None
    """Seconds for the whole call, with its retries and all of its stream. Unset: the client's."""
    metadata: Mapping[str, str] | None
    """More gRPC metadata, such as `x-request-id`."""


class ChatOptions(TypedDict, total=False):
    tools: Sequence[Tool] | None
    tool_choice: Literal["auto", "none", "required"] | NamedTool | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class TokenizeOptions(CallOptions, ChatOptions, total=False):
    model: str | None


class SamplingOptions(TypedDict, total=False):
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None


class FormatOptions(TypedDict, total=False):
    """At most one may be set."""

    json_object: bool | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    choice: Sequence[str] | None


class Options(TokenizeOptions, SamplingOptions, FormatOptions, total=False):
    """The keywords of `generate` and `stream`. Each means what the field of that name in `baton.v1` does."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    n: int | None
    logprobs: int | None
    priority: int | None
