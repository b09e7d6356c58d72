"""What a caller may ask for. HTTP and the handle share these models, so they share their limits."""

import contextlib
import json
import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, StrictBool, model_validator

from cluster.errors import RequestError
from cluster.validation import Integer, Listed, Model, Name, Number, Positive, Text, field_error

MAX_CHOICES = 128  # prompts x n
MAX_MESSAGES = 10_000
MAX_QUERIES = 1024
MAX_KEEP_SECONDS = 86_400
MAX_STOPS = 32
MAX_STOP_LENGTH = 256

Penalty = Annotated[Number, Field(ge=-2, le=2)]
Probability = Annotated[Number, Field(ge=0, le=1)]
Stop = Annotated[Name, Field(max_length=MAX_STOP_LENGTH)]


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


class Message(Model):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        AfterValidator(lambda role: "system" if role == "developer" else role),
    ]
    content: Annotated[Text, BeforeValidator(_content_text)] = ""
    name: Text | None = None
    tool_calls: Annotated[list[ToolCall] | None, AfterValidator(lambda calls: calls or None)] = None
    tool_call_id: Text | None = None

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


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class Chat(Model):
    messages: Messages


Prompt = str | list[int] | Chat


def _seconds(duration: object) -> object:
    if isinstance(duration, str):
        if not (match := re.fullmatch(r"(\d{1,9})([smh])", duration)):
            raise ValueError("should be like 90s, 30m or 1h")
        return int(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]]
    return duration


class PromptCacheOptions(Model):
    mode: Literal["implicit", "explicit"] = "implicit"  # Every full block is cached either way.
    ttl: Annotated[Number, Field(ge=0, le=MAX_KEEP_SECONDS), BeforeValidator(_seconds)] = 0


class Namespace(Model):
    model: Text | None = None
    cache_salt: Annotated[Text, Field(max_length=1024)] = ""


class Queries(Namespace):
    prompts: Annotated[list[Any], Field(max_length=MAX_QUERIES)]

    def parsed(self) -> list[Prompt]:
        return [parse_prompt(prompt, f"prompts.{n}") for n, prompt in enumerate(self.prompts)]


class CacheOptions(Namespace):
    """Those that concern the prompt, and not what is generated from it."""

    service_tier: Literal["priority", "default", "flex", "auto", "scale", "fast"] = "default"
    prompt_cache_key: Annotated[Text, Field(max_length=1024)] = ""
    prompt_cache_options: PromptCacheOptions = Field(default_factory=PromptCacheOptions)
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] = "in_memory"

    @property
    def keep_seconds(self) -> float:
        longest = self.prompt_cache_retention == "24h"
        return MAX_KEEP_SECONDS if longest else self.prompt_cache_options.ttl


class Options(CacheOptions):
    """Sampling fields left as None take the model's generation config, then `Sampling`'s."""

    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    n: Annotated[Positive, Field(le=MAX_CHOICES)] = 1
    stop: Annotated[list[Stop], Listed, Field(max_length=MAX_STOPS)] = Field(default_factory=list)
    ignore_eos: StrictBool = False
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[Number, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[Integer, Field(ge=-1, lt=2**31)] | None = None  # -1 and 0 keep every token
    min_p: Probability | None = None
    repetition_penalty: Annotated[Number, Field(gt=0, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[Number, Field(ge=-100, le=100)]] | None = None

    # OpenAI's fields that can't change the output.
    IGNORED: ClassVar = {
        "user",
        "safety_identifier",
        "metadata",
        "prediction",
        "parallel_tool_calls",
    }
    # Those that can, with the values at which they don't.
    UNSUPPORTED: ClassVar[dict[str, list[object]]] = {
        "audio": [],
        "best_of": [1],
        "echo": [False],
        "function_call": ["none"],
        "functions": [[]],
        "logprobs": [False],
        "modalities": [["text"]],
        "moderation": [],
        "reasoning_effort": ["none"],
        "response_format": [{"type": "text"}],
        "store": [False],
        "suffix": [""],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
        "top_logprobs": [0],
        "verbosity": ["medium"],
        "web_search_options": [],
    }

    @classmethod
    def unknown_key(cls, key: str, value: object) -> None:
        if key in cls.UNSUPPORTED:
            harmless = [None, *cls.UNSUPPORTED[key]]
            if not any(type(value) is type(other) and value == other for other in harmless):
                raise field_error(key, "is not supported")
        elif key not in cls.IGNORED:
            super().unknown_key(key, value)


def parse_prompt(prompt: object, param: str = "prompt") -> Prompt:
    """A string, a list of token ids or a list of chat messages."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        return Chat.parse({"messages": prompt})
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        return prompt
    raise RequestError("should be a string, token ids or chat messages", param=param)
