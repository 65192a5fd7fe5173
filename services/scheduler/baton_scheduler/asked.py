"""What a front was asked, unchecked and in no front's own terms. None is unset.

Sizes are checked before contents, so a front may pass its own containers without copying them. The names of the fields,
and so those in errors, are the ones in `baton.v1`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

JsonObject = str | Mapping[str, Any]  # as text, or parsed already
ToolMode = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class AskedCall:
    id: str
    name: str
    arguments: JsonObject


@dataclass(frozen=True)
class AskedMessage:
    role: str
    content: str = ""
    tool_calls: Sequence[AskedCall] = ()
    tool_call_id: str = ""
    reasoning: str = ""
    name: str = ""


@dataclass(frozen=True)
class AskedTool:
    name: str
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False


@dataclass(frozen=True)
class NamedTool:
    name: str


@dataclass(frozen=True)
class AskedChat:
    messages: Sequence[AskedMessage]
    tools: Sequence[AskedTool] = ()
    tool_choice: ToolMode | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject | None = None


@dataclass(frozen=True)
class AskedInput:
    model: str | None = None
    prompt: str | None = None
    token_ids: Sequence[int] | None = None
    chat: AskedChat | None = None


@dataclass(frozen=True)
class AskedFormat:
    """At most one is set."""

    json_object: bool = False
    json_schema: JsonObject | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None


@dataclass(frozen=True)
class AskedSampling:
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class AskedProgress:
    index: int
    token_ids: Sequence[int]
    text_bytes: int | None = None


@dataclass(frozen=True)
class AskedResume:
    choices: Sequence[AskedProgress] = ()
    system_fingerprint: str = ""


@dataclass(frozen=True)
class Asked:
    input: AskedInput
    sampling: AskedSampling = AskedSampling()
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    n: int | None = None
    logprobs: int | None = None
    priority: int | None = None
    response_format: AskedFormat = AskedFormat()
    resume: AskedResume | None = None
