"""Schemas that between them use every keyword that Baton enforces. Even a random model soon comes to their ends."""

import json

from jsonschema import Draft202012Validator


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def text(most=12, **more):
    return {"type": "string", "maxLength": most, **more}


def pet(kind, **properties):
    return closed(kind={"const": kind}, **properties)


SMALL = {"type": "integer", "minimum": -5, "exclusiveMaximum": 1000}
SCHEMAS = [
    closed(name=text(minLength=2, description="Who."), age=SMALL, admin={"type": "boolean"}),
    closed(a=text(), b=SMALL) | {"required": ["b"], "$schema": "http://json-schema.org/draft-04/schema#"},
    {"type": "array", "items": {"enum": ["é😀", 'say "hi"\n', 3, None, {"k": [1]}]}, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [text(), SMALL, {"const": 2**53}], "items": False, "minItems": 3},
    closed(
        code={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
        day={"type": "string", "format": "date"},
        id={"type": "string", "format": "uuid"},
    ),
    closed(
        step={"type": "integer", "multipleOf": 7, "exclusiveMinimum": 0, "maximum": 2**63 - 1},
        share={"type": "number", "minimum": 0.5, "maximum": 2.25, "multipleOf": 0.25},
    ),
    {"$ref": "#/$defs/node", "$defs": {"node": closed(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})}},
    {
        "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}],
        "discriminator": {"propertyName": "kind"},
        "$defs": {"cat": pet("cat", lives=SMALL), "dog": pet("dog", name=text())},
    },
    closed(tag={"allOf": [text(6), {"minLength": 4}]}, note={"type": ["string", "null"], "maxLength": 5}),
    closed() | {"patternProperties": {"^[a-c]{2}$": SMALL}, "minProperties": 1, "maxProperties": 3},
]


def check(output, schema):
    Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(json.loads(output))
