"""From YAML to checked sections, with errors that name the file, the line and the key.

No error quotes a value: it may be an API key that was put in the wrong place.
"""

import difflib
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from baton.errors import StartError
from baton_scheduler.config import schema
from baton_scheduler.config.files import Files, UnreadableFile

MAX_DEPTH = 16

Key = tuple[str | int, ...]

_KEYS = {name for kind in (schema.FileSection, schema.TenantSection, schema.ModelSection) for name in kind.model_fields}
_KEYS |= set(schema.RuleSection.model_fields)

_PROBLEMS = {
    "missing": "is required",
    "too_short": "must have at least one entry",
    "string_too_short": "must not be empty",
    "literal_error": "must be {expected}",
    "greater_than_equal": "must be at least {ge}",
    "less_than_equal": "must be at most {le}",
    "string_pattern_mismatch": "must be a name that matches {pattern}",
    "finite_number": "must be a finite number",
}
_KINDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "string": "text", "list": "a list"}


class ConfigError(StartError):
    pass


class Document:
    def __init__(self, path: Path, files: Files) -> None:
        self.path = path
        self._lines: dict[Key, int] = {}
        self._seen: set[yaml.Node] = set()
        values = self._plain(self._parse(files), ())
        if not isinstance(values, dict):
            raise self.error((), f"must be a mapping of keys, such as `version: {schema.VERSION}`")
        if values.get("version") != schema.VERSION:  # first, as another version's keys would be reported as unknown
            raise self.error(("version",), f"must be {schema.VERSION}, the only one that this Baton reads")
        try:
            self.content = schema.FileSection.model_validate(values)
        except ValidationError as error:
            # A misspelt key is also a missing one, and the spelling is the news.
            raise self._explain(min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")) from None

    def error(self, key: Key, problem: str) -> ConfigError:
        known = next((key[:length] for length in range(len(key), 0, -1) if key[:length] in self._lines), None)
        place = f"{self.path}:{self._lines[known]}" if known else self.path
        name = "".join(map(_step_name, key)).removeprefix(".")
        return ConfigError(f"{place}: {name or 'the file'} {problem.rstrip('.')}.")

    def _parse(self, files: Files) -> yaml.Node:
        try:
            text = files.text(self.path)
            root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
        except UnreadableFile as error:
            raise self.error((), str(error)) from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = ", ".join(filter(None, (error.context, error.problem)))
            for character, name in ("\t", "a tab"), ("\xa0", "a no-break space"):
                if character in text:
                    problem += f"; note that line {_line_at(text, text.index(character))} has {name}"
            raise ConfigError(f"{self.path}:{line}: the file is not valid YAML: {problem}.") from None
        except yaml.reader.ReaderError as error:
            line = _line_at(text, error.position)
            raise ConfigError(f"{self.path}:{line}: the file has a control character.") from None
        except (RecursionError, ValueError, OverflowError):
            raise self.error((), "is not valid YAML, or is nested too deeply") from None
        if root is None:
            raise self.error((), f"is empty; it needs at least `version: {schema.VERSION}`")
        return root

    def _plain(self, node: yaml.Node, key: Key) -> Any:
        """Scalars stay text, as YAML's own guess makes `no` false and the revision `0123456` a number in octal."""
        self._lines.setdefault(key, node.start_mark.line + 1)
        if node in self._seen:
            raise self.error(key, "is an alias; write it out, or use tenant_defaults")
        if len(key) > MAX_DEPTH:
            raise self.error(key[:1], "is nested too deeply")
        self._seen.add(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, (*key, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key)
        return None if node.value and node.tag.endswith(":null") else node.value

    def _mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, Any]:
        values = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise self.error(key, "has a key that is not text")
            inner = (*key, name.value)
            earlier, self._lines[inner] = self._lines.get(inner), name.start_mark.line + 1
            if earlier:
                raise self.error(inner, f"is given twice, first on line {earlier}")
            values[name.value] = self._plain(value, inner)
        return values

    def _explain(self, error: ErrorDetails) -> ConfigError:
        key, kind = tuple(step for step in error["loc"] if step != "[key]"), error["type"]
        if kind == "extra_forbidden":
            alike = difflib.get_close_matches(str(key[-1]), _KEYS, n=1)
            hint = f"; did you mean {alike[0]}" if alike and alike[0] != key[-1] else ""
            return self.error(key, f"is not a key that Baton knows here{hint}")
        if kind in _PROBLEMS:
            return self.error(key, _PROBLEMS[kind].format_map(error.get("ctx", {})))
        if error["input"] == "":
            return self.error(key, "has no value")
        return self.error(key, f"must be {_KINDS.get(kind.partition('_')[0], 'a mapping of keys')}")


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _step_name(step: str | int) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    return f".{step}" if re.fullmatch(r"[\w/.-]{1,100}", step, re.ASCII) else f"[{step[:100]!a}]"
