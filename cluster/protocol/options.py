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

from cluster.protocol.formats import ResponseFormat, StructuredOutputs
from cluster.protocol.lenient import ClientBody, ClientModel, ignoring
from cluster.protocol.messages import Prompt, parse_prompt
from cluster.protocol.tools import ToolChoice, Tools
from cluster.validation import (
    Duration,
    Integer,
    Listed,
    Name,
    Number,
    Positive,
    Text,
    field_error,
)

AskedTier = Literal["priority", "default", "flex", "auto", "scale", "fast"]
MAX_CHOICES = 128  # prompts x n
MAX_LOGPROBS = 20
MAX_QUERIES = 1024
MAX_KEEP_SECONDS = 86_400
MAX_STOPS, MAX_STOP_IDS = 32, 256
MAX_STOP_LENGTH = 256
THINKING_SWITCHES = "enable_thinking", "thinking"  # as templates name it

Penalty = Annotated[Number, Field(ge=-2, le=2)]
Probability = Annotated[Number, Field(ge=0, le=1)]
Alternatives = Annotated[Integer, Field(ge=0, le=MAX_LOGPROBS)]
Bias = Annotated[Number, Field(ge=-100, le=100)]
Stop = Annotated[Name, Field(max_length=MAX_STOP_LENGTH)]
Seed = Annotated[
    Integer, Field(ge=-(2**63), lt=2**64), AfterValidator(lambda n: None if n == -1 else n)
]
Stops = Annotated[list[Stop], Field(fail_fast=True, max_length=MAX_STOPS), Listed]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class PromptCacheOptions(ClientModel):
    PATH = "prompt_cache_options."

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


class Namespace(ClientBody):
    """Those that decide a prompt's tokens and their keys."""

    model: Text | None = None
    cache_salt: Annotated[Text, Field(max_length=1024)] = ""
    tools: Tools = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    chat_template_kwargs: Annotated[dict[str, JsonValue], AfterValidator(_template_values)] = Field(
        default_factory=dict
    )
    reasoning_effort: Effort | None = None
    add_generation_prompt: StrictBool = True
    continue_final_message: StrictBool = False
    # Keeps so many of the prompt's last tokens; -1 keeps as many as fit.
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None

    @property
    def offered_tools(self) -> Tools:
        return [] if self.tool_choice.mode == "none" else self.tools

    @property
    def template_values(self) -> dict[str, JsonValue]:
        values: dict[str, JsonValue] = {}
        if effort := self.reasoning_effort:
            values = dict.fromkeys(THINKING_SWITCHES, effort != "none")
            values |= {} if effort == "none" else {"reasoning_effort": effort}
        if self.continue_final_message or not self.add_generation_prompt:
            values["add_generation_prompt"] = False
            values["continue_final_message"] = self.continue_final_message
        return values | self.chat_template_kwargs

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.truncate_prompt_tokens == 0:
            raise field_error("truncate_prompt_tokens", "should be at least 1, or -1")
        if self.tool_choice.mode == "required" and not self.tools:
            raise field_error("tool_choice", "needs tools")
        if unknown := set(self.tool_choice.names or ()) - {t.function.name for t in self.tools}:
            raise field_error("tool_choice", f"{min(unknown)!r:.80} is not among the tools")
        return self


class Queries(Namespace):
    prompts: Annotated[list[Any], Field(max_length=MAX_QUERIES)]

    def parsed(self) -> Iterator[Prompt]:
        for n, prompt in enumerate(self.prompts):
            with ignoring():  # Unknown fields were judged when the body was read.
                parsed = parse_prompt(prompt, f"prompts.{n}")
            yield parsed

    @model_validator(mode="after")
    def _has_valid_chats(self) -> Self:
        for prompt in self.prompts:
            if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
                parse_prompt(prompt)
        return self


class CacheOptions(Namespace):
    """Those that concern the prompt, and not what is generated from it."""

    service_tier: AskedTier = "default"
    prompt_cache_key: Annotated[Text, Field(max_length=1024)] = ""
    prompt_cache_options: PromptCacheOptions = Field(default_factory=PromptCacheOptions)
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] = "in_memory"

    @property
    def keep_seconds(self) -> float:
        longest = self.prompt_cache_retention == "24h"
        return MAX_KEEP_SECONDS if longest else self.prompt_cache_options.ttl


# vLLM's and llama.cpp's fields, with the values at which they change nothing.
_LACKING: dict[str, list[object]] = {
    **{name: [[]] for name in ("allowed_token_ids", "bad_words", "documents", "logits_processors")},
    **{name: [] for name in ("chat_template", "prompt_embeds", "prompt_logprobs")},
    **{name: [False] for name in ("return_token_ids", "return_tokens_as_token_ids")},
    **{name: [1, 1.0] for name in ("length_penalty", "typical_p")},
    "mirostat": [0],
    "use_beam_search": [False],
}
_GUIDED = {f"guided_{x}": x for x in ("json", "regex", "choice", "grammar", "whitespace_pattern")}


