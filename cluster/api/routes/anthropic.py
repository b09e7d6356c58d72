"""Anthropic's Messages API."""

from fastapi import APIRouter, Response

from cluster import offload
from cluster.api.access import CallingTenant, Cluster
from cluster.api.envelope import json_response
from cluster.api.routes.jobs import Asker, PolledRoute
from cluster.protocol.anthropic.body import MESSAGES, CountBody, MessagesBody
from cluster.requests.preprocessing import spell
from cluster.text.tokenizer import ServedModel

routes = APIRouter(prefix=MESSAGES, route_class=PolledRoute)


@routes.post("")
async def create_message(body: MessagesBody, asker: Asker) -> Response:
    return await asker.generate(MESSAGES, body)


@routes.post("/count_tokens")
async def count_tokens(body: CountBody, tenant: CallingTenant, cluster: Cluster) -> Response:
    model, large = await cluster.generator.model_for(tenant, body.model), offload.is_large(body)
    count = await offload.in_thread(tenant.name, _count, model, body, large=large)
    return json_response({"input_tokens": count})


def _count(model: ServedModel, body: CountBody) -> int:
    text = str(spell(model, body.prompts()[0], body))
    return len(model.tokenizer.encode(text, special_tokens=False))
