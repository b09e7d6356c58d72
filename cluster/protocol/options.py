"""What a caller may ask for. HTTP and the handle share these models, so they share their limits."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    StrictBool,
    model_validator,
)

from cluster.protocol.messages import Prompt, parse_prompt
from cluster.protocol.tools import ResponseFormat, ToolChoice, Tools
from cluster.validation import (
    Duration,
    Integer,
    Listed,
    Model,
    Name,
    Number,
    Positive,
    Text,
    field_error,
)

MAX_CHOICES = 128  # prompts x n
MAX_LOGPROBS = 20
MAX_QUERIES = 1024
MAX_KEEP_SECONDS = 86_400
MAX_STOPS = 32
MAX_STOP_LENGTH = 256

Penalty = Annotated[Number, Field(ge=-2, le=2)]
Probability = Annotated[Number, Field(ge=0, le=1)]
Alternatives = Annotated[Integer, Field(ge=0, le=MAX_LOGPROBS)]
Bias = Annotated[Number, Field(ge=-100, le=100)]
Stop = Annotated[Name, Field(max_length=MAX_STOP_LENGTH)]


class PromptCacheOptions(Model):
    mode: Literal["implicit", "explicit"] = "implicit"  # Every full block is cached either way.
    ttl: Annotated[Duration, Field(ge=0, le=MAX_KEEP_SECONDS)] = 0


# transformers would take these as its own arguments, and one of them is a program to run.
_RESERVED = re.compile(
    "self|conversations?|messages|tools|chat_template|tokenize|tokenizer_kwargs|padding|truncation"
    "|max_length|return_.*"
)


def _template_values(values: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if reserved := next(filter(_RESERVED.fullmatch, values), None):
        raise field_error(reserved, "is not a template's own variable")
    return values


class Namespace(Model):
    """Those that decide a prompt's tokens and their keys."""

    model: Text | None = None
    cache_salt: Annotated[Text, Field(max_length=1024)] = ""
    tools: Tools = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    chat_template_kwargs: Annotated[dict[str, JsonValue], AfterValidator(_template_values)] = Field(
        default_factory=dict
    )
    reasoning_effort: Literal["none"] | None = None

    @property
    def offered_tools(self) -> Tools:
        return [] if self.tool_choice.mode == "none" else self.tools

    @property
    def template_values(self) -> dict[str, JsonValue]:
        thinking: dict[str, JsonValue] = {"enable_thinking": False} if self.reasoning_effort else {}
        return thinking | self.chat_template_kwargs

    @model_validator(mode="after")
    def _chooses_among_its_tools(self) -> Self:
        if self.tool_choice.mode == "required" and not self.tools:
            raise field_error("tool_choice", "needs tools")
        if unknown := set(self.tool_choice.names or ()) - {t.function.name for t in self.tools}:
            raise field_error("tool_choice", f"{min(unknown)!r:.80} is not among the tools")
        return self


class Queries(Namespace):
    prompts: Annotated[list[Any], Field(max_length=MAX_QUERIES)]

    def parsed(self) -> Iterator[Prompt]:
        return (parse_prompt(prompt, f"prompts.{n}") for n, prompt in enumerate(self.prompts))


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


def _flag_as_count(logprobs: object) -> object:
    """Chat says whether, and completions say how many alternatives."""
    return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs


class Options(CacheOptions):
    """Sampling fields left as None take the model's generation config, then `SamplingParams`'s."""

    max_tokens: Annotated[Integer, Field(ge=0)] | None = None
    max_completion_tokens: Positive | None = None
    n: Annotated[Positive, Field(le=MAX_CHOICES)] = 1
    stop: Annotated[list[Stop], Field(fail_fast=True), Listed, Field(max_length=MAX_STOPS)] = Field(
        default_factory=list
    )
    ignore_eos: StrictBool = False
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[Number, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[Integer, Field(ge=-1, lt=2**31)] | None = None  # -1 and 0 keep every token
    min_p: Probability | None = None
    repetition_penalty: Annotated[Number, Field(gt=0, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[int, Bias], Field(fail_fast=True)] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    parallel_tool_calls: StrictBool = True
    logprobs: Annotated[Alternatives | None, BeforeValidator(_flag_as_count)] = None
    top_logprobs: Alternatives = 0
    echo: StrictBool = False

    DEFAULT_MAX_TOKENS: ClassVar[int | None] = None  # None: the rest of the context
    FIELDS: ClassVar[dict[str, str]] = {}  # options that a route names otherwise
    # OpenAI's fields that can't change the output.
    IGNORED: ClassVar = {"user", "safety_identifier", "metadata", "prediction"}
    # Those that can, with the values at which they don't.
    UNSUPPORTED: ClassVar[dict[str, list[object]]] = {
        "audio": [],
        "best_of": [1],
        "function_call": ["none"],
        "functions": [[]],
        "modalities": [["text"]],
        "moderation": [],
        "store": [False],
        "suffix": [""],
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

    @property
    def alternatives(self) -> int | None:
        return None if self.logprobs is None else max(self.logprobs, self.top_logprobs)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.top_logprobs and self.logprobs is None:
            raise field_error("top_logprobs", "needs logprobs to be true")
        if self.max_tokens == 0 and (not self.echo or self.max_completion_tokens):
            raise field_error("max_tokens", "should be at least 1, or 0 with echo")
        return self
