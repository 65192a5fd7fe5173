"""Reads how a checkpoint asks to be sampled, from its generation_config.json."""

from pathlib import Path
from typing import Any, NamedTuple

from baton.core.request import Sampling
from baton.errors import StartError
from baton.models.files import read_json
from baton_scheduler.asked import AskedSampling
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.validation import check_sampling

DEFAULT_MAX_TOKENS = 1024

_FRACTIONS = ("temperature", "top_p", "min_p", "repetition_penalty")


class Generation(NamedTuple):
    sampling: Sampling
    max_tokens: int
    end_token_ids: set[int]  # those of config.json too


def read_generation(folder: Path, vocab_size: int) -> Generation:
    """Raises StartError for a value that would otherwise be passed over."""
    config, generation = _File(folder / "config.json"), _File(folder / "generation_config.json")
    options: dict[str, Any] = {name: generation.number(name) for name in _FRACTIONS}
    options["top_k"] = generation.integer("top_k")
    if generation.flag("do_sample") is False:
        options["temperature"] = 0.0
    try:
        sampling = check_sampling(AskedSampling(**options), None, Sampling(), vocab_size)
    except InvalidRequest as error:
        raise generation.refusal(error.field.removeprefix("sampling."), error.problem) from None
    max_tokens = generation.integer("max_new_tokens")
    if max_tokens is not None and max_tokens < 1:
        raise generation.refusal("max_new_tokens", f"is {max_tokens}, but must be at least 1")
    end_token_ids = {*config.integers("eos_token_id"), *generation.integers("eos_token_id")}
    return Generation(sampling, max_tokens or DEFAULT_MAX_TOKENS, end_token_ids)


class _File:
    """Gives the fields of a JSON file by their type. None is a field, or a file, that is missing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fields = read_json(path) if path.exists() else {}

    def flag(self, name: str) -> bool | None:
        value = self._fields.get(name)
        if value is None or isinstance(value, bool):
            return value
        raise self._mistyped(name, "true or false")

    def number(self, name: str) -> float | None:
        value = self._fields.get(name)
        if value is None or type(value) in (int, float):
            return value
        raise self._mistyped(name, "a number")

    def integer(self, name: str) -> int | None:
        value = self._fields.get(name)
        if value is None:
            return None
        if _is_whole(value):
            return int(value)
        raise self._mistyped(name, "a whole number")

    def integers(self, name: str) -> list[int]:
        value = self._fields.get(name)
        if value is None:
            return []
        values = value if isinstance(value, list) else [value]
        if all(map(_is_whole, values)):
            return list(map(int, values))
        raise self._mistyped(name, "a whole number or a list of them")

    def refusal(self, name: str, problem: str) -> StartError:
        return StartError(f"In {self._path}, {name} {problem}; correct it.")

    def _mistyped(self, name: str, kind: str) -> StartError:
        return self.refusal(name, f"is {self._fields[name]!r:.60}, but must be {kind}")


def _is_whole(value: object) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())
