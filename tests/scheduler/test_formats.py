"""Which response formats are refused, and what the others allow."""

import calendar
import json
from contextlib import closing
from pathlib import Path
from typing import Literal

import psutil
import pydantic
import pytest

from baton.grammar.matcher import compile_grammar, index_tokens
from baton.settings import ModelSettings, SchedulerSettings
from baton_scheduler.asked import Asked, AskedFormat, AskedInput
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.model import load_model
from baton_scheduler.structure.trials import Trials
from baton_scheduler.validation import validate
from tests.support.pieces import VOCAB_SIZE, write_model
from tests.support.schemas import SCHEMAS, closed, pet

BYTES = index_tokens([bytes([byte]) for byte in range(256)] + [b""], [256])


def grammar_of(model, ignore_eos=False, **kind):
    asked = Asked(AskedInput(token_ids=[1]), ignore_eos=ignore_eos, response_format=AskedFormat(**kind))
    return validate(asked, model, None).grammar


def allowed(model, texts, **kind):
    start = compile_grammar(BYTES, grammar_of(model, **kind).text)

    def allows(text):
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return list(filter(allows, texts))


@pytest.fixture(scope="module")
def trials():
    with closing(Trials(VOCAB_SIZE)) as trials:
        yield trials


def chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def deep(depth):
    return {"items": deep(depth - 1)} if depth > 1 else {"type": "null"}


def union(*options):
    return {"oneOf": [{"$ref": f"#/$defs/{i}"} for i in range(len(options))], "$defs": dict(enumerate(options))}


BAD_SCHEMAS = [
    ("{", "must be JSON"),
    ("true", "must be a JSON object"),
    ('{"maximum": 1e999}', "too large for JSON"),
    ({"description": "a" * 2**19}, "at most 524288"),
    ({"enum": [0] * 2**17}, "131072 JSON values"),
    (deep(65), "64 levels"),
    (closed(tags={"type": "array", "uniqueItems": True}), "'uniqueItems' at #/properties/tags is not supported"),
    ({"anyOf": [{}, {"maxlength": 3}]}, "'maxlength' at #/anyOf/1"),
    ({"$defs": {"a": {"nullable": True}}}, "'nullable'"),
    ({"$schema": "http://json-schema.org/draft-07/schema#", "dependentRequired": {"a": ["b"]}}, "'dependentRequired'"),
    ({"x-guidance": {"lenient": True}}, "'x-guidance'"),
    ({"enum": [{"id": 2**53 + 1}]}, "beyond 2"),
    ({"type": "object", "minProperties": 2}, "repeating a key"),
    ({"type": "text"}, "Invalid type: text"),
    ({"type": "string", "format": "colour"}, "Unknown format: colour"),
    ({"type": "string", "pattern": "(?=a)"}, "look-around"),
    ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
    ({"$ref": "other.json"}, "other.json"),
    ({"$ref": "#"}, "no token"),
    (json.dumps(union(pet("cat"), pet("cat", name={}))), "oneOf"),
    (json.dumps(union(pet("cat"), closed(kind={"enum": ["dog", "cat"]}))), "exclude each other"),
    (json.dumps(union(pet("cat"), pet("dog", chases={"$ref": "#"}) | {"required": []})), "tag is not in required"),
    ({"propertyNames": {"maxLength": 2}}, "'propertyNames'"),
    ({"type": "object", "properties": {f"p{i}": {} for i in range(600)}}, "too many ways"),
    (chain(12_000), "too deep to compile"),
]
REFUSALS = [
    *(({"json_schema": schema}, cause) for schema, cause in BAD_SCHEMAS),
    ({"regex": ""}, "is empty"),
    ({"regex": "a(b"}, "unclosed group"),
    ({"regex": "a\\"}, "backslash"),
    ({"regex": "a" * 20_000}, "at most 16384"),
    ({"choice": []}, "at least one"),
    ({"choice": ["a", ""]}, "no empty one"),
    ({"choice": ["a"] * 10_001}, "at most 10000"),
]


