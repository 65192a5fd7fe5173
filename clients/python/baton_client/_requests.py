"""A caller's arguments as protos. Only what a proto cannot hold is refused here; the server judges the rest."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message as Proto

from baton_client._errors import InvalidRequestError
from baton_client._options import (
    CallOptions,
    ChatOptions,
    FormatOptions,
    Options,
    Prompt,
    SamplingOptions,
    TokenizeOptions,
)
from baton_client.v1 import inference_pb2 as pb

_TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}
_JSON_FIELDS = {"json_schema", "parameters", "chat_template_kwargs"}  # mappings here, JSON text in the protos


def generate_request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    request, fields = pb.GenerateRequest(), _given(options, Options.__annotations__)
    _set_input(request, prompt, _take(fields, ChatOptions.__annotations__))
    _set(request.sampling, "sampling.", _take(fields, SamplingOptions.__annotations__))
    _set_format(request.response_format, _take(fields, FormatOptions.__annotations__))
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    _set(request, "", fields)
    return request


def tokenize_request(prompt: Prompt, options: TokenizeOptions) -> pb.TokenizeRequest:
    request, fields = pb.TokenizeRequest(), _given(options, TokenizeOptions.__annotations__)
    _set_input(request, prompt, _take(fields, ChatOptions.__annotations__))
    _set(request, "", fields)
    return request


def list_models_request(options: CallOptions) -> pb.ListModelsRequest:
    return pb.ListModelsRequest(**_given(options, CallOptions.__annotations__))


def _given(options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The options that are set and belong in the request. Python does not check keywords against a TypedDict."""
    for name in options:
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}; this call takes {', '.join(known)}")
    return {
        name: value for name, value in options.items() if value is not None and name not in CallOptions.__annotations__
    }


def _take(fields: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: fields.pop(name) for name in names if name in fields}


def _set_input(request: pb.GenerateRequest | pb.TokenizeRequest, prompt: Any, chat_fields: dict[str, Any]) -> None:
    listed = isinstance(prompt, Collection) and not isinstance(prompt, str | bytes | bytearray | Mapping)
    if isinstance(prompt, str):
        _set(request, "", {"prompt": prompt})
    elif listed and isinstance(next(iter(prompt), {}), Mapping):
        _set_chat(request.chat, prompt, chat_fields)
        return
    elif listed and isinstance(request, pb.GenerateRequest):
        _set(request.token_ids, "token_ids.", {"ids": prompt})
    else:
        ids = ", a list of token ids" if isinstance(request, pb.GenerateRequest) else ""
        _refuse("input", f"is of type {type(prompt).__name__}, but must be a string{ids} or a list of messages")
    for name in chat_fields:
        _refuse(f"chat.{name}", "is set, but the input is not a list of messages")


def _set_chat(chat: pb.Chat, messages: Any, fields: dict[str, Any]) -> None:
    chat.SetInParent()
    _add_each(chat.messages, "chat.messages", messages)
    _add_each(chat.tools, "chat.tools", fields.pop("tools", ()))
    match fields.pop("tool_choice", None):
        case None:
            pass
        case str(mode) if mode in _TOOL_MODES:
            chat.tool_choice.mode = _TOOL_MODES[mode]
        case {"name": name, **others} if name and not others:
            _set(chat.tool_choice, "chat.tool_choice.", {"name": name})
        case other:
            _refuse("chat.tool_choice", f"is {other!r}, but must be 'auto', 'none', 'required' or {{'name': ...}}")
    _set(chat, "chat.", fields)


def _set_format(response_format: pb.ResponseFormat, fields: dict[str, Any]) -> None:
    if fields.pop("json_object", False):
        fields["json_object"] = pb.JsonObject()
    if len(fields) > 1:
        _refuse("response_format", f"is given as {' and '.join(fields)}, but only one may be set")
    if "choice" in fields:
        _set(response_format.choice, "response_format.choice.", {"texts": fields["choice"]})
    else:
        _set(response_format, "response_format.", fields)


def _add_each(repeated: Any, path: str, entries: Any) -> None:
    with _blaming(path):
        entries = list(entries)
    for index, entry in enumerate(entries):
        if not isinstance(entry, Mapping):
            _refuse(f"{path}[{index}]", f"is of type {type(entry).__name__}, but must be a dict")
        _set(repeated.add(), f"{path}[{index}].", entry)


def _set(message: Proto, prefix: str, fields: Mapping[str, Any]) -> None:
    """One field at a time, because protobuf's errors do not say which field they are about."""
    known = message.DESCRIPTOR.fields_by_name
    for name, value in fields.items():
        path = f"{prefix}{name}"
        if value is None:
            continue
        if name not in known:
            _refuse(path, f"is not a field; there are {', '.join(known)}")
        if known[name].is_repeated and isinstance(value, str):
            _refuse(path, "is a string, but must be a list")
        if name in _JSON_FIELDS and not isinstance(value, Mapping):
            _refuse(path, f"is of type {type(value).__name__}, but must be a dict")
        with _blaming(path):
            if name in _JSON_FIELDS:
                value = json.dumps(dict(value), ensure_ascii=False, allow_nan=False)
            message.MergeFrom(type(message)(**{name: value}))


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError, AttributeError, RecursionError) as error:
        _refuse(field, f"cannot be sent: {error}")


def _refuse(field: str, problem: str) -> NoReturn:
    code = grpc.StatusCode.INVALID_ARGUMENT
    raise InvalidRequestError(f"{field} {problem}", code, reason="INVALID_REQUEST", field=field) from None
