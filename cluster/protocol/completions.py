"""Completions and chat completions."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from cluster.protocol.base import StreamedBody
from cluster.protocol.messages import Chat, Messages
from cluster.protocol.options import MAX_CHOICES
from cluster.protocol.results import CompletionDelta, Tally
from cluster.requests.request import GenerationRequest
from cluster.tenants.records import Tenant
from cluster.text.logprobs import Logprob
from cluster.validation import Json

COMPLETION_MAX_TOKENS = 16


class ChoicesBody(StreamedBody):
    ID_PREFIX: ClassVar[str]
    OBJECTS: ClassVar[tuple[str, str]]  # whole, and streamed
    OPENING: ClassVar[Json | None] = None  # of each choice in a stream

    @abstractmethod
    def content(self, delta: CompletionDelta) -> Json: ...

    def whole(
        self, call: GenerationRequest, model: str, choices: Sequence[CompletionDelta]
    ) -> Json:
        worded = [_choice(each["index"], self.content(each), each) for each in choices]
        return self._head(call, model) | {
            "choices": worded,
            "usage": _usage(Tally(self.n, choices)),
        }

    async def events(
        self, call: GenerationRequest, model: str, deltas: AsyncIterator[CompletionDelta]
    ) -> AsyncIterator[Json]:
        head, tally, asked = self._head(call, model), Tally(self.n), self.stream_options
        head |= {"usage": None} if asked.include_usage else {}
        for index in range(self.n) if self.OPENING else ():
            # OpenAI's stream helper needs the choices to begin in order.
            yield head | {"choices": [_choice(index, self.OPENING or {})]}
        async for delta in deltas:
            tally.add(delta)
            usage = {"usage": _usage(tally)} if asked.continuous_usage_stats else {}
            if any(
                map(delta.get, ("text", "finish_reason", "reasoning", "tool_calls", "logprobs"))
            ):
                yield (
                    head
                    | {"choices": [_choice(delta["index"], self.content(delta), delta)]}
                    | usage
                )
        if asked.include_usage:
            yield head | {"choices": [], "usage": _usage(tally)}

    def _head(self, call: GenerationRequest, model: str) -> Json:
        return {
            "id": f"{self.ID_PREFIX}-{call.id}",
            "object": self.OBJECTS[self.stream],
            "created": call.created,
            "model": model,
            "service_tier": call.service_tier,
        }


def _as_batch(prompt: object) -> list[object]:
    def single(value: object) -> bool:
        return isinstance(value, str) or (
            isinstance(value, list) and all(type(token) is int for token in value)
        )

    if single(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(single, prompt)):
        return prompt
    raise ValueError("should be a string, a list of token ids, or a list of either")


class CompletionBody(ChoicesBody):
    prompt: Annotated[
        list[str | list[int]], BeforeValidator(_as_batch), Field(max_length=MAX_CHOICES)
    ]

    ID_PREFIX = "cmpl"
    OBJECTS = "text_completion", "text_completion"

    def call(self, tenant: Tenant, key: str) -> GenerationRequest:
        return GenerationRequest(tenant, key, self.prompt, self, self.stream, COMPLETION_MAX_TOKENS)

    def content(self, delta: CompletionDelta) -> Json:
        if (entries := delta.get("logprobs")) is None:
            return {"text": delta["text"]}
        logprobs = {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": list(map(_likeliest_and_chosen, entries)),
            "text_offset": [entry["text_offset"] for entry in entries],
        }
        return {"text": delta["text"], "logprobs": logprobs}


def _likeliest_and_chosen(entry: Logprob) -> Json | None:
    if entry["logprob"] is None:
        return None
    top: Json = {}
    for each in (*entry["top_logprobs"], entry):
        top.setdefault(each["token"], each["logprob"])  # Two tokens may be spelled alike.
    return top


class ChatBody(ChoicesBody):
    messages: Messages

    ID_PREFIX = "chatcmpl"
    OBJECTS = "chat.completion", "chat.completion.chunk"
    OPENING: ClassVar = {"delta": {"role": "assistant", "content": ""}}

    def call(self, tenant: Tenant, key: str) -> GenerationRequest:
        return GenerationRequest(tenant, key, [Chat(messages=self.messages)], self, self.stream)

    def content(self, delta: CompletionDelta) -> Json:
        said: Json = {"content": delta["text"]}
        said |= {key: value for key in ("reasoning", "tool_calls") if (value := delta.get(key))}
        if not delta["text"] and len(said) > 1:
            said["content"] = None
        if not self.stream and "tool_calls" in said:
            keys = "id", "type", "function"
            said["tool_calls"] = [{key: call[key] for key in keys} for call in said["tool_calls"]]
        content: Json = (
            {"delta": said} if self.stream else {"message": {"role": "assistant"} | said}
        )
        if "logprobs" in delta:
            content["logprobs"] = {"content": chat_logprobs(delta), "refusal": None}
        return content


def chat_logprobs(delta: CompletionDelta) -> list[Json]:
    return [
        {key: value for key, value in entry.items() if key not in ("token_id", "text_offset")}
        for entry in delta.get("logprobs", [])
    ]


def _choice(index: int, content: Json, delta: CompletionDelta | None = None) -> Json:
    reason = delta["finish_reason"] if delta else None
    return {"index": index, "logprobs": None, **content, "finish_reason": reason}


def _usage(tally: Tally) -> Json:
    tokens, thought = tally.tokens, tally.reasoning_tokens
    return {
        "prompt_tokens": tokens.prompt,
        "completion_tokens": tokens.completion,
        "total_tokens": tokens.prompt + tokens.completion,
        "prompt_tokens_details": {"cached_tokens": tokens.cached},
        **({"completion_tokens_details": {"reasoning_tokens": thought}} if thought else {}),
    }
