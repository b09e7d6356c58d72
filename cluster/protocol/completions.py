"""Completions, chat completions, and the handle's own way to ask for one as a job."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator

from cluster.errors import RequestError
from cluster.protocol.base import Body, Head, Sliced, StreamedBody
from cluster.protocol.messages import Chat, Messages, Prompt, parse_prompt
from cluster.protocol.options import MAX_CHOICES
from cluster.protocol.results import CompletionDelta, Tally, result_of
from cluster.text.logprobs import Logprob
from cluster.validation import Json


class ChoicesBody(StreamedBody):
    ID_PREFIX: ClassVar[str]
    OBJECTS: ClassVar[tuple[str, str]]  # whole, and streamed
    OPENING: ClassVar[Json | None] = None  # of each choice in a stream

    @abstractmethod
    def content(self, delta: CompletionDelta) -> Json: ...

    def whole(self, head: Head, choices: Sequence[CompletionDelta]) -> Json:
        answer = self.sliced(head, choices)
        return answer | {"choices": [choice for (choice,) in answer["choices"].slices]}

    def sliced(self, head: Head, choices: Sequence[CompletionDelta]) -> Json:
        worded = ([_choice(each["index"], self.content(each), each)] for each in choices)
        usage = _usage(Tally(self.n, choices))
        return self.frame(head) | {"choices": Sliced("[]", worded), "usage": usage}

    def writer(self, head: Head) -> "ChunkWriter":
        return ChunkWriter(self, head)

    def frame(self, head: Head) -> Json:
        named = {"id": f"{self.ID_PREFIX}-{head.id}", "object": self.OBJECTS[self.stream]}
        return head._asdict() | named


class ChunkWriter:
    """Implements `EventWriter`."""

    def __init__(self, body: ChoicesBody, head: Head) -> None:
        self._body, self._asked, self._tally = body, body.stream_options, Tally(body.n)
        self._frame = body.frame(head) | ({"usage": None} if self._asked.include_usage else {})

    def opening(self) -> Iterator[Json]:
        """OpenAI's stream helper needs the choices to begin in order."""
        for index in range(self._body.n) if self._body.OPENING else ():
            yield self._frame | {"choices": [_choice(index, self._body.OPENING or {})]}

    def add(self, delta: CompletionDelta) -> Iterator[Json]:
        self._tally.add(delta)
        if any(map(delta.get, ("text", "finish_reason", "reasoning", "tool_calls", "logprobs"))):
            usage = {"usage": _usage(self._tally)} if self._asked.continuous_usage_stats else {}
            choice = _choice(delta["index"], self._body.content(delta), delta)
            yield self._frame | {"choices": [choice], **usage}

    def closing(self, error: RequestError | None = None) -> Iterator[Json]:
        if error:
            raise error
        if self._asked.include_usage:
            yield self._frame | {"choices": [], "usage": _usage(self._tally)}


def _as_batch(prompt: object) -> list[object]:
    def single(value: object) -> bool:
        return isinstance(value, str) or (
            isinstance(value, list) and all(type(token) is int for token in value)
        )

    if single(prompt):
        return [prompt]
    if isinstance(prompt, list) and len(prompt) > MAX_CHOICES:
        raise ValueError(f"may be a list of at most {MAX_CHOICES} prompts")
    if isinstance(prompt, list) and all(map(single, prompt)):
        return prompt
    raise ValueError("should be a string, a list of token ids, or a list of either")


class CompletionBody(ChoicesBody):
    prompt: Annotated[list[str | list[int]], BeforeValidator(_as_batch)]

    ID_PREFIX = "cmpl"
    OBJECTS = "text_completion", "text_completion"
    DEFAULT_MAX_TOKENS = 16

    def prompts(self) -> Sequence[Prompt]:
        return self.prompt

    def content(self, delta: CompletionDelta) -> Json:
        if "logprobs" not in delta:
            return {"text": delta["text"]}
        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in delta["logprobs"]:
            logprobs["tokens"].append(entry["token"])
            logprobs["token_logprobs"].append(entry["logprob"])
            logprobs["top_logprobs"].append(_likeliest_and_chosen(entry))
            logprobs["text_offset"].append(entry["text_offset"])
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

    def prompts(self) -> Sequence[Prompt]:
        return [Chat.model_construct(messages=self.messages)]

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


class HandleBody(Body):
    prompt: Annotated[Any, AfterValidator(parse_prompt)]

    def prompts(self) -> Sequence[Prompt]:
        return [self.prompt]

    def whole(self, head: Head, choices: Sequence[CompletionDelta]) -> Json:
        return dict(result_of(choices))
