"""Tools and response formats, as callers write them."""

import json
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    StrictBool,
    model_validator,
)

from cluster.validation import Model, Text, field_error

MAX_TOOLS = 512
MAX_SCHEMA_CHARACTERS = 128_000  # as compact JSON
MAX_TOOLS_CHARACTERS = 1_000_000


def _length(value: object) -> int:
    try:
        return len(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=repr))
    except (TypeError, RecursionError):
        raise ValueError("should be JSON, and not nested without end") from None


def _bounded(schema: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if _length(schema) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"is too large: a schema may have {MAX_SCHEMA_CHARACTERS:,} characters")
    return schema


Schema = Annotated[dict[str, JsonValue], AfterValidator(_bounded)]


class Function(Model):
    name: Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
    description: Text | None = None
    parameters: Schema | None = None
    strict: StrictBool = False


class Tool(Model):
    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("type", "function") != "function":
            raise field_error("type", f"only functions are supported, not {data['type']!r:.40}")
        return data

    @classmethod
    def unknown_key(cls, key: str, value: object) -> None:
        if key != "cache_control":
            super().unknown_key(key, value)

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"function": {"strict"}})


def _distinct(tools: list[Tool]) -> list[Tool]:
    for name, count in Counter(tool.function.name for tool in tools).most_common(1):
        if count > 1:
            raise ValueError(f"two are named {name!r}")
    return tools


def _few(tools: object) -> object:
    if _length(tools) > MAX_TOOLS_CHARACTERS:
        raise ValueError(f"are too large: they may have {MAX_TOOLS_CHARACTERS:,} characters")
    return tools


Tools = Annotated[
    list[Tool],
    Field(fail_fast=True, max_length=MAX_TOOLS),
    BeforeValidator(_few),
    AfterValidator(_distinct),
]


class ToolChoice(Model):
    """Read from any of OpenAI's forms, chat's and Responses' alike."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: Annotated[list[Text], Field(fail_fast=True, min_length=1)] | None = (
        None  # None allows all
    )
    once: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _from_openai(cls, choice: Any, parse: Any) -> Any:
        if isinstance(choice, cls) or choice == {}:
            return parse(choice)
        try:
            if choice in ("auto", "none", "required"):
                return parse({"mode": choice})
            if choice["type"] == "function":
                return parse({"mode": "required", "names": [_name(choice)], "once": True})
            allowed = choice.get("allowed_tools", choice)
            return parse({"mode": allowed["mode"], "names": list(map(_name, allowed["tools"]))})
        except (TypeError, KeyError, AttributeError):
            raise ValueError(
                "should be auto, none, required, a function or allowed_tools"
            ) from None


def _name(reference: dict[str, Any]) -> Any:
    return reference.get("function", reference)["name"]


class JsonSchema(Model):
    name: Text | None = None
    description: Text | None = None
    body: Schema = Field(alias="schema")
    strict: StrictBool = True  # It is enforced either way.


class ResponseFormat(Model):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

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
