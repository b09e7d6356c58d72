"""A request's body, and the response that stands for it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, StrictBool, model_validator

from cluster.errors import RequestError
from cluster.protocol.base import Head, StreamedBody
from cluster.protocol.formats import ResponseFormat, nested
from cluster.protocol.lenient import ClientModel
from cluster.protocol.messages import Chat, Message, Messages, Prompt
from cluster.protocol.options import Effort
from cluster.protocol.responses.input import Namespaced, messages_of, tools_of
from cluster.protocol.responses.output import Items
from cluster.protocol.results import CompletionDelta, Tally
from cluster.validation import Json, Positive, Text, field_error

LOGPROBS = "message.output_text.logprobs"
Metadata = Annotated[
    dict[Annotated[Text, Field(max_length=64)], Annotated[Text, Field(max_length=512)]],
    Field(fail_fast=True, max_length=16),
]


class TextSettings(ClientModel):
    PATH = "text."

    format: Annotated[ResponseFormat, BeforeValidator(partial(nested, kind="json_schema"))] = (
        ResponseFormat(type="text")
    )
    verbosity: Literal["medium"] = "medium"


class ReasoningSettings(ClientModel):
    PATH = "reasoning."

    effort: Effort | None = None
    # Thinking is returned whole, and never summarized.
    summary: Literal["auto", "concise", "detailed", "none"] | None = None


class ResponsesBody(StreamedBody):
    input: Messages
    instructions: Text | None = None
    max_output_tokens: Positive | None = None
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    include: Annotated[list[Text], Field(fail_fast=True)] = Field(default_factory=list)
    metadata: Metadata = Field(default_factory=dict)
    store: StrictBool = True
    background: StrictBool = False
    previous_response_id: Text | None = None
    truncation: Literal["disabled"] = "disabled"

    _namespaced: Namespaced = PrivateAttr({})

    ENDS_WITH_DONE: ClassVar = False
    FIELDS: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
    }
    ABSENT: ClassVar = (
        "n",
        "echo",
        "logprobs",
        "max_completion_tokens",
        "reasoning_effort",
        *FIELDS,
    )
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
        cls.refuse_absent(data)
        tools, namespaced = tools_of([] if data.get("tools") is None else data["tools"])
        if data.get("input") is not None:
            data = data | {"input": messages_of(data["input"], namespaced)}
        include = data.get("include")
        scored = data.get("top_logprobs") or (isinstance(include, list) and LOGPROBS in include)
        body = parse(data | {"logprobs": bool(scored), "tools": tools})
        body._namespaced = namespaced
        if body.min_tokens > (body.max_output_tokens or body.min_tokens):
            raise field_error("min_tokens", "is more than max_output_tokens")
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
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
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
        self._items, self._tally = Items(head.id, body._namespaced), Tally(1)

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
            response |= {"usage": None, **failure(error.status, error.event())}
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


def failure(status: int, envelope: Json) -> Json:
    """Clients compact their history, or stop trying, on the two codes that are kept."""
    cause = envelope["error"]
    codes = {400: "invalid_prompt", 404: "invalid_prompt", 429: "rate_limit_exceeded"}
    kept = cause["code"] in ("context_length_exceeded", "insufficient_quota")
    error = {"code": cause["code"] if kept else codes.get(status, "server_error")}
    error |= {key: cause[key] for key in ("message", "status") if key in cause}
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
