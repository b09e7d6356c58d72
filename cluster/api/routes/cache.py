"""The caller's cache."""

from fastapi import APIRouter, Response

from cluster.api.access import Calling, CallingTenant, Cluster
from cluster.api.envelope import json_response
from cluster.protocol.messages import Chat, OnePrompt, parse_prompt
from cluster.protocol.options import CacheOptions, Queries
from cluster.requests.request import GenerationRequest
from cluster.tenants.records import Tenant

routes = APIRouter(prefix="/v1/cache")


class PromptBody(OnePrompt, CacheOptions):
    def request(self, tenant: Tenant, key: str) -> GenerationRequest:
        prompt = Chat(messages=self.messages) if self.messages else parse_prompt(self.prompt)
        return GenerationRequest.to_prewarm(tenant, key, prompt, self)


@routes.post("/query")
async def query(body: Queries, tenant: CallingTenant, cluster: Cluster) -> Response:
    cluster.generator.check_model(tenant, body.model)
    return json_response({"results": await cluster.cache.query(tenant, body.parsed(), body)})


@routes.post("/prewarm")
async def prewarm(
    body: PromptBody, tenant: CallingTenant, caller: Calling, cluster: Cluster
) -> Response:
    request = body.request(tenant, caller.key)
    return json_response(await cluster.generator.prewarm(request), headers=request.headers)


@routes.post("/explain")
async def explain(
    body: PromptBody, tenant: CallingTenant, caller: Calling, cluster: Cluster
) -> Response:
    request, model = (
        body.request(tenant, caller.key),
        await cluster.generator.model_for(tenant, body.model),
    )
    return json_response(await cluster.explainer.explain(request, model, reveal=caller.admin))


@routes.get("/tree")
async def tree(tenant: CallingTenant, cluster: Cluster) -> Response:
    return json_response({"nodes": await cluster.cache.tree(tenant)})
