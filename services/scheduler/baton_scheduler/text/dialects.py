"""How the families of models write tool calls and reasoning. In the examples, ARGUMENTS is a JSON object."""

from enum import Enum, auto

THINK, END_THINK = "<think>", "</think>"
TOOL_CALL, END_TOOL_CALL = "<tool_call>", "</tool_call>"
TOOL_RESPONSE, END_TOOL_RESPONSE = "<tool_response>", "</tool_response>"
PYTHON_TAG = "<|python_tag|>"
TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"

# A model may write these as one token each, even a control token, or spell them out. In a reply they are always text.
MARKERS = (THINK, END_THINK, TOOL_CALL, END_TOOL_CALL, PYTHON_TAG, TOOL_CALLS, CALL_ID, ARGS)


class Dialect(Enum):
    HERMES = auto()  # <tool_call>{"name": "f", "arguments": ARGUMENTS}</tool_call>; also Qwen's
    LLAMA = auto()  # {"name": "f", "parameters": ARGUMENTS}, first in the turn or after <|python_tag|>; joined by ;
    MISTRAL_LIST = auto()  # [TOOL_CALLS][{"name": "f", "arguments": ARGUMENTS}, ...]
    MISTRAL_NAMED = auto()  # [TOOL_CALLS]f[ARGS]ARGUMENTS, perhaps with [CALL_ID] and an id after the name

    @property
    def opener(self) -> str:
        return {Dialect.HERMES: TOOL_CALL, Dialect.LLAMA: PYTHON_TAG}.get(self, TOOL_CALLS)

    @property
    def arguments_key(self) -> str:
        return "parameters" if self is Dialect.LLAMA else "arguments"


class Thinking(Enum):
    """Whether a turn begins with reasoning."""

    NO = auto()
    MAYBE = auto()  # if the model writes <think>
    BEGUN = auto()  # the prompt ends with <think>
