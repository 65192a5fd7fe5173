"""What a completion and a chat request have in common, and what either becomes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from baton.core.request import MAX_CHOICES
from baton_scheduler.asked import Asked, AskedFormat, AskedInput, AskedProgress, AskedResume, AskedSampling
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.http_front.wire import Items, Whole, WireObject, refusal, shown
from baton_scheduler.limits import MAX_LISTED_TOKENS


@dataclass(frozen=True)
class Prompt:
    asked: Asked
    parameters: Mapping[str, str]  # what the caller calls the validator's fields, where that is another name

    def renamed(self, error: InvalidRequest) -> InvalidRequest:
        field = re.sub(r"^(chat\.(?:tools|.*tool_calls)\[\d+\])\.(?!id\b)", r"\1.function.", error.field)
        head = field.partition("[")[0]
        if head in self.parameters:
            field = self.parameters[head] + field.removeprefix(head)
        return type(error)(re.sub(r"^(chat|sampling)\.", "", field), error.problem)


@dataclass(frozen=True)
class Call:
    """An HTTP request in the validator's terms."""

    prompts: Sequence[Prompt]
    stream: bool
    final_usage: bool
    running_usage: bool
    token_ids: bool


def _object_or_text(value: object) -> object:
    if not isinstance(value, dict | str):
        raise refusal(f"is {shown(value)}, but must be an object, or its JSON text")
    return value


def _listed(value: object) -> object:
    return [] if value == "" else [value] if isinstance(value, str) else value


def _bias_by_id(value: object) -> object:
    if not isinstance(value, dict):
        return value
    if len(value) > MAX_LISTED_TOKENS:
        raise refusal(f"has {len(value)} entries, but at most {MAX_LISTED_TOKENS} are allowed")
    for key in value:
        if not re.fullmatch(r"-?[0-9]{1,20}", key):
            raise refusal(f"has the key {shown(key)}, but its keys must be token ids")
    return {int(key): bias for key, bias in value.items() if bias is not None}


ObjectOrText = Annotated[Any, BeforeValidator(_object_or_text)]
Object = dict[Any, Any]


class StreamOptions(WireObject):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(WireObject):
    ignored = frozenset({"name", "description", "strict"})  # a schema always holds

    # The field's own name would hide a method of pydantic's.
    definition: Object = Field(alias="schema")


class ResponseFormat(WireObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(WireObject):
    """vLLM's way of asking for a format."""

    neutral: ClassVar = {"disable_any_whitespace": False, "disable_additional_properties": False}

    json_schema: ObjectOrText = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None


class ResumedChoice(WireObject):
    index: Whole = 0
    token_ids: Items[int]
    text_bytes: Whole | None = None


class Resume(WireObject):
    choices: Annotated[Items[ResumedChoice], Field(max_length=MAX_CHOICES)] = Field(default_factory=list)
    system_fingerprint: str = ""

    def asked(self) -> AskedResume:
        choices = [AskedProgress(each.index, each.token_ids, each.text_bytes) for each in self.choices]
        return AskedResume(choices, self.system_fingerprint)


class Options(WireObject):
    ignored = frozenset(
        {
            *("user", "safety_identifier", "metadata", "store", "service_tier", "request_id"),
            "prediction",  # a hint for speed
            *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        }
    )
    neutral: ClassVar[Mapping[str, object]] = {
        "echo": False,
        # vLLM's, which clients that were written for it send at their defaults.
        "use_beam_search": False,
        "length_penalty": 1,
        "min_tokens": 0,
        "bad_words": [],
        "include_stop_str_in_output": False,
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
        "return_tokens_as_token_ids": False,
    }
    instead: ClassVar[Mapping[str, str]] = {
        f"guided_{kind}": f"structured_outputs.{kind}" for kind in ("json", "regex", "choice")
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Whole | None = None
    n: Whole | None = None
    best_of: Whole | None = None
    stop: Annotated[Items[str], BeforeValidator(_listed)] = Field(default_factory=list)
    stop_token_ids: Items[int] = Field(default_factory=list)
    ignore_eos: bool = False
    priority: Whole | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    return_token_ids: bool = False
    resume: Resume | None = None

    temperature: float | None = None
    top_p: float | None = None
    top_k: Whole | None = None
    min_p: float | None = None
    seed: Whole | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_bias_by_id)] = Field(default_factory=dict)

    def call_with(
        self, inputs: Sequence[tuple[AskedInput, Mapping[str, str]]], max_tokens: int | None, logprobs: int | None
    ) -> Call:
        """Each input comes with the parameters' names that are its route's own."""
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequest("best_of", f"is {self.best_of}, but Baton returns every choice; ask for n of them")
        if self.resume and len(inputs) > 1:
            raise InvalidRequest("resume", "cannot be used with a list of prompts; resume each in a request of its own")
        response_format, format_names = self._format()
        shared: dict[str, Any] = {
            "sampling": self._sampling(),
            "max_tokens": max_tokens,
            "stop": self.stop,
            "stop_token_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
            "n": self.n,
            "logprobs": logprobs,
            "priority": self.priority,
            "response_format": response_format,
            "resume": self.resume.asked() if self.resume else None,
        }
        prompts = [Prompt(Asked(input, **shared), {**format_names, **names}) for input, names in inputs]
        usage = self.stream_options
        running_usage = usage.include_usage and usage.continuous_usage_stats
        return Call(prompts, self.stream, usage.include_usage, running_usage, self.return_token_ids)

    def _sampling(self) -> AskedSampling:
        seed = None if self.seed == -1 else self.seed  # as in vLLM
        if seed is not None and -(2**63) <= seed < 0:  # OpenAI's seeds are signed
            seed += 2**64
        return AskedSampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
        )

    def _format(self) -> tuple[AskedFormat, Mapping[str, str]]:
        kind, named, outputs = self.response_format.type, self.response_format.json_schema, self.structured_outputs
        if (kind == "json_schema") != (named is not None):
            problem = "is required" if named is None else f"is given, but the type is {kind!r} and not 'json_schema'"
            raise InvalidRequest("response_format.json_schema", problem)
        other = AskedFormat(outputs.json_object, outputs.json_schema, outputs.regex, outputs.choice)
        if other == AskedFormat():
            schema = named.definition if named else None
            names = {"response_format.json_schema": "response_format.json_schema.schema"}
            return AskedFormat(json_object=kind == "json_object", json_schema=schema), names
        if kind != "text":
            raise InvalidRequest("structured_outputs", "cannot be combined with response_format; give one of them")
        return other, {
            "response_format": "structured_outputs",
            "response_format.json_schema": "structured_outputs.json",
            "response_format.regex": "structured_outputs.regex",
            "response_format.choice": "structured_outputs.choice",
        }