@pytest.mark.parametrize(("kind", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_a_refusal_names_the_field_and_the_cause(pieces_model, trials, kind, cause):
    with pytest.raises(InvalidRequest) as refusal:
        trials.check(grammar_of(pieces_model, **kind))
    assert refusal.value.field == f"response_format.{next(iter(kind))}"
    assert cause in refusal.value.problem
    assert "llguidance" not in refusal.value.problem


def test_ordinary_schemas_pass_and_are_remembered(pieces_model, trials):
    wide = closed(**{f"field{i}": {"enum": [f"{i}.{j}" for j in range(5)]} for i in range(200)})
    keywords_as_names = closed(**{"not": {"default": {"if": 1}}, "uniqueItems": {"x-note": 1}})
    for schema in (*SCHEMAS, wide, deep(64), chain(30), keywords_as_names):
        grammar = grammar_of(pieces_model, json_schema=schema)
        assert not trials.has_passed(grammar)
        trials.check(grammar)
        assert trials.has_passed(grammar)


def test_a_grammar_is_given_up_when_its_time_is_over(pieces_model, monkeypatch):
    monkeypatch.setattr("baton_scheduler.structure.trials.MAX_COMPILE_S", 0.02)
    options = [pet(str(i)) for i in range(4000)]  # each is compared with every other
    with closing(Trials(VOCAB_SIZE)) as trials, pytest.raises(InvalidRequest, match="that compiling may take"):
        trials.check(grammar_of(pieces_model, json_schema={"oneOf": options}))


def test_a_process_is_reused_replaced_when_it_dies_and_ended_at_the_close(pieces_model):
    others = set(psutil.Process().children())
    with closing(Trials(VOCAB_SIZE)) as trials:
        for regex in "ab":
            trials.check(grammar_of(pieces_model, regex=regex))
        [first] = set(psutil.Process().children()) - others
        first.kill()
        first.wait()
        trials.check(grammar_of(pieces_model, regex="c"))
    assert set(psutil.Process().children()) <= others


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ({"json_object": True}, ['{"a": [1,2], "b":{}}'], ["[]", '{"a":  1}', '{\n"a":1}', " {}", "{} "]),
        ({"json_schema": {"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}}, ["1"], ["2"]),
        ({"json_schema": {"type": "integer", "maximum": 2**63 - 1}}, [str(2**62)], [str(2**63)]),
        ({"json_schema": {"type": "object", "propertyNames": {"type": "string"}}}, ['{"a":1}'], ["1"]),
        ({"regex": "\\d+/a\nb|c"}, ["12/a\nb", "c"], ["\u0663/a\nb", "cc", "1/a"]),
        ({"choice": ["a", "ab", '"/\\', "a|b"]}, ["a", "ab", '"/\\', "a|b"], ["b", "abb"]),
    ],
)
def test_what_a_format_allows(pieces_model, kind, good, bad):
    assert allowed(pieces_model, good + bad, **kind) == good


def test_a_date_and_a_time_are_ones_that_exist(pieces_model):
    def of_format(name, texts):
        quoted = allowed(pieces_model, map(json.dumps, texts), json_schema={"type": "string", "format": name})
        return list(map(json.loads, quoted))

    leap_days = [f"{year:04}-02-29" for year in range(2500)]
    assert of_format("date", leap_days) == [leap_days[year] for year in range(1, 2500) if calendar.isleap(year)]
    days = {(month, day): f"2023-{month:02}-{day:02}" for month in range(14) for day in range(33)}
    real = [days[month, day] for month in range(1, 13) for day in range(1, calendar.monthrange(2023, month)[1] + 1)]
    assert of_format("date", [*days.values(), "0000-01-01"]) == real
    assert of_format("time", ["10:00:59Z", "10:00:60Z"]) == ["10:00:59Z"]
    moments = ["2024-02-29T23:59:59.5+01:00", "2023-02-29T10:00:00Z", "2024-01-01T10:00:60Z"]
    assert of_format("date-time", moments) == moments[:1]


class Cat(pydantic.BaseModel):
    lives: int = 9
    kind: Literal["cat", "kitten"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog", 4] = "dog"


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(Dog(), discriminator="kind")
    id: pydantic.UUID4 | None = None
    folder: Path | None = None
    key: pydantic.SecretStr | None = None


def test_pydantics_tagged_unions_and_formats(pieces_model):
    uuid = "123e4567-e89b-{}2d3-a456-426614174000"
    good = [
        *({"pet": pet} for pet in ({"lives": 3, "kind": "kitten"}, {"kind": "cat"}, {"kind": 4})),
        {"id": uuid.format(4), "folder": "/a b", "key": "c"},
    ]
    bad = [{"pet": {}}, {"pet": {"lives": 3}}, {"pet": {"kind": "cow"}}, {"id": uuid.format(1)}]
    texts = allowed(pieces_model, map(json.dumps, good + bad), json_schema=Home.model_json_schema())
    assert list(map(json.loads, texts)) == good
    for text in texts:
        Home.model_validate_json(text)


def test_a_format_needs_an_end_token_that_is_not_ignored(pieces_model, tmp_path):
    with pytest.raises(InvalidRequest, match=r"ignore_eos cannot be used with response_format\.regex"):
        grammar_of(pieces_model, ignore_eos=True, regex="a")
    folder = write_model(tmp_path, tokenizer=False)
    bare = load_model(ModelSettings(str(folder), load_format="dummy"), SchedulerSettings())
    with pytest.raises(InvalidRequest, match="needs a model with tokenizer files"):
        grammar_of(bare, json_object=True)
