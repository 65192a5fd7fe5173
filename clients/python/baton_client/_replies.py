"""What a caller gets back, and how it is read from protos."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Literal

from baton_client._options import Message
from baton_client.v1 import inference_pb2 as pb

FinishReason = Literal["stop", "length", "tool_calls", "unknown"]  # the last is one that only a newer server knows

_FINISH_REASONS: dict[int, FinishReason | None] = {
    pb.FINISH_REASON_UNSPECIFIED: None,
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """The text of a JSON object."""


@dataclass(frozen=True, kw_only=True)
class TopLogprob:
    token_id: int
    token: bytes
    logprob: float


@dataclass(frozen=True, kw_only=True)
class TokenLogprobs:
    token_id: int
    token: bytes
    """UTF-8, which may be part of a character."""
    logprob: float
    top: list[TopLogprob]


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One continuation of the prompt, or in a stream its next part."""

    index: int
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason | None
    """None while the choice goes on."""

    @property
    def message(self) -> Message:
        """The choice as the assistant's turn, to append to the conversation."""
        message = Message(role="assistant", content=self.text)
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [asdict(call) for call in self.tool_calls]
        return message


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


@dataclass(frozen=True, kw_only=True)
class Route:
    """Where a request ran, and where its time went. `baton.v1.Route` describes the fields."""

    prefill_worker: str
    decode_worker: str
    transport: str
    kv_bytes: int
    reason: str
    seed: int
    trace_id: str
    queue_ms: float
    prefill_ms: float
    handoff_ms: float
    decode_ms: float
    attempts: int
    pool: str
    tenant: str


@dataclass(frozen=True, kw_only=True)
class Reply:
    request_id: str
    choices: list[Choice]
    usage: Usage
    route: Route

    @property
    def text(self) -> str:
        """The first choice's."""
        return self.choices[0].text


@dataclass(frozen=True, kw_only=True)
class Model:
    id: str
    max_model_len: int


def read_reply(response: pb.GenerateResponse, choices: Sequence[pb.Choice]) -> Reply:
    return Reply(
        request_id=response.request_id,
        choices=[read_choice(choice) for choice in choices],
        usage=Usage(**{field.name: getattr(response.usage, field.name) for field in fields(Usage)}),
        route=Route(**{field.name: getattr(response.route, field.name) for field in fields(Route)}),
    )


def read_choice(choice: pb.Choice) -> Choice:
    return Choice(
        index=choice.index,
        text=choice.text,
        reasoning=choice.reasoning,
        tool_calls=[ToolCall(id=call.id, name=call.name, arguments=call.arguments) for call in choice.tool_calls],
        token_ids=list(choice.token_ids),
        logprobs=[_read_logprobs(entry) for entry in choice.logprobs],
        finish_reason=_FINISH_REASONS.get(choice.finish_reason, "unknown"),
    )


def read_models(response: pb.ListModelsResponse) -> list[Model]:
    return [Model(id=model.id, max_model_len=model.max_model_len) for model in response.models]


def _read_logprobs(entry: pb.TokenLogprobs) -> TokenLogprobs:
    top = [TopLogprob(token_id=other.token_id, token=other.token, logprob=other.logprob) for other in entry.top]
    return TokenLogprobs(token_id=entry.token_id, token=entry.token, logprob=entry.logprob, top=top)
