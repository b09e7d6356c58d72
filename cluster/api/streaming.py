"""Answers a generation on its own connection, whole or as server-sent events."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from fastapi import Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from cluster import offload
from cluster.api.envelope import sized_response
from cluster.errors import InternalError, RequestError, TooLargeError
from cluster.protocol.base import StreamedBody, event_lines, events_of
from cluster.protocol.results import collect
from cluster.requests.request import GenerationRequest
from cluster.services import Services
from cluster.validation import Json

logger = logging.getLogger("ray.serve")

DONE, KEEPALIVE = b"data: [DONE]\n\n", b": keepalive\n\n"
# Serve's proxy never makes us wait for a slow reader, so this much can pile up for one there.
MAX_STREAM_BYTES = 256 * 2**20

Vet = Callable[[Json], Awaitable[None]]  # sees the whole answer, or each event, before it is sent


async def answer(
    cluster: Services, body: StreamedBody, request: GenerationRequest, vet: Vet | None = None
) -> Response:
    generator = cluster.generator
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

    async def events(stream: EventStream) -> AsyncGenerator[Json]:
        async with aclosing(generator.generate(request)) as rest:
            first, failure = [], None
            try:  # Until the first token an error can be a status, and the replica isn't certain.
                first.append(await anext(rest))
                stream.headers.update({"x-replica": first[0]["replica"], **request.headers})
            except RequestError as error:
                if not stream.started:
                    raise
                failure = error
            async for event in events_of(tenant, body.writer(head), first, rest, failure):
                if vet:
                    await vet(event)
                yield event

    keepalive = cluster.settings.gateway.stream_keepalive
    return EventStream(tenant, events, keepalive, DONE * body.ENDS_WITH_DONE, lazy=True)


class EventStream(StreamingResponse):
    """Sends events as JSON, and a comment whenever it has been silent for `keepalive` seconds.

    If it is `lazy`, its status waits for the first of either, and an error before that is raised.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        tenant: str,
        events: Callable[["EventStream"], AsyncGenerator[Json]],
        keepalive: float | None,
        ending: bytes = b"",
        *,
        lazy: bool = False,
    ) -> None:
        super().__init__([], headers={"cache-control": "no-cache"})
        self._tenant, self._events, self._keepalive = tenant, events, keepalive
        self._ending, self._lazy, self.started = ending, lazy, False
        self._sending, self._sent_at = asyncio.Lock(), time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Both kinds of server cancel this if the client leaves."""
        if not self._lazy:
            await self._send(send, b"")
        comments = self._keepalive and asyncio.create_task(self._keep_alive(send, self._keepalive))
        try:
            last = await self._send_events(send)
        finally:
            if comments:
                comments.cancel()
        await send({"type": "http.response.body", "body": last + self._ending})

    async def _send_events(self, send: Send) -> bytes:
        """Returns the event of the error that ended them, if any."""
        room = MAX_STREAM_BYTES
        try:
            async with aclosing(self._events(self)) as events:
                async for event in events:
                    line = await offload.in_process(self._tenant, event_lines, event)
                    if (room := room - len(line)) < 0:
                        problem = f"may have {MAX_STREAM_BYTES >> 20} MiB; lower n or logprobs"
                        raise TooLargeError(problem, param="stream")
                    await self._send(send, line)
        except Exception as error:
            if not self.started:
                raise
            if not isinstance(error, RequestError):
                logger.exception("A stream failed.")
            event = (error if isinstance(error, RequestError) else InternalError()).event()
            # The clients of a stream without a last line go by its events' names.
            return event_lines(event if self._ending else {"type": "error"} | event)
        return b""

    async def _keep_alive(self, send: Send, seconds: float) -> None:
        while True:
            await asyncio.sleep(self._sent_at + seconds - time.monotonic())
            if time.monotonic() >= self._sent_at + seconds:
                await self._send(send, KEEPALIVE)

    async def _send(self, send: Send, lines: bytes) -> None:
        async with self._sending:
            if not self.started:
                self.started = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                )
            await send({"type": "http.response.body", "body": lines, "more_body": True})
            self._sent_at = time.monotonic()
