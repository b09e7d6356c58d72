"""What an answer must look like: OpenAI's `response_format`, and vLLM's `structured_outputs`."""

import contextlib
import json
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, StrictBool, model_validator

from cluster.protocol.lenient import ClientModel
from cluster.validation import Name, Text, field_error

MAX_SCHEMA_CHARACTERS = 128_000  # as compact JSON
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_DATA = {"const", "default", "enum", "examples"}


def json_length(value: object) -> int:
    try:
        return len(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=repr))
    except (TypeError, RecursionError):
        raise ValueError("should be JSON, and not nested without end") from None


def _bounded(value: object) -> object:
    if json_length(value) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"is too large: it may have {MAX_SCHEMA_CHARACTERS:,} characters")
    return value


def without(schema: JsonValue, *keywords: str) -> JsonValue:
    """Without these keywords, at any depth, nor those that a serializer wrote as null."""
    if isinstance(schema, list):
        return [without(each, *keywords) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, JsonValue] = {}
    for key, value in schema.items():
        if key in _DATA and (value is not None or key in ("const", "default")):
            kept[key] = value
        elif key in _BY_NAME and isinstance(value, dict) and key not in keywords:
            kept[key] = {name: without(each, *keywords) for name, each in value.items()}
        elif value is not None and key not in keywords:
            kept[key] = without(value, *keywords)
    return kept


def nested(flat: object, kind: str) -> object:
    """`{type: kind, ...}` as chat has it: `{type: kind, kind: {...}}`."""
    if not isinstance(flat, dict) or flat.get("type") != kind or kind in flat:
        return flat
    unset = ("allowed_callers", "async", "defer_loading", "output_schema")  # as clients echo them
    fields = {k: v for k, v in flat.items() if k != "type" and (v or k not in unset)}
    return {"type": kind, kind: fields}


def _parsed(schema: object) -> object:
    if not isinstance(schema, str):
        return schema
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(schema[:MAX_SCHEMA_CHARACTERS])
    raise ValueError(f"should be a schema, or its JSON in {MAX_SCHEMA_CHARACTERS:,} characters")


Bounded = AfterValidator(_bounded)
Schema = Annotated[dict[str, JsonValue], Bounded, AfterValidator(lambda schema: without(schema))]


class JsonSchema(ClientModel):
    PATH = "response_format.json_schema."

    name: Text | None = None
    description: Text | None = None
    body: Schema = Field(alias="schema")
    strict: StrictBool = True  # It is enforced either way.


class ResponseFormat(ClientModel):
    PATH = "response_format."

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @classmethod
    def unknown_key(cls, key: str, value: object) -> None:
        if key == "schema" and value:
            raise field_error(key, "belongs in json_schema, with the type json_schema")
        super().unknown_key(key, value)

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise field_error("json_schema", "goes with the type json_schema, which needs it")
        return self

    @property
    def enforced(self) -> dict[str, JsonValue] | None:
        if self.json_schema:
            return self.json_schema.body
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(ClientModel):
    PATH = "structured_outputs."

    body: Annotated[Schema, BeforeValidator(_parsed)] | None = Field(default=None, alias="json")
    json_object: StrictBool = False
    regex: Annotated[Name, Bounded] | None = None
    choice: Annotated[list[Text], Field(fail_fast=True, min_length=1), Bounded] | None = None
    grammar: Annotated[Name, Bounded] | None = None  # in GBNF or in Lark

    @classmethod
    def unknown_key(cls, key: str, value: object) -> None:
        if value and key in ("structural_tag", "whitespace_pattern"):
            raise field_error(key, "is not supported")
        super().unknown_key(key, value)

    @model_validator(mode="after")
    def _has_one_at_most(self) -> Self:
        if sum(value not in (None, False) for value in vars(self).values()) > 1:
            raise ValueError("takes one of json, json_object, regex, choice and grammar")
        return self

    @property
    def enforced(self) -> dict[str, JsonValue] | None:
        return {"type": "object"} if self.json_object else self.body

    @property
    def given(self) -> bool:
        return self.enforced is not None or bool(self.regex or self.choice or self.grammar)
