"""Checks the names and types in a JSON object. Values are the shared validator's to check."""

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from baton_scheduler.errors import InvalidRequest

T = TypeVar("T")


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Whole = Annotated[int, BeforeValidator(_whole)]  # some encoders write every number with a fraction
Items = Annotated[list[T], Field(fail_fast=True)]  # a million wrong entries make one error

_PROBLEMS = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "a string",
    "string_unicode": "valid Unicode",
    "list_type": "an array",
    "dict_type": "an object",
    "model_type": "an object",
}


class WireObject(BaseModel):
    """`null` is unset. A key that is neither a field nor listed below is refused, as it may be meant to have effect."""

    model_config = ConfigDict(strict=True, frozen=True)

    ignored: ClassVar[frozenset[str]] = frozenset()  # keys that cannot change the answer
    neutral: ClassVar[Mapping[str, object]] = {}  # options that Baton lacks, and the value at which each does nothing
    instead: ClassVar[Mapping[str, str]] = {}  # options that Baton has under another name
    takes_notes: ClassVar[bool] = False  # other keys are the caller's own notes

    @classmethod
    def read(cls, value: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise _explain(error.errors(include_url=False)[0]) from None

    @model_validator(mode="before")
    @classmethod
    def _keep_fields(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        fields, kept = _keys_of(cls), {}
        for key, value in given.items():
            if value is None or key in cls.ignored:
                continue
            if key in fields:
                kept[key] = value
            elif key in cls.neutral and value == cls.neutral[key]:
                continue
            elif key in cls.instead:
                raise refusal(f"is not an option that Baton has; use {cls.instead[key]}", key)
            elif key in cls.neutral:
                raise refusal(f"is {shown(value)}, but Baton supports only {json.dumps(cls.neutral[key])}", key)
            elif not cls.takes_notes:
                raise refusal("is not an option that Baton has; leave it out", key)
        return kept


@cache
def _keys_of(kind: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


def refusal(problem: str, *steps: str | int) -> PydanticCustomError:
    """For a validator to raise, about its own value or the one that `steps` lead to."""
    return PydanticCustomError("refusal", "refused", {"problem": problem, "steps": steps})


def shown(value: object) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "an array"
    text = json.dumps(value[:60] if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _explain(error: ErrorDetails) -> InvalidRequest:
    context = error.get("ctx", {})
    name = "".join(map(_step_name, (*error["loc"], *context.get("steps", ())))).removeprefix(".")
    match error["type"]:
        case "refusal":
            problem = context["problem"]
        case "missing":
            problem = "is required"
        case "too_long":
            problem = f"has {len(error['input'])} entries, but at most {context['max_length']} are allowed"
        case "literal_error":
            problem = f"is {shown(error['input'])}, but must be {context['expected']}"
        case kind:
            problem = f"is {shown(error['input'])}, but must be {_PROBLEMS.get(kind, 'of another type')}"
    return InvalidRequest(name or "body", problem)


def _step_name(step: str | int) -> str:
    """The name goes into logs and spans, and an unknown key may be any text."""
    return f".{step}" if isinstance(step, str) and re.fullmatch(r"[\w-]{1,60}", step, re.ASCII) else f"[{shown(step)}]"
