"""OpenAI's routes for generating, and its list of models."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Response

from cluster.api.access import CallingKey, CallingTenant, Cluster
from cluster.api.envelope import json_response
from cluster.api.streaming import EventStream
from cluster.dialects.base import Body, Json
from cluster.dialects.completions import ChatBody, CompletionBody
from cluster.dialects.responses import ResponsesBody
from cluster.requests.results import Piece, join
from cluster.services import Services
from cluster.tenants.settings import Tenant

routes = APIRouter(prefix="/v1")


@routes.post("/completions")
async def completions(
    body: CompletionBody, tenant: CallingTenant, key: CallingKey, cluster: Cluster
) -> Response:
    return await _respond(cluster, tenant, key, body)


@routes.post("/chat/completions")
async def chat(
    body: ChatBody, tenant: CallingTenant, key: CallingKey, cluster: Cluster
) -> Response:
    return await _respond(cluster, tenant, key, body)


@routes.post("/responses")
async def responses(
    body: ResponsesBody, tenant: CallingTenant, key: CallingKey, cluster: Cluster
) -> Response:
    return await _respond(cluster, tenant, key, body)


@routes.get("/models")
async def models(tenant: CallingTenant, cluster: Cluster) -> Json:
    names = cluster.generator.model_names(tenant)
    return {"object": "list", "data": [_model(name, tenant, cluster) for name in names]}


@routes.get("/models/{name:path}")
async def model(name: str, tenant: CallingTenant, cluster: Cluster) -> Json:
    return _model(cluster.generator.check_model(tenant, name), tenant, cluster)


def _model(name: str, tenant: Tenant, cluster: Services) -> Json:
    card = {"id": name, "object": "model", "created": 0, "owned_by": "warmfront"}
    if name in tenant.settings.adapters:
        card |= {"owned_by": tenant.name, "parent": cluster.settings.model_names[0]}
    return card


async def _respond(cluster: Services, tenant: Tenant, key: str, body: Body) -> Response:
    call, model = body.call(tenant, key), cluster.generator.check_model(tenant, body.model)
    rest = cluster.generator.pieces(call)
    # Until the first token an error can still be a status, and the replica isn't certain.
    first = await anext(rest)
    headers = {"x-replica": first["replica"], **call.headers}

    async def pieces() -> AsyncIterator[Piece]:
        yield first
        async for piece in rest:
            yield piece

    if body.stream:
        return EventStream(body.events(call, model, pieces()), rest, headers, body.ENDS_WITH_DONE)
    choices = join([piece async for piece in pieces()])
    headers["x-replica"] = choices[0]["replica"]
    return json_response(body.whole(call, model, choices), 200, headers)
