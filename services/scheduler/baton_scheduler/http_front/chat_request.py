"""The body of /v1/chat/completions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import BeforeValidator, Field, model_validator

from baton_scheduler.asked import AskedCall, AskedChat, AskedInput, AskedMessage, AskedTool, NamedTool, ToolMode
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.http_front.options import Call, Object, ObjectOrText, Options
from baton_scheduler.http_front.wire import Items, Whole, WireObject, refusal, shown
from baton_scheduler.limits import MAX_MESSAGES, MAX_TOOL_CALLS, MAX_TOOLS


class OfFunction(WireObject):
    """Says that the type is wrong before it says that the keys of another type are unknown."""

    type: Literal["function"] = "function"

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("type") not in (None, "function"):
            raise refusal(f'is {shown(given["type"])}, but Baton supports only "function"', "type")
        return given


class CalledFunction(WireObject):
    ignored = frozenset({"parsed_arguments"})  # OpenAI's client adds it to the calls that it returns

    name: str
    arguments: ObjectOrText = ""


class ToolCall(OfFunction):
    takes_notes = True

    id: str = ""
    function: CalledFunction


class Function(WireObject):
    name: str
    description: str = ""
    parameters: Object | None = None
    strict: bool = False


class Tool(OfFunction):
    ignored = frozenset({"cache_control", "prompt_cache_breakpoint"})  # every prefix is cached anyway

    function: Function


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = []
    for index, part in enumerate(content):
        match part:
            case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise refusal(f"is a part of the type {shown(kind)}, but Baton's models read only text", index)
            case _:
                raise refusal('must have the type "text", and a string as its text', index)
    return "\n".join(texts)


class Message(WireObject):
    """Frameworks keep ids and much else in the messages that they send back, and OpenAI passes over them."""

    takes_notes = True
    neutral: ClassVar[Mapping[str, object]] = {
        "audio": None,
        "images": [],
        "tools": [],
        "prefix": False,
        "partial": False,
    }
    instead: ClassVar = {"function_call": "tool_calls"}

    role: str
    content: Annotated[str, BeforeValidator(_joined)] | None = None
    refusal: str = ""
    name: str = ""
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise refusal("is required", "content")
        return self

    def asked(self) -> AskedMessage:
        return AskedMessage(
            role=self.role,
            content=self.content or self.refusal,
            tool_calls=[AskedCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls],
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning or self.reasoning_content,
            name=self.name,
        )


def _count_calls(messages: object) -> object:
    """Before any of them is read."""
    if isinstance(messages, list):
        lists = (message.get("tool_calls") for message in messages if isinstance(message, dict))
        if (count := sum(len(calls) for calls in lists if isinstance(calls, list))) > MAX_TOOL_CALLS:
            raise refusal(f"has {count} tool calls, but at most {MAX_TOOL_CALLS} are allowed")
    return messages


class ChatRequest(Options):
    neutral: ClassVar = {
        **Options.neutral,
        "modalities": ["text"],
        "verbosity": "medium",
        "functions": [],
        "add_generation_prompt": True,
        "add_special_tokens": False,
        "continue_final_message": False,
        "include_reasoning": True,
    }
    instead: ClassVar = {
        **Options.instead,
        "functions": "tools",
        "function_call": "tool_choice",
        "reasoning_effort": "chat_template_kwargs, such as enable_thinking for Qwen3",
    }

    messages: Annotated[Items[Message], Field(max_length=MAX_MESSAGES), BeforeValidator(_count_calls)]
    max_completion_tokens: Whole | None = None
    logprobs: bool = False
    top_logprobs: Whole = 0
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Object | None = None


def translate_chat(body: dict[str, Any]) -> Call:
    request = ChatRequest.read(body)
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequest("top_logprobs", "needs logprobs to be true")
    functions = [tool.function for tool in request.tools]
    chat = AskedChat(
        messages=[message.asked() for message in request.messages],
        tools=[AskedTool(each.name, each.description, each.parameters, each.strict) for each in functions],
        tool_choice=_tool_choice(request.tool_choice),
        parallel_tool_calls=request.parallel_tool_calls,
        chat_template_kwargs=request.chat_template_kwargs,
    )
    names, max_tokens = {"chat": "messages", "logprobs": "top_logprobs"}, request.max_tokens
    if request.max_completion_tokens is not None:
        names["max_tokens"], max_tokens = "max_completion_tokens", request.max_completion_tokens
    logprobs = request.top_logprobs if request.logprobs else None
    return request.call_with([(AskedInput(request.model, chat=chat), names)], max_tokens, logprobs)


def _tool_choice(given: Any) -> ToolMode | NamedTool:
    match given:
        case "auto" | "none" | "required":
            return cast(ToolMode, given)
        case {"type": "function", "function": {"name": str(name)}}:
            return NamedTool(name)
    allowed = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    raise InvalidRequest("tool_choice", f"is {shown(given)}, but must be {allowed}")
