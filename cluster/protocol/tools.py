"""Tools, as callers write them."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    model_validator,
)

from cluster.protocol.formats import Schema, json_length
from cluster.protocol.lenient import ClientModel
from cluster.validation import Model, Text, field_error

MAX_TOOLS = 512
MAX_TOOLS_CHARACTERS = 1_000_000


class Function(ClientModel):
    PATH = "tools.function."

    name: Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
    description: Text | None = None
    parameters: Schema | None = None
    strict: StrictBool = False


class Tool(ClientModel):
    PATH = "tools."

    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("type") not in ("function", None):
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
    if json_length(tools) > MAX_TOOLS_CHARACTERS:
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
            mode = choice if isinstance(choice, str) else choice["type"]
            if mode in ("auto", "none", "required", "any"):  # The last is Mistral's word.
                return parse({"mode": mode.replace("any", "required")})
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
