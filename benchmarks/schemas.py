"""Varied JSON schemas, for measuring and testing structured output."""

from typing import Any

Schema = dict[str, Any]
WORD: Schema = {"type": "string", "maxLength": 12}


def _record(**properties: Schema) -> Schema:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMAS: list[Schema] = [
    _record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 130}),
    {"enum": ["yes", "no", None, 3, '鱻 \\ "']},
    {"type": "array", "items": {"type": "number", "exclusiveMinimum": -1.5}, "maxItems": 4},
    _record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    _record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    {"anyOf": [_record(kind={"const": "dog"}, barks={"type": "boolean"}), _record(lives=WORD)]},
    {
        "$defs": {"node": _record(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})},
        "$ref": "#/$defs/node",
    },
    {"type": "array", "prefixItems": [WORD, {"type": "integer", "multipleOf": 5}], "items": False},
    {"type": "object", "additionalProperties": {"type": "boolean"}},
    _record(title={"type": "string"}, tags={"type": "array", "items": WORD, "minItems": 1}),
]
