"""Answers a generation on its own connection, whole or as server-sent events."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from cluster import offload
from cluster.api.envelope import sized_response
from cluster.errors import InternalError, RequestError, TooLargeError
from cluster.protocol.base import StreamedBody, event_lines, events_of
from cluster.protocol.results import collect
from cluster.requests.generation import Generator
from cluster.requests.request import GenerationRequest
from cluster.validation import Json

logger = logging.getLogger("ray.serve")

DONE = b"data: [DONE]\n\n"
# Serve's proxy never makes us wait for a slow reader, so this much can pile up for one there.
MAX_STREAM_BYTES = 256 * 2**20

Vet = Callable[[Json], Awaitable[None]]  # sees the whole answer, or each event, before it is sent


async def answer(
    generator: Generator, body: StreamedBody, request: GenerationRequest, vet: Vet | None = None
) -> Response:
    head = request.head(generator.check_model(request.tenant, body.model))
    tenant, scored = request.tenant.name, body.logprobs is not None
    if not body.stream:
        choices = await collect(generator.generate(request), packed=scored)
        if scored:
            whole = await offload.in_thread(tenant, body.sliced, head, choices)
        else:
            whole = body.whole(head, choices)
        if vet:
            await vet(whole)
        return sized_response(
            tenant, whole, 200, {"x-replica": choices[0]["replica"], **request.headers}
        )
    # Until the first token an error can still be a status, and the replica isn't certain.
    first = await anext(rest := generator.generate(request))
    events = events_of(tenant, body.writer(head), [first], rest)
    headers = {"x-replica": first["replica"], **request.headers}
    return EventStream(tenant, events, rest, headers, body.ENDS_WITH_DONE, vet)


class EventStream(StreamingResponse):
    """Sends `events` as JSON, and closes `source`, which they are made from, however it ends."""

    media_type = "text/event-stream"

    def __init__(
        self,
        tenant: str,
        events: AsyncGenerator[Json],
        source: AsyncGenerator[Any],
        headers: Mapping[str, str],
        ends_with_done: bool,
        vet: Vet | None = None,
    ) -> None:
        super().__init__([], headers={"cache-control": "no-cache", **headers})
        self._events, self._source, self._vet = events, source, vet
        self._tenant, self._ending = tenant, DONE * ends_with_done

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            # Both kinds of server cancel this if the client leaves.
            await self.stream_response(send)

    async def stream_response(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        room, last = MAX_STREAM_BYTES, b""
        try:
            async for event in self._events:
                if self._vet:
                    await self._vet(event)
                line = await offload.in_process(self._tenant, event_lines, event)
                if (room := room - len(line)) < 0:
                    problem = f"a stream may have {MAX_STREAM_BYTES >> 20} MiB; lower n or logprobs"
                    raise TooLargeError(problem, param="stream")
                await send({"type": "http.response.body", "body": line, "more_body": True})
        except RequestError as error:  # The status has been sent, so the error is an event.
            last = event_lines(error.envelope())
        except Exception:
            logger.exception("A stream failed.")
            last = event_lines(InternalError().envelope())
        await send({"type": "http.response.body", "body": last + self._ending})
