"""Answers a generation on its own connection."""

from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi import Response

from cluster.api.envelope import json_response
from cluster.api.streaming import EventStream
from cluster.dialects.base import StreamedBody
from cluster.requests.call import Call
from cluster.requests.generation import Generator
from cluster.requests.results import Piece, join
from cluster.validation import Json


async def _as_it_is(answer: Json) -> Json:
    return answer


async def answer(
    generator: Generator,
    body: StreamedBody,
    call: Call,
    vet: Callable[[Json], Awaitable[Json]] = _as_it_is,
) -> Response:
    """`vet` sees the whole answer, or each event, before it is sent."""
    model, rest = generator.check_model(call.tenant, body.model), generator.pieces(call)
    # Until the first token an error can still be a status, and the replica isn't certain.
    first = await anext(rest)
    headers = {"x-replica": first["replica"], **call.headers}

    async def pieces() -> AsyncIterator[Piece]:
        yield first
        async for piece in rest:
            yield piece

    if body.stream:
        events = (await vet(event) async for event in body.events(call, model, pieces()))
        return EventStream(events, rest, headers, body.ENDS_WITH_DONE)
    choices = join([piece async for piece in pieces()])
    headers["x-replica"] = choices[0]["replica"]
    return json_response(await vet(body.whole(call, model, choices)), 200, headers)
