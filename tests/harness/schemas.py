"""Seeded, varied JSON schemas, all of which kvrelay must accept and enforce."""

import random
from typing import Any

Schema = dict[str, Any]

NAMES = ["id", "name", "a", "ab", "größe", 'say "hi"', "a/b", "$ref", "type", "名前"]
PATTERNS = [
    r"^[a-z]{2,5}$",
    r"^\d{3}-\d{2}$",
    r'^["\\\n\t]{1,3}$',
    r"^.{1,4}$",
    r"^[^a-y]{2}$",
    r"^(ab|c)+$|^x$",
    r"^(?!a)(?!.*bb)[ab]{3}$",
    r"^id_",
    r"[0-9]?",
]
FORMATS = ["date", "time", "date-time", "uuid", "email", "ipv4", "ipv6"]


def make_schema(seed: int) -> Schema:
    """A schema of draft 2020-12 that some short value meets."""
    rng = random.Random(seed)
    definitions: Schema = {}
    schema = _object(rng, 2, definitions) if seed % 4 else _any(rng, 2, definitions)
    return {**schema, "$defs": definitions} if definitions else schema


def _string(rng: random.Random) -> Schema:
    low = rng.randint(0, 3)
    keywords: list[Schema] = [
        {},
        {"minLength": low, "maxLength": low + rng.randint(0, 8)},
        {"minLength": rng.choice([low, 35])},
        {"minLength": low * 9, "maxLength": rng.choice([33, 40, 500])},
        {"pattern": rng.choice(PATTERNS)},
        {"pattern": rng.choice(PATTERNS), "maxLength": 6},
        {"format": rng.choice(FORMATS)},
    ]
    return {"type": "string", **rng.choice(keywords)}


def _number(rng: random.Random) -> Schema:
    low = rng.choice([rng.randint(-1200, 1200), round(rng.uniform(-3, 3), rng.randint(1, 8)), 0])
    lower = {rng.choice(["minimum", "exclusiveMinimum"]): low}
    upper = {rng.choice(["maximum", "exclusiveMaximum"]): low + rng.choice([8, 10.5, 999])}
    step = {"multipleOf": rng.randint(2, 7)}
    keywords = rng.choice([{}, lower, upper, lower | upper, step, lower | upper | step])
    return {"type": rng.choice(["integer", "number"]), **keywords}


def _scalar(rng: random.Random) -> Schema:
    values = [1, 2.5, "x", 'q"\n', "é", None, True, [1], {"k": 0}]
    schemas: list[Schema] = [
        _string(rng),
        _string(rng),
        _number(rng),
        _number(rng),
        {"type": ["boolean", "null"]},
        {"enum": rng.sample(values, 4)},
        {"type": "string", "enum": ["long enough", "no", 3], "minLength": 3},
        {"const": rng.choice(values), "description": "fixed", "x-order": 1},
    ]
    return rng.choice(schemas)


def _array(rng: random.Random, depth: int, definitions: Schema) -> Schema:
    low = rng.randint(0, 2)
    schema: Schema = {"type": "array", "items": _any(rng, depth - 1, definitions)}
    if rng.random() < 0.3:
        schema["prefixItems"] = [_scalar(rng), _scalar(rng)]
        if rng.random() < 0.5:
            schema["items"] = False
    bounds: list[Schema] = [{}, {"minItems": low}, {"minItems": low, "maxItems": low + 1}]
    return schema | rng.choice(bounds)


def _object(rng: random.Random, depth: int, definitions: Schema) -> Schema:
    names = rng.sample(NAMES, rng.randint(1, 4))
    schema: Schema = {
        "type": "object",
        "properties": {name: _any(rng, depth - 1, definitions) for name in names},
        "required": [name for name in names if rng.random() < 0.7],
    }
    extras: list[Schema] = [
        {},
        {"additionalProperties": False},
        {"additionalProperties": False, "minProperties": 1},
        {"additionalProperties": {"type": "null"}, "maxProperties": len(names) + 1},
        {"required": [*schema["required"], "unlisted"]},
    ]
    return schema | rng.choice(extras)


def _any(rng: random.Random, depth: int, definitions: Schema) -> Schema:
    kind = rng.randrange(11) if depth > 0 else -1
    name = f"D{rng.getrandbits(32)}"
    reference = {"$ref": f"#/$defs/{name}"}
    if kind == 0:
        return _object(rng, depth, definitions)
    if kind in (1, 2):
        return _array(rng, depth, definitions)
    if kind == 3:
        return {"anyOf": [_any(rng, depth - 1, definitions), _scalar(rng), {"type": "null"}]}
    if kind == 4:  # A discriminated union, as pydantic writes it.
        arms = [
            {"properties": {"kind": {"const": tag}, "v": _scalar(rng)}, "required": ["kind", "v"]}
            for tag in ("cat", "dog")
        ]
        return {"type": "object", "oneOf": arms, "discriminator": {"propertyName": "kind"}}
    if kind == 5:
        properties = {"v": _scalar(rng), "next": {"anyOf": [reference, {"type": "null"}]}}
        definitions[name] = {"type": "object", "properties": properties, "required": ["next"]}
        return reference
    if kind == 6:
        definitions[name] = {"type": "integer", "minimum": rng.randint(-20, 5)}
        return {**reference, "maximum": 9, "allOf": [{"exclusiveMaximum": 8}]}
    if kind == 7:
        return {
            "type": "object",
            "additionalProperties": _scalar(rng),
            "propertyNames": {"pattern": "^[a-c]{1,2}$"},
        }
    return _scalar(rng)