def _flag_as_count(logprobs: object) -> object:
    """Chat says whether, and completions say how many alternatives."""
    return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs


class Options(CacheOptions):
    """Sampling fields left as None take the model's generation config, then `SamplingParams`'s."""

    max_tokens: Annotated[Integer, Field(ge=0)] | None = None
    max_completion_tokens: Positive | None = None
    n: Annotated[Positive, Field(le=MAX_CHOICES)] = 1
    stop: Stops = Field(default_factory=list)
    stop_token_ids: Annotated[list[Integer], Field(fail_fast=True, max_length=MAX_STOP_IDS)] = (
        Field(default_factory=list)
    )
    ignore_eos: StrictBool = False
    min_tokens: Annotated[Integer, Field(ge=0, lt=2**31)] = 0
    include_stop_str_in_output: StrictBool = False
    skip_special_tokens: StrictBool = True
    priority: Annotated[Integer, Field(ge=-(2**63), lt=2**63)] = 0  # lower first, in its tenant
    seed: Seed | None = None
    temperature: Annotated[Number, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[Integer, Field(ge=-1, lt=2**31)] | None = None  # -1 and 0 keep every token
    min_p: Probability | None = None
    repetition_penalty: Annotated[Number, Field(gt=0, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[int, Bias], Field(fail_fast=True)] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    parallel_tool_calls: StrictBool = True
    logprobs: Annotated[Alternatives | None, BeforeValidator(_flag_as_count)] = None
    top_logprobs: Alternatives = 0
    echo: StrictBool = False

    DEFAULT_MAX_TOKENS: ClassVar[int | None] = None  # None: the rest of the context
    FIELDS: ClassVar[dict[str, str]] = {}  # options that a route names otherwise
    ABSENT: ClassVar[tuple[str, ...]] = ()  # options that a route doesn't take
    # Other servers' and routes' names for our options. Ignoring one would change the output.
    ELSEWHERE: ClassVar = {
        **dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict"), "max_tokens"),
        **dict.fromkeys(("ebnf", "grammar", "json_schema", "regex"), "structured_outputs"),
        "min_new_tokens": "min_tokens",
        "repeat_penalty": "repetition_penalty",
        "stop_sequences": "stop",
        "lora_path": "model",
    }
    # OpenAI's fields that can't change the output.
    IGNORED: ClassVar = {"user", "safety_identifier", "metadata", "prediction"}
    # Those that can, with the values at which they don't.
    UNSUPPORTED: ClassVar[dict[str, list[object]]] = {
        **_LACKING,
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
        elif key in cls.ELSEWHERE and value is not None:
            name = cls.FIELDS.get(cls.ELSEWHERE[key], cls.ELSEWHERE[key])
            raise field_error(key, f"unknown key; did you mean {name!r}?")
        elif key not in cls.IGNORED:
            super().unknown_key(key, value)

    @classmethod
    def refuse_absent(cls, data: dict[str, object]) -> None:
        for key in cls.ABSENT:
            if data.get(key) is not None:
                hint = f"; use {cls.FIELDS[key]}" if key in cls.FIELDS else ""
                raise field_error(key, f"is not a field of this route{hint}")

    @model_validator(mode="before")
    @classmethod
    def _by_todays_names(cls, data: Any) -> Any:
        """vLLM's `guided_X` became `structured_outputs.X`."""
        if not isinstance(data, dict) or data.keys().isdisjoint(_GUIDED):
            return data
        guided = {_GUIDED[key]: data[key] for key in _GUIDED if data.get(key) is not None}
        if guided and data.get("structured_outputs"):
            raise field_error(f"guided_{min(guided)}", "can't go with structured_outputs")
        rest = {key: value for key, value in data.items() if key not in _GUIDED}
        return rest | ({"structured_outputs": guided} if guided else {})

    @property
    def schema_of_answer(self) -> dict[str, JsonValue] | None:
        own = self.response_format.enforced
        return self.structured_outputs.enforced if own is None else own

    @property
    def is_structured(self) -> bool:
        return self.structured_outputs.given or self.response_format.enforced is not None

    @property
    def alternatives(self) -> int | None:
        return None if self.logprobs is None else max(self.logprobs, self.top_logprobs)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.top_logprobs and self.logprobs is None:
            raise field_error("top_logprobs", "needs logprobs to be true")
        if self.structured_outputs.given and self.response_format.enforced is not None:
            raise field_error("structured_outputs", "can't go with a response_format")
        if self.min_tokens > (self.max_completion_tokens or self.max_tokens or self.min_tokens):
            raise field_error("min_tokens", "is more than the most tokens that may be generated")
        if self.max_tokens == 0 and (not self.echo or self.max_completion_tokens):
            raise field_error("max_tokens", "should be at least 1, or 0 with echo")
        return self
