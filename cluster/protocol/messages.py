"""A chat's messages."""

import contextlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from cluster.errors import RequestError
from cluster.validation import Model, Text, field_error

MAX_MESSAGES = 10_000


def _content_text(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError(f"only text parts are supported, not {kind!r:.40}")
    return "\n".join(part[part["type"]] for part in content)


def _parsed_arguments(arguments: object) -> object:
    """Templates expect an object, where OpenAI's clients send its JSON."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(arguments)
    return arguments


class FunctionCall(BaseModel):
    name: Text
    arguments: Annotated[Any, AfterValidator(_parsed_arguments)] = Field(default_factory=dict)


class ToolCall(BaseModel):
    id: Text | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


ToolCalls = Annotated[list[ToolCall], Field(fail_fast=True)]


class Message(Model):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        AfterValidator(lambda role: "system" if role == "developer" else role),
    ]
    content: Annotated[Text, BeforeValidator(_content_text)] = ""
    name: Text | None = None
    tool_calls: Annotated[ToolCalls | None, AfterValidator(lambda calls: calls or None)] = None
    tool_call_id: Text | None = None
    reasoning: Text | None = None
    reasoning_content: Text | None = None  # the name that most templates know it by

    def for_template(self) -> dict[str, Any]:
        thought = self.reasoning or self.reasoning_content
        both = {"reasoning": thought, "reasoning_content": thought} if thought else {}
        return self.model_dump(exclude_none=True) | both

    @classmethod
    def unknown_key(cls, key: str, value: object) -> None:
        """Clients send whole messages back as they got them, with notes and empty fields."""
        if value and key not in ("annotations", "parsed", "id", "cache_control"):
            super().unknown_key(key, value)

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise field_error("content", "is required")
        return self


Messages = Annotated[list[Message], Field(fail_fast=True, min_length=1, max_length=MAX_MESSAGES)]


class Chat(Model):
    messages: Messages


class OnePrompt(Model):
    """A body with either a prompt or a chat."""

    prompt: Any = None
    messages: Messages | None = None

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise field_error("prompt", "give either this or messages")
        return self

    def parsed(self) -> "Prompt":
        if self.messages:
            return Chat.model_construct(messages=self.messages)
        return parse_prompt(self.prompt)


Prompt = str | list[int] | Chat


def parse_prompt(prompt: object, param: str = "prompt") -> Prompt:
    """A string, a list of token ids or a list of chat messages."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        return Chat.parse({"messages": prompt})
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        return prompt
    raise RequestError("should be a string, token ids or chat messages", param=param)
