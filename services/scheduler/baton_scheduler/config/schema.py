"""What the file may hold. Every scalar arrives as text, and its field says what it is."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

VERSION = "1"

# These names stand in labels, logs and flags.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")]
Text = Annotated[str, Field(min_length=1)]
Tokens = Annotated[int, Field(ge=1, le=2**31 - 1)]
Rate = Annotated[float, Field(ge=0.001, le=1e15)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Terms(Section):
    weight: Annotated[float, Field(ge=0.001, le=1e6)] = 1
    requests_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None
    highest_priority: Annotated[int, Field(ge=-(2**31), le=2**31 - 1)] | None = None
    max_output_tokens: Tokens | None = None
    excess_max_tokens: Literal["refuse", "cut"] = "refuse"


class TenantSection(Terms):
    key_files: Annotated[list[Text], Field(min_length=1)]
    highest_priority: Annotated[int, Field(ge=-(2**31), le=2**31 - 1)] | None = 0


class PoolSection(Section):
    model: Text | None = None
    revision: Text | None = None


class RuleSection(Section):
    pools: Annotated[dict[Name, Annotated[float, Field(ge=0, le=1e6)]], Field(min_length=1)]
    tenants: Annotated[list[Name], Field(min_length=1)] | None = None
    min_prompt_tokens: Tokens | None = None
    max_prompt_tokens: Tokens | None = None
    min_output_tokens: Tokens | None = None
    max_output_tokens: Tokens | None = None
    fall_back: bool = True


class Pooling(Section):
    pools: dict[Name, Annotated[PoolSection, BeforeValidator(lambda value: value or {})]] = {}
    rules: list[RuleSection] = []


class ModelSection(Pooling):
    model: Text
    revision: Text | None = None
    load_format: Literal["safetensors", "dummy"] = "safetensors"
    max_model_len: Annotated[int, Field(ge=2, le=2**31 - 1)] | None = None
    max_input_tokens: Tokens | None = None
    max_output_tokens: Tokens | None = None


class FileSection(Pooling):
    """Its own pools and rules are those of `--model`."""

    version: str
    tenant_defaults: Terms = Terms()
    tenants: dict[Name, TenantSection] = {}
    models: dict[Annotated[str, Field(pattern=r"^[!-~]{1,256}$")], ModelSection] = {}
