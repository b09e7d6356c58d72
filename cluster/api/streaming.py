"""Server-sent events."""

import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from cluster.api.envelope import json_response
from cluster.errors import InternalError, RequestError, TooLargeError
from cluster.protocol.base import StreamedBody
from cluster.protocol.results import CompletionDelta, join
from cluster.requests.generation import Generator
from cluster.requests.request import GenerationRequest
from cluster.validation import Json

logger = logging.getLogger("ray.serve")
DONE = "data: [DONE]\n\n"
# Serve never makes us wait for a slow reader, so this is also the most that can pile up for one.
MAX_STREAM_BYTES = 256 * 2**20


class EventStream(StreamingResponse):
    """Sends `events` as JSON, and closes `source`, which they are made from, however it ends."""

    media_type = "text/event-stream"

    def __init__(
        self,
        events: AsyncIterator[dict[str, Any]],
        source: AsyncGenerator[Any],
        headers: Mapping[str, str],
        ends_with_done: bool,
    ) -> None:
        content = _encode(events, ends_with_done)
        super().__init__(content, headers={"cache-control": "no-cache", **headers})
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            await super().__call__(scope, receive, send)


async def _encode(
    events: AsyncIterator[dict[str, Any]], ends_with_done: bool
) -> AsyncIterator[str]:
    room = MAX_STREAM_BYTES
    try:
        async for event in events:
            if (room := room - len(line := event_line(event))) < 0:
                problem = f"a stream may have {MAX_STREAM_BYTES >> 20} MiB; lower n or logprobs"
                raise TooLargeError(problem, param="stream")
            yield line
    except RequestError as error:  # The status has been sent, so the error is an event.
        yield event_line(error.envelope())
    except Exception:
        logger.exception("A stream failed.")
        yield event_line(InternalError().envelope())
    if ends_with_done:
        yield DONE


def event_line(event: dict[str, Any]) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, allow_nan=False, separators=(',', ':'))}\n\n"


async def _as_it_is(answer: Json) -> Json:
    return answer


async def answer(
    generator: Generator,
    body: StreamedBody,
    call: GenerationRequest,
    vet: Callable[[Json], Awaitable[Json]] = _as_it_is,
) -> Response:
    """`vet` sees the whole answer, or each event, before it is sent."""
    model, rest = generator.check_model(call.tenant, body.model), generator.deltas(call)
    # Until the first token an error can still be a status, and the replica isn't certain.
    first = await anext(rest)
    headers = {"x-replica": first["replica"], **call.headers}

    async def deltas() -> AsyncIterator[CompletionDelta]:
        yield first
        async for delta in rest:
            yield delta

    if body.stream:
        events = (await vet(event) async for event in body.events(call, model, deltas()))
        return EventStream(events, rest, headers, body.ENDS_WITH_DONE)
    choices = join([delta async for delta in deltas()])
    headers["x-replica"] = choices[0]["replica"]
    return json_response(await vet(body.whole(call, model, choices)), 200, headers)
