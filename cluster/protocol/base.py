"""What the bodies of all routes share: each is a generation's options, and words its answer."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Sequence
from typing import ClassVar, Literal, NamedTuple, Protocol

from pydantic import Field, StrictBool

from cluster import offload
from cluster.errors import RequestError
from cluster.protocol.lenient import ClientModel
from cluster.protocol.messages import Prompt
from cluster.protocol.options import Options
from cluster.protocol.results import CompletionDelta
from cluster.validation import Json

_to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class StreamOptions(ClientModel):
    PATH = "stream_options."

    include_usage: StrictBool = False
    continuous_usage_stats: StrictBool = False  # vLLM's
    include_obfuscation: StrictBool = False  # pads events, and changes no output


class Head(NamedTuple):
    """What an answer says of its request."""

    id: str
    created: int
    model: str
    service_tier: str


class EventWriter(Protocol):
    """Words one stream. The same head and deltas always give the same events."""

    def opening(self) -> Iterable[Json]: ...

    def add(self, delta: CompletionDelta) -> Iterable[Json]: ...

    def closing(self, error: RequestError | None = None) -> Iterable[Json]: ...


class Body(Options, ABC):
    @abstractmethod
    def prompts(self) -> Sequence[Prompt]: ...

    @abstractmethod
    def whole(self, head: Head, choices: Sequence[CompletionDelta]) -> Json: ...


class Sliced(NamedTuple):
    """A long list or string in an answer. Each slice is made only when it can be sent."""

    brackets: Literal["[]", '""']
    slices: Iterable[Sequence[object]]


class StreamedBody(Body):
    stream: StrictBool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    ENDS_WITH_DONE: ClassVar = True

    def sliced(self, head: Head, choices: Sequence[CompletionDelta]) -> Json:
        """`whole`, for an answer that may be too large to word at once."""
        return self.whole(head, choices)

    @abstractmethod
    def writer(self, head: Head) -> EventWriter: ...


async def events_of(
    tenant: str,
    writer: EventWriter,
    first: Iterable[CompletionDelta],
    rest: AsyncIterable[CompletionDelta],
    failure: RequestError | None = None,
) -> AsyncGenerator[Json]:
    async def worded(delta: CompletionDelta) -> Iterable[Json]:
        if "logprobs" in delta and offload.is_large(delta):
            return await offload.in_thread(tenant, lambda: list(writer.add(delta)))
        return writer.add(delta)

    for event in writer.opening():
        yield event
    for delta in first:
        for event in await worded(delta):
            yield event
    try:
        async for delta in rest:
            for event in await worded(delta):
                yield event
    except RequestError as error:
        failure = error
    for event in writer.closing(failure):
        yield event


def event_lines(*events: Json) -> bytes:
    names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    return "".join(map("{}data: {}\n\n".format, names, map(_to_json, events))).encode()
