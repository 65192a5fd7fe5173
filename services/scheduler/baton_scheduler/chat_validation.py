"""Checks a chat, and gives it the shape that chat templates expect."""

import re
from dataclasses import dataclass
from typing import Any

from baton_scheduler.asked import AskedChat, AskedMessage, AskedTool, NamedTool
from baton_scheduler.checks import Allowance, check_count
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.limits import MAX_MESSAGES, MAX_NAME_CHARS, MAX_SCHEMA_CHARS, MAX_TOOL_CALLS, MAX_TOOLS
from baton_scheduler.text.template import Conversation

ROLES = ("system", "developer", "user", "assistant", "tool")

_TOOL_NAME = re.compile(rf"[A-Za-z0-9_.:-]{{1,{MAX_NAME_CHARS}}}")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    field: str
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool


@dataclass(frozen=True)
class ToolUse:
    """What the turn may call."""

    tools: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True


def check_chat(chat: AskedChat, allowance: Allowance) -> tuple[Conversation, ToolUse]:
    if not chat.messages:
        raise InvalidRequest("chat.messages", "is empty, but must have at least one message")
    check_count("chat.messages", len(chat.messages), MAX_MESSAGES)
    tools = _check_tools(chat, allowance)
    use = _check_tool_choice(chat, tools)

    messages, calls = [], 0
    for index, message in enumerate(chat.messages):
        calls += len(message.tool_calls)
        if calls > MAX_TOOL_CALLS:
            raise InvalidRequest("chat.messages", f"have more than the {MAX_TOOL_CALLS} tool calls that are allowed")
        messages.append(_check_message(f"chat.messages[{index}]", message, allowance))
    variables = allowance.json_object("chat.chat_template_kwargs", chat.chat_template_kwargs or {})
    # A model that is shown tools calls them, so under `none` it sees none.
    shown = [_describe(tool) for tool in tools] if use.tools else []
    return Conversation(messages, shown, variables), use


def _check_message(name: str, message: AskedMessage, allowance: Allowance) -> dict[str, Any]:
    """Keys without a value are left out, as templates ask whether a key is there."""
    role = message.role
    if role not in ROLES:
        raise InvalidRequest(f"{name}.role", f"is {role[:40]!r}, but must be one of {', '.join(ROLES)}")
    for key, owner in (("tool_calls", "assistant"), ("reasoning", "assistant"), ("tool_call_id", "tool")):
        if getattr(message, key) and role != owner:
            raise InvalidRequest(f"{name}.{key}", f"is for the role {owner}, but this message's is {role}")
    if role == "tool" and not message.tool_call_id:
        raise InvalidRequest(f"{name}.tool_call_id", "is missing, but a tool's result must name its call")

    checked: dict[str, Any] = {
        "role": "system" if role == "developer" else role,
        "content": allowance.text(f"{name}.content", message.content),
    }
    for key, template_key in (("name", "name"), ("tool_call_id", "tool_call_id"), ("reasoning", "reasoning_content")):
        if text := getattr(message, key):
            checked[template_key] = allowance.text(f"{name}.{key}", text)
    for index, call in enumerate(message.tool_calls):
        field = f"{name}.tool_calls[{index}]"
        if not (call.id and call.name):
            raise InvalidRequest(f"{field}.{'name' if call.id else 'id'}", "is missing")
        function = {
            "name": allowance.text(f"{field}.name", call.name),
            "arguments": allowance.json_object(f"{field}.arguments", call.arguments or {}),
        }
        call_id = allowance.text(f"{field}.id", call.id)
        checked.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
    return checked


def _check_tools(chat: AskedChat, allowance: Allowance) -> tuple[Tool, ...]:
    check_count("chat.tools", len(chat.tools), MAX_TOOLS)
    share = Allowance("chat.tools", MAX_SCHEMA_CHARS)
    tools: dict[str, Tool] = {}
    for index, asked in enumerate(chat.tools):
        tool = _check_tool(f"chat.tools[{index}]", asked, share)
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidRequest(f"{tool.field}.name", f"is {tool.name!r}, and so is an earlier tool's")
    allowance.spend(share.chars)
    allowance.values += share.values
    return tuple(tools.values())


def _check_tool(name: str, tool: AskedTool, allowance: Allowance) -> Tool:
    if not _TOOL_NAME.fullmatch(tool.name):
        problem = f"is {tool.name[:40]!r}, but must be 1 to {MAX_NAME_CHARS} letters, digits or any of _-.:"
        raise InvalidRequest(f"{name}.name", problem)
    description = allowance.text(f"{name}.description", tool.description)
    parameters = allowance.json_object(f"{name}.parameters", tool.parameters or {}) or _NO_PARAMETERS
    if parameters.get("type", "object") != "object":
        raise InvalidRequest(f"{name}.parameters", 'must describe an object, with "type": "object"')
    return Tool(name, tool.name, description, parameters, tool.strict)


def _check_tool_choice(chat: AskedChat, tools: tuple[Tool, ...]) -> ToolUse:
    match chat.tool_choice:
        case NamedTool(name):
            if named := tuple(tool for tool in tools if tool.name == name):
                return ToolUse(named, required=True, parallel=False)
            raise InvalidRequest("chat.tool_choice", f"names {name[:MAX_NAME_CHARS]!r}, which is not among the tools")
        case "required" if not tools:
            raise InvalidRequest("chat.tool_choice", "requires a call, but there are no tools")
        case "none":
            return ToolUse()
    return ToolUse(tools, required=chat.tool_choice == "required", parallel=chat.parallel_tool_calls)


def _describe(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}
