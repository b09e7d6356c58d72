"""Anthropic's Messages API."""

from functools import partial

from fastapi import APIRouter, Response

from cluster import offload
from cluster.api.access import CallingTenant, Cluster
from cluster.api.envelope import json_response
from cluster.api.routes.jobs import Asker, PolledRoute
from cluster.protocol.anthropic.body import MESSAGES, CountBody, MessagesBody
from cluster.requests.images import fetch_images
from cluster.requests.preprocessing import tokens_to_count

routes = APIRouter(prefix=MESSAGES, route_class=PolledRoute)


@routes.post("")
async def create_message(body: MessagesBody, asker: Asker) -> Response:
    return await asker.generate(MESSAGES, body)


@routes.post("/count_tokens")
async def count_tokens(body: CountBody, tenant: CallingTenant, cluster: Cluster) -> Response:
    model, large = await cluster.generator.model_for(tenant, body.model), offload.is_large(body)
    await fetch_images(tenant.name, prompts := body.prompts(), model)
    encode = partial(tokens_to_count, model, prompts[0], body, special=False)
    tokens = await offload.in_thread(tenant.name, encode, large=large)
    return json_response({"input_tokens": len(tokens)})
