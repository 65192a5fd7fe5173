"""The messages of `baton.v1`, to and from the scheduler's own types."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

from baton.core.request import Finish
from baton_client.v1 import inference_pb2 as pb
from baton_scheduler.asked import (
    Asked,
    AskedCall,
    AskedChat,
    AskedFormat,
    AskedInput,
    AskedMessage,
    AskedProgress,
    AskedResume,
    AskedSampling,
    AskedTool,
    NamedTool,
    ToolMode,
)
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.journal import Journal
from baton_scheduler.reply import Delta
from baton_scheduler.validation import ServedModel

_FINISH_REASONS = {
    Finish.STOP: pb.FINISH_REASON_STOP,
    Finish.LENGTH: pb.FINISH_REASON_LENGTH,
    Finish.TOOL_CALLS: pb.FINISH_REASON_TOOL_CALLS,
}
_TOOL_MODES: dict[int, ToolMode] = {
    pb.TOOL_MODE_UNSPECIFIED: "auto",
    pb.TOOL_MODE_AUTO: "auto",
    pb.TOOL_MODE_NONE: "none",
    pb.TOOL_MODE_REQUIRED: "required",
}

T = TypeVar("T")


class _Converted(Sequence[T]):
    """Converts an item as it is read, which the validator does off the event loop, and after it has counted them."""

    def __init__(self, items: Sequence[Any], convert: Callable[[Any], T]) -> None:
        self._items, self._convert = items, convert

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> T:  # type: ignore[override]
        return self._convert(self._items[index])


def asked_input(request: pb.GenerateRequest | pb.TokenizeRequest) -> AskedInput:
    kind = request.WhichOneof("input")
    return AskedInput(
        model=request.model,
        prompt=request.prompt if kind == "prompt" else None,
        token_ids=request.token_ids.ids if isinstance(request, pb.GenerateRequest) and kind == "token_ids" else None,
        chat=_chat(request.chat) if kind == "chat" else None,
    )


def asked(request: pb.GenerateRequest) -> Asked:
    return Asked(
        input=asked_input(request),
        sampling=AskedSampling(**{field.name: value for field, value in request.sampling.ListFields()}),
        max_tokens=request.max_tokens if request.HasField("max_tokens") else None,
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
        ignore_eos=request.ignore_eos,
        n=request.n if request.HasField("n") else None,
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        priority=request.priority,
        response_format=_format(request.response_format),
        resume=_resume(request.resume) if request.HasField("resume") else None,
    )


def _resume(message: pb.Resume) -> AskedResume:
    def progress(choice: pb.ResumedChoice) -> AskedProgress:
        return AskedProgress(
            choice.index, choice.token_ids, choice.text_bytes if choice.HasField("text_bytes") else None
        )

    return AskedResume(_Converted(message.choices, progress), message.system_fingerprint)


def _format(message: pb.ResponseFormat) -> AskedFormat:
    kind = message.WhichOneof("format")
    return AskedFormat(
        json_object=kind == "json_object",
        json_schema=message.json_schema if kind == "json_schema" else None,
        regex=message.regex if kind == "regex" else None,
        choice=message.choice.texts if kind == "choice" else None,
    )


def _chat(chat: pb.Chat) -> AskedChat:
    return AskedChat(
        messages=_Converted(chat.messages, _message),
        tools=_Converted(chat.tools, lambda tool: AskedTool(tool.name, tool.description, tool.parameters, tool.strict)),
        tool_choice=_tool_choice(chat.tool_choice),
        parallel_tool_calls=chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        chat_template_kwargs=chat.chat_template_kwargs,
    )


def _message(message: pb.ChatMessage) -> AskedMessage:
    calls = _Converted(message.tool_calls, lambda call: AskedCall(call.id, call.name, call.arguments))
    return AskedMessage(message.role, message.content, calls, message.tool_call_id, message.reasoning, message.name)


def _tool_choice(choice: pb.ToolChoice) -> ToolMode | NamedTool:
    if choice.HasField("name"):
        return NamedTool(choice.name)
    if choice.mode not in _TOOL_MODES:
        raise InvalidRequest("chat.tool_choice.mode", f"is {choice.mode}, which is no ToolMode that this server knows")
    return _TOOL_MODES[choice.mode]


def extend(choice: pb.Choice, delta: Delta, model: ServedModel) -> None:
    choice.index = delta.index
    choice.text += "".join(delta.texts)
    if delta.reasoning:
        choice.reasoning += delta.reasoning
    for call in delta.calls:
        choice.tool_calls.add(id=call.id, name=call.name, arguments=call.arguments)
    for token in delta.tokens:
        choice.token_ids.append(token.id)
        if token.logprob is not None:
            top = choice.logprobs.add(token_id=token.id, logprob=token.logprob, token=model.token_label(token.id)).top
            for token_id, logprob in token.top:
                top.add(token_id=token_id, logprob=logprob, token=model.token_label(token_id))
    if delta.finish:
        choice.finish_reason = _FINISH_REASONS[delta.finish]


def conclude(response: pb.GenerateResponse, journal: Journal) -> None:
    response.usage.CopyFrom(pb.Usage(**asdict(journal.usage)))
    assert journal.account.request
    response.usage.output_tokens += journal.account.request.resumed_tokens
    response.route.CopyFrom(pb.Route(**asdict(journal.route)))
