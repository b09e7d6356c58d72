"""Embeddings and reranking."""

from collections.abc import AsyncIterator, Iterator

from fastapi import APIRouter, Response
from msgspec.json import encode
from starlette.responses import StreamingResponse

from cluster import offload
from cluster.api.parsing import body_of
from cluster.api.routes.jobs import Asker, Asking, PolledRoute, accepted
from cluster.protocol.embeddings import EMBEDDINGS, EmbeddingsBody, Pooled, PoolingBody
from cluster.protocol.rerank import RERANK_PATHS, RerankBody
from cluster.requests.pooling import PoolingRequest, is_large

routes = APIRouter(route_class=PolledRoute)

_PART_BYTES = 2**18


@routes.post(EMBEDDINGS)
async def embeddings(body: EmbeddingsBody, asker: Asker) -> Response:
    return await _answer(EMBEDDINGS, body, asker)


async def rerank(body: RerankBody, asker: Asker) -> Response:
    return await _answer(RERANK_PATHS[0], body, asker)


for path in RERANK_PATHS:
    routes.post(path)(rerank)


async def _answer(route: str, body: PoolingBody, asker: Asking) -> Response:
    if not asker.synchronous:
        asker.cluster.registry.resolve(asker.tenant, body.model)
        return accepted(await asker.submit(asker.job(route, await body_of(asker.request))))
    request = PoolingRequest(asker.tenant, asker.key, body)
    pooled = await asker.cluster.jobs.pooler.pool(request)
    headers, parts = {"x-replica": pooled.replica, **request.headers}, _parts(body, pooled)
    if not is_large(pooled) and not offload.is_large(body):
        return Response(b"".join(parts), 200, headers, "application/json")

    async def stream() -> AsyncIterator[bytes]:
        while part := await offload.in_thread(asker.tenant.name, next, parts, b""):
            yield part

    return StreamingResponse(stream(), 200, headers, "application/json")


def _parts(body: PoolingBody, pooled: Pooled) -> Iterator[bytes]:
    """By msgspec, which spells floats ten times as fast as `json` does."""
    text = bytearray(encode(body.around_items(pooled) | {body.LIST: []})[:-2])
    for number, item in enumerate(body.items(pooled)):
        text += b"," * (number > 0) + encode(item)
        if len(text) > _PART_BYTES:
            yield bytes(text)
            text.clear()
    yield bytes(text + b"]}")
