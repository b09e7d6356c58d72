"""OpenAI's completions, chat completions and models."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field, StrictBool

from cluster.api.access import CallingKey, CallingTenant, Cluster
from cluster.api.envelope import json_response
from cluster.api.streaming import EventStream
from cluster.requests.call import Call
from cluster.requests.options import MAX_CHOICES, Chat, Messages, Options
from cluster.requests.results import Piece, count_tokens, join
from cluster.services import Services
from cluster.validation import Model

routes = APIRouter(prefix="/v1")
Json = dict[str, Any]

COMPLETION_MAX_TOKENS = 16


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


class StreamOptions(Model):
    include_usage: StrictBool = False
    include_obfuscation: StrictBool = False  # pads events, and changes no output


class Body(Options):
    stream: StrictBool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class CompletionBody(Body):
    prompt: Annotated[
        list[str | list[int]], BeforeValidator(_as_batch), Field(max_length=MAX_CHOICES)
    ]


class ChatBody(Body):
    messages: Messages


@dataclass(frozen=True)
class Dialect:
    """How a route words its response."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[Piece], Json]
    chunk: Callable[[Piece], Json]
    opening: Json | None = None  # of each choice in a stream


COMPLETION = Dialect(
    "cmpl",
    "text_completion",
    "text_completion",
    whole=lambda piece: {"text": piece["text"]},
    chunk=lambda piece: {"text": piece["text"]},
)
CHAT = Dialect(
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    whole=lambda piece: {"message": {"role": "assistant", "content": piece["text"]}},
    chunk=lambda piece: {"delta": {"content": piece["text"]}},
    opening={"delta": {"role": "assistant", "content": ""}},
)


@routes.post("/completions")
async def completions(
    body: CompletionBody, tenant: CallingTenant, key: CallingKey, cluster: Cluster
) -> Response:
    call = Call(tenant, key, body.prompt, body, body.stream, COMPLETION_MAX_TOKENS)
    return await _respond(cluster, call, body, COMPLETION)


@routes.post("/chat/completions")
async def chat(
    body: ChatBody, tenant: CallingTenant, key: CallingKey, cluster: Cluster
) -> Response:
    call = Call(tenant, key, [Chat(messages=body.messages)], body, body.stream)
    return await _respond(cluster, call, body, CHAT)


@routes.get("/models")
async def models(tenant: CallingTenant, cluster: Cluster) -> Json:
    return {"object": "list", "data": [_model(name) for name in cluster.settings.model_names]}


@routes.get("/models/{name:path}")
async def model(name: str, tenant: CallingTenant, cluster: Cluster) -> Json:
    return _model(cluster.generator.check_model(name))


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "warmfront"}


async def _respond(cluster: Services, call: Call, body: Body, dialect: Dialect) -> Response:
    head = {
        "id": f"{dialect.id_prefix}-{call.id}",
        "object": dialect.chunk_object if body.stream else dialect.whole_object,
        "created": int(time.time()),
        "model": cluster.generator.check_model(body.model),
        "service_tier": call.service_tier,
    }
    pieces = cluster.generator.pieces(call)
    # Until the first token an error can still be a status, and the replica isn't certain.
    first = await anext(pieces)
    headers = {"x-replica": first["replica"], **call.headers}
    if body.stream:
        return EventStream(_chunks(first, pieces, head, body, dialect), pieces, headers)
    whole = join([first, *[piece async for piece in pieces]])
    choices = [_choice(p["index"], dialect.whole(p), p["finish_reason"]) for p in whole]
    headers["x-replica"] = whole[0]["replica"]
    return json_response(head | {"choices": choices, "usage": _usage(whole, body.n)}, 200, headers)


async def _chunks(
    first: Piece, rest: AsyncGenerator[Piece], head: Json, body: Body, dialect: Dialect
) -> AsyncIterator[Json]:
    if body.stream_options.include_usage:
        head = head | {"usage": None}
    if dialect.opening:  # OpenAI's stream helper needs the choices to begin in order.
        for index in range(body.n):
            yield head | {"choices": [_choice(index, dialect.opening)]}
    seen: list[Piece] = []
    piece: Piece | None = first
    while piece:
        if piece["text"] or piece["finish_reason"]:
            choice = _choice(piece["index"], dialect.chunk(piece), piece["finish_reason"])
            yield head | {"choices": [choice]}
        seen.append(piece)
        piece = await anext(rest, None)
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": _usage(join(seen), body.n)}


def _choice(index: int, content: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(choices: Sequence[Piece], n: int) -> Json:
    tokens = count_tokens(choices, n)
    return {
        "prompt_tokens": tokens.prompt,
        "completion_tokens": tokens.completion,
        "total_tokens": tokens.prompt + tokens.completion,
        "prompt_tokens_details": {"cached_tokens": tokens.cached},
    }
