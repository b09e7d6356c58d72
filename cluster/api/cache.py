"""The caller's cache."""

from typing import Any, Self

from fastapi import APIRouter, Response
from pydantic import model_validator

from cluster.api.access import CallingKey, CallingTenant, Cluster
from cluster.api.envelope import json_response
from cluster.requests.call import Call
from cluster.requests.messages import Chat, Messages, parse_prompt
from cluster.requests.options import CacheOptions, Queries
from cluster.validation import field_error

routes = APIRouter(prefix="/v1/cache")


class PrewarmBody(CacheOptions):
    prompt: Any = None
    messages: Messages | None = None

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise field_error("prompt", "give either this or messages")
        return self


@routes.post("/query")
async def query(body: Queries, tenant: CallingTenant, cluster: Cluster) -> Response:
    cluster.generator.check_model(tenant, body.model)
    return json_response({"results": await cluster.cache.query(tenant, body.parsed(), body)})


@routes.post("/prewarm")
async def prewarm(
    body: PrewarmBody, tenant: CallingTenant, key: CallingKey, cluster: Cluster
) -> Response:
    prompt = Chat(messages=body.messages) if body.messages else parse_prompt(body.prompt)
    call = Call.to_prewarm(tenant, key, prompt, body)
    return json_response(await cluster.generator.prewarm(call), headers=call.headers)


@routes.get("/tree")
async def tree(tenant: CallingTenant, cluster: Cluster) -> Response:
    return json_response({"nodes": await cluster.cache.tree(tenant)})
