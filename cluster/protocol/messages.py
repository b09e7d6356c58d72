"""A chat's messages."""

import contextlib
import json
from collections.abc import Callable, Iterator
from itertools import count
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from cluster.errors import RequestError
from cluster.images.files import ImagePart
from cluster.protocol.decoding import check_size
from cluster.protocol.lenient import ClientModel, ignore, ignore_others
from cluster.text.parts import joined
from cluster.validation import Json, Model, Text, field_error, locate

MAX_MESSAGES = 10_000
MAX_ARGUMENT_VALUES = 500_000  # in all of a chat's calls, which no context could hold


T = TypeVar("T")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_PARTS = "image_url", "input_image"
_THINKING_PARTS = "thinking", "reasoning", "redacted_thinking"
_CALL_PARTS = "tool_use", "tool_call", "function_call"  # LangChain repeats its calls as these.


@contextlib.contextmanager
def by_hand(field: str) -> Iterator[None]:
    """Around code that reads a field without checking its shape first."""
    try:
        yield
    except KeyError as error:
        raise field_error(f"{field}.{error.args[0]}", "is required") from None
    except ValidationError as error:
        path, problem = locate(error.errors())
        raise field_error(".".join(map(str, [field, *path])), problem) from None
    except (ValueError, TypeError, AttributeError) as error:
        problem = str(error) if isinstance(error, ValueError) else "is malformed"
        raise field_error(field, problem) from None


def each_of(field: str, given: object, read: Callable[[Json], T]) -> list[T]:
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        raise field_error(field, "should be a list of objects")
    if len(given) > MAX_MESSAGES:
        raise field_error(field, f"may have {MAX_MESSAGES:,} items")
    results = []
    for index, each in enumerate(given):
        with by_hand(f"{field}.{index}"):
            results.append(read(each))
    return results


def _part_text(part: object) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else None
    key = _TEXT_PARTS.get(str(kind), "")
    if not (key and isinstance(part, dict) and isinstance(text := part.get(key), str)):
        raise ValueError(f"only text and image_url parts are supported, not {kind!r:.40}")
    ignore_others("messages.content.", part, ("type", key, "cache_control", "annotations"))
    return text


def _content_text(content: object) -> object:
    parts = [content] if isinstance(content, dict) else content
    return "\n".join(map(_part_text, parts)) if isinstance(parts, list) else content


def image_part(part: Json, path: str, param: str = "") -> ImagePart:
    """In chat's form or in Responses'. `path` is its name in a list of ignored fields."""
    given = part.get("image_url")
    inner = given if isinstance(given, dict) else {"url": given}
    if not isinstance(url := inner.get("url"), str):
        raise ValueError(f"an {part['type']} part needs a URL in image_url, and takes no file_id")
    ignore_others(path, part, ("type", "image_url", "detail", "cache_control"))
    ignore_others(f"{path}image_url.", inner, ("url", "detail"))
    if (inner.get("detail") or part.get("detail") or "auto") != "auto":
        ignore(f"{path}detail")  # The model's own processor chooses the size.
    return ImagePart(url, param)


def _part(part: object) -> str | ImagePart:
    if isinstance(part, dict) and part.get("type") in _IMAGE_PARTS:
        return image_part(part, "messages.content.")
    return part if isinstance(part, ImagePart) else _part_text(part)


Parts = tuple[str | ImagePart, ...]
_checked_text = TypeAdapter[str](Text).validate_python


def _content(content: object) -> str | Parts:
    """It stays in parts only if one is an image."""
    if not isinstance(content, list | dict):
        return _checked_text(content)
    parts = list(map(_part, content if isinstance(content, list) else [content]))
    if len(texts := [part for part in parts if isinstance(part, str)]) == len(parts):
        return _checked_text("\n".join(texts))
    return tuple(_checked_text(part) if isinstance(part, str) else part for part in parts)


def _is_parts(content: object) -> bool:
    """Rather than a tool's own JSON."""
    parts = content if isinstance(content, list) else [content]
    if any(isinstance(part, ImagePart) for part in parts):  # as another API's reader made them
        return True
    kinds = (*_TEXT_PARTS, "image_url", "input_image", "image", "file", "input_file", "input_audio")
    keys = {*kinds, "source", "file_id", "file_data", "file_url"}
    return all(isinstance(p, dict) and p.get("type") in kinds and keys & p.keys() for p in parts)


def _assistants(message: Json) -> Json:
    """With its thinking and its calls in their own fields, wherever a client had put them."""
    parts, thoughts = message.get("content"), message.get("thinking_blocks") or []
    if isinstance(parts, list):
        kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
        apart = _THINKING_PARTS + _CALL_PARTS * bool(message.get("tool_calls"))
        thoughts = [p for p, kind in zip(parts, kinds, strict=True) if kind in _THINKING_PARTS]
        parts = [part for part, kind in zip(parts, kinds, strict=True) if kind not in apart]
    texts = (each.get("thinking") or each.get("reasoning") or each.get("text") for each in thoughts)
    thought = "\n".join(t if isinstance(t, str) else str(_content_text(t)) for t in texts if t)
    found = {"content": parts or message.get("refusal")}
    if thought and not message.get("reasoning"):
        found["reasoning"] = thought
    if (call := message.get("function_call")) and not message.get("tool_calls"):
        found["tool_calls"] = [{"function": call}]
    return message | found


