"""The bodies of `/v1/messages` and of its `count_tokens`."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from cluster.protocol.anthropic.input import Reader
from cluster.protocol.anthropic.output import MessageWriter
from cluster.protocol.base import Head, StreamedBody
from cluster.protocol.formats import ResponseFormat, nested
from cluster.protocol.lenient import ClientModel, ignore
from cluster.protocol.messages import Chat, Messages, Prompt, by_hand
from cluster.protocol.options import THINKING_SWITCHES, Effort, Stops
from cluster.protocol.results import CompletionDelta
from cluster.protocol.tools import ToolChoice
from cluster.validation import Json, Positive, Text, field_error

MESSAGES = "/v1/messages"
Format = Annotated[ResponseFormat, BeforeValidator(partial(nested, kind="json_schema"))]


class Thinking(ClientModel):
    PATH = "thinking."

    type: Literal["enabled", "adaptive", "disabled"]

    @classmethod
    def unknown_key(cls, key: str, value: object) -> None:
        if key != "budget_tokens":  # Only `max_tokens` bounds the thinking.
            super().unknown_key(key, value)
        ignore(cls.PATH + key)


class OutputConfig(ClientModel):
    PATH = "output_config."

    effort: Effort | None = None
    format: Format | None = None


class Choosing(ClientModel):
    PATH = "tool_choice."

    type: Literal["auto", "any", "tool", "none"]
    name: Text | None = None
    disable_parallel_tool_use: StrictBool = False

    def in_chats_terms(self) -> ToolChoice:
        named = {"type": "function", "name": self.name or ""}
        return ToolChoice.model_validate(named if self.type == "tool" else self.type)


class CountBody(StreamedBody):
    messages: Messages  # with the system prompt
    system: Any = None
    cache_control: Any = None
    stop_sequences: Stops = Field(default_factory=list)
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None

    ENDS_WITH_DONE: ClassVar = False
    FIELDS: ClassVar = {"stop": "stop_sequences", "response_format": "output_config.format"}
    ABSENT: ClassVar = ("n", "echo", "logprobs", "top_logprobs", "max_completion_tokens", *FIELDS)
    UNSUPPORTED: ClassVar[dict[str, list[object]]] = {
        "compaction": [],
        "container": [],
        "mcp_servers": [[]],
        "thread": [],
    }

    @model_validator(mode="wrap")
    @classmethod
    def _in_chats_terms(cls, data: Any, parse: Any) -> Any:
        if not isinstance(data, dict):
            return parse(data)
        cls.refuse_absent(data)
        reader, data = Reader(), {key: value for key, value in data.items() if value is not None}
        if "messages" not in data:
            raise field_error("messages", "is required")
        if not (messages := reader.messages(data["messages"])):
            raise field_error("messages", "should have at least one")
        if messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
            if messages[-1]["content"]:
                data["continue_final_message"] = True
            else:
                messages.pop()
        with by_hand("system"):
            data["messages"] = reader.system(data.pop("system", [])) + messages
        data["tools"] = reader.tools(data.get("tools", []))
        with by_hand("cache_control"):
            reader.note_cache(data)
        data.setdefault("prompt_cache_options", {"ttl": reader.keep_seconds})
        if data.get("service_tier") == "standard_only":
            data["service_tier"] = "default"
        if "tool_choice" in data:
            with by_hand("tool_choice"):
                choosing = Choosing.model_validate(data["tool_choice"])
            data["tool_choice"] = choosing.in_chats_terms()
            data["parallel_tool_calls"] = not choosing.disable_parallel_tool_use
        body = parse(data)
        format = body.output_config.format or body.output_format or body.response_format
        return body.model_copy(update={"stop": body.stop_sequences, "response_format": format})

    @property
    def template_values(self) -> Json:
        thinks, effort = self.thinking.type != "disabled", self.output_config.effort
        values = dict.fromkeys(THINKING_SWITCHES, thinks)
        return values | ({"reasoning_effort": effort} if effort else {}) | super().template_values

    def prompts(self) -> Sequence[Prompt]:
        return [Chat.model_construct(messages=self.messages)]

    def whole(self, head: Head, choices: Sequence[CompletionDelta]) -> Json:
        list((writer := self.writer(head)).add(choices[0]))
        return writer.message()

    def writer(self, head: Head) -> MessageWriter:
        return MessageWriter(head)


class MessagesBody(CountBody):
    max_tokens: Positive
