"""The Responses API."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from cluster.errors import RequestError
from cluster.protocol.base import Head, StreamedBody
from cluster.protocol.messages import Chat, Message, Messages, Prompt
from cluster.protocol.response_input import messages_of, nested
from cluster.protocol.response_output import Items
from cluster.protocol.results import CompletionDelta, Tally
from cluster.protocol.tools import ResponseFormat, Tools
from cluster.validation import Json, Model, Positive, Text, field_error

LOGPROBS = "message.output_text.logprobs"
Metadata = Annotated[
    dict[Annotated[Text, Field(max_length=64)], Annotated[Text, Field(max_length=512)]],
    Field(fail_fast=True, max_length=16),
]


def _nested_tools(tools: object) -> object:
    return [nested(tool, "function") for tool in tools] if isinstance(tools, list) else tools


class TextSettings(Model):
    format: Annotated[ResponseFormat, BeforeValidator(lambda f: nested(f, "json_schema"))] = (
        ResponseFormat(type="text")
    )
    verbosity: Literal["medium"] = "medium"


class ReasoningSettings(Model):
    effort: Literal["none"] | None = None
    summary: Literal["auto"] | None = None  # Thinking is returned whole, and never summarized.


class ResponsesBody(StreamedBody):
    input: Annotated[Messages, BeforeValidator(messages_of)]
    instructions: Text | None = None
    max_output_tokens: Positive | None = None
    tools: Annotated[Tools, BeforeValidator(_nested_tools)] = Field(default_factory=list)
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    include: Annotated[list[Text], Field(fail_fast=True)] = Field(default_factory=list)
    metadata: Metadata = Field(default_factory=dict)
    store: StrictBool = True
    background: StrictBool = False
    previous_response_id: Text | None = None
    truncation: Literal["disabled"] = "disabled"

    ENDS_WITH_DONE: ClassVar = False
    FIELDS: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
    }
    # `max_tool_calls` is of built-in tools.
    IGNORED: ClassVar = {"user", "safety_identifier", "max_tool_calls"}
    UNSUPPORTED: ClassVar[dict[str, list[object]]] = {
        "context_management": [[]],
        "conversation": [],
        "image": [],
        "moderation": [],
        "prompt": [],
    }

    @model_validator(mode="wrap")
    @classmethod
    def _in_chats_terms(cls, data: Any, parse: Any) -> Any:
        if not isinstance(data, dict):
            return parse(data)
        for key in (
            "n",
            "echo",
            "logprobs",
            "max_completion_tokens",
            "reasoning_effort",
            *cls.FIELDS,
        ):
            if data.get(key) is not None:
                hint = f"; use {cls.FIELDS[key]}" if key in cls.FIELDS else ""
                raise field_error(key, f"is not a field of this route{hint}")
        include = data.get("include")
        scored = data.get("top_logprobs") or (isinstance(include, list) and LOGPROBS in include)
        body = parse(data | {"logprobs": bool(scored)})
        chats = {"max_tokens": body.max_output_tokens, "response_format": body.text.format}
        return body.model_copy(update=chats | {"reasoning_effort": body.reasoning.effort})

    def prompts(self) -> Sequence[Prompt]:
        first = [Message(role="system", content=self.instructions)] if self.instructions else []
        return [Chat.model_construct(messages=[*first, *self.input])]

    def whole(self, head: Head, choices: Sequence[CompletionDelta]) -> Json:
        list((writer := self.writer(head)).add(choices[0]))
        return writer.ended()

    def writer(self, head: Head) -> "ResponseWriter":
        return ResponseWriter(self, head)

    def response(self, head: Head, status: str) -> Json:
        """Without its output."""
        return {
            "id": f"resp_{head.id}",
            "object": "response",
            "created_at": head.created,
            "model": head.model,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "service_tier": head.service_tier,
            "tools": [{"type": "function", **vars(tool.function)} for tool in self.tools],
            "tool_choice": self._tool_choice(),
            "text": {"format": self._format()},
            **self.model_dump(include=_ECHOED),
        }

    def _format(self) -> Json:
        schema = self.text.format.json_schema
        rest = {**schema.model_dump(exclude={"body"}), "schema": schema.body} if schema else {}
        return {"type": self.text.format.type, **rest}

    def _tool_choice(self) -> Json | str:
        choice = self.tool_choice
        named = [{"type": "function", "name": name} for name in choice.names or ()]
        if not named:
            return choice.mode
        return (
            named[0]
            if choice.once
            else {"type": "allowed_tools", "mode": choice.mode, "tools": named}
        )


class ResponseWriter:
    """Implements `EventWriter`."""

    def __init__(self, body: ResponsesBody, head: Head) -> None:
        self._response, self._numbers, self._cut = partial(body.response, head), count(), False
        self._items, self._tally = Items(head.id), Tally(1)

    def opening(self) -> Iterator[Json]:
        names, response = (
            ("response.created", "response.in_progress"),
            self._response("in_progress"),
        )
        return self._numbered({"type": name, "response": response} for name in names)

    def add(self, delta: CompletionDelta) -> Iterator[Json]:
        self._tally.add(delta)
        self._cut = delta["finish_reason"] == "length"
        return self._numbered(self._items.add(delta))

    def closing(self, error: RequestError | None = None) -> Iterator[Json]:
        response = self.ended()
        if error:
            response |= {"usage": None, **failure(error.status, str(error))}
        return self._numbered([{"type": f"response.{response['status']}", "response": response}])

    def ended(self) -> Json:
        cut, tally, tokens = self._cut, self._tally, self._tally.tokens
        return self._response("incomplete" if cut else "completed") | {
            "output": self._items.output,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": tokens.prompt,
                "input_tokens_details": {"cached_tokens": tokens.cached, "cache_write_tokens": 0},
                "output_tokens": tokens.completion,
                "output_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
                "total_tokens": tokens.prompt + tokens.completion,
            },
        }

    def _numbered(self, events: Iterable[Json]) -> Iterator[Json]:
        return (event | {"sequence_number": next(self._numbers)} for event in events)


def failure(status: int, message: str) -> Json:
    codes = {400: "invalid_prompt", 404: "invalid_prompt", 429: "rate_limit_exceeded"}
    error = {"code": codes.get(status, "server_error"), "message": message}
    return {"status": "failed", "error": error}


_ECHOED = {
    "background",
    "previous_response_id",
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "store",
    "temperature",
    "top_logprobs",
    "top_p",
    "truncation",
}
