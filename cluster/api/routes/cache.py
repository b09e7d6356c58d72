"""The caller's cache."""

from fastapi import APIRouter, Response

from cluster import offload
from cluster.api.access import Calling, CallingTenant, Cluster
from cluster.api.envelope import json_response, sized_response
from cluster.api.parsing import TenantRoute
from cluster.protocol.auxiliary import PromptBody
from cluster.protocol.options import Queries
from cluster.requests.request import GenerationRequest
from cluster.tenants.records import Tenant

routes = APIRouter(prefix="/v1/cache", route_class=TenantRoute)


@routes.post("/query")
async def query(body: Queries, tenant: CallingTenant, cluster: Cluster) -> Response:
    found = await cluster.cache.query(tenant, body.parsed(), body)
    return sized_response(tenant.name, {"results": found})


@routes.post("/prewarm")
async def prewarm(
    body: PromptBody, tenant: CallingTenant, caller: Calling, cluster: Cluster
) -> Response:
    request = await _request(body, tenant, caller.key)
    return json_response(await cluster.generator.prewarm(request), headers=request.headers)


@routes.post("/explain")
async def explain(
    body: PromptBody, tenant: CallingTenant, caller: Calling, cluster: Cluster
) -> Response:
    request = await _request(body, tenant, caller.key)
    return json_response(await cluster.explainer.explain(request, reveal=caller.admin))


@routes.get("/tree")
async def tree(tenant: CallingTenant, cluster: Cluster, model: str | None = None) -> Response:
    return sized_response(tenant.name, {"nodes": await cluster.cache.tree(tenant, model)})


async def _request(body: PromptBody, tenant: Tenant, key: str) -> GenerationRequest:
    prompt = await offload.in_thread(tenant.name, body.parsed, large=offload.is_large(body))
    return GenerationRequest.to_prewarm(tenant, key, prompt, body)