def _parsed_arguments(arguments: object) -> object:
    """Templates expect an object, where OpenAI's clients send its JSON."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RequestError):
            check_size(arguments.encode(), MAX_ARGUMENT_VALUES)
            parsed = json.loads(arguments.strip() or "{}")
            return {} if parsed is None else parsed
    return arguments


class FunctionCall(Model):
    name: Text
    arguments: Annotated[Any, AfterValidator(_parsed_arguments)] = Field(default_factory=dict)

    @classmethod
    def unknown_key(cls, key: str, value: object) -> None:
        if value and key != "parsed_arguments":
            ignore(f"messages.tool_calls.function.{key}")


class ToolCall(Model):
    id: Text | None = None
    type: Literal["function"] = "function"
    function: FunctionCall

    @classmethod
    def unknown_key(cls, key: str, value: object) -> None:
        if value and key != "index":
            ignore(f"messages.tool_calls.{key}")


ToolCalls = Annotated[list[ToolCall], Field(fail_fast=True)]
_ROLES = {"developer": "system", "function": "tool"}
_ECHOED = (
    "annotations",
    "parsed",
    "id",
    "cache_control",
    "refusal",
    "function_call",
    "thinking_blocks",
)


class Message(ClientModel):
    PATH = "messages."

    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool", "function"],
        AfterValidator(lambda role: _ROLES.get(role, role)),
    ]
    content: Annotated[str | Parts, PlainValidator(_content, json_schema_input_type=str)] = ""
    name: Text | None = None
    tool_calls: Annotated[ToolCalls | None, AfterValidator(lambda calls: calls or None)] = None
    tool_call_id: Text | None = None
    reasoning: Text | None = None
    reasoning_content: Text | None = None  # the name that most templates know it by

    def for_template(self, numbers: Iterator[int] | None = None) -> dict[str, Any]:
        """Its images take the next `numbers`."""
        content, numbers = self.content, numbers or count()
        if not isinstance(content, str):
            content = joined(part if isinstance(part, str) else next(numbers) for part in content)
        thought = self.reasoning or self.reasoning_content
        both = {"reasoning": thought, "reasoning_content": thought} if thought else {}
        rest = self.model_dump(exclude_none=True, include={"name", "tool_calls", "tool_call_id"})
        return {"role": self.role, "content": content} | rest | both

    @classmethod
    def unknown_key(cls, key: str, value: object) -> None:
        """Clients send whole messages back as they got them, with notes and empty fields."""
        if value and key not in _ECHOED:
            super().unknown_key(key, value)

    @model_validator(mode="before")
    @classmethod
    def _as_clients_send_it_back(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        role, content = message.get("role"), message.get("content")
        with by_hand("content"):
            if role == "assistant":
                return _assistants(message)
            if role in ("tool", "function") and not (
                isinstance(content, str) or _is_parts(content)
            ):
                text = "" if content is None else json.dumps(content, ensure_ascii=False)
                return message | {"content": text}
        return message

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise field_error("content", "is required")
        if self.role not in ("user", "tool") and not isinstance(self.content, str):
            raise field_error("content", "only a user's message or a tool's result may have images")
        return self


def _with_few_arguments(messages: Any) -> Any:
    """They are JSON inside strings, which the count of a body's values doesn't see."""
    left = MAX_ARGUMENT_VALUES
    for message in messages[:MAX_MESSAGES] if isinstance(messages, list) else ():
        with contextlib.suppress(AttributeError, TypeError, KeyError):  # Validation will say what.
            calls = message.get("tool_calls") or [{"function": message["function_call"]}]
            for call in calls:
                if isinstance(text := call["function"].get("arguments"), str):
                    left -= text.count("[") + text.count("{") + text.count('"') // 2
    if left < 0:
        raise ValueError(f"their calls' arguments may have {MAX_ARGUMENT_VALUES:,} values")
    return messages


Messages = Annotated[
    list[Message],
    Field(fail_fast=True, min_length=1, max_length=MAX_MESSAGES),
    BeforeValidator(_with_few_arguments),
]


class Chat(Model):
    messages: Messages

    def images(self) -> dict[str, ImagePart]:
        """In order, by where each is in the body."""
        return {
            part.param or f"messages.{at}.content.{index}": part
            for at, message in enumerate(self.messages)
            if not isinstance(message.content, str)
            for index, part in enumerate(message.content)
            if isinstance(part, ImagePart)
        }

    def for_template(self) -> list[Json]:
        numbers = count()
        return [message.for_template(numbers) for message in self.messages]


class OnePrompt(ClientModel):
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
