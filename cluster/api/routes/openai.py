"""OpenAI's completions, chat completions and models."""

from dataclasses import replace

from fastapi import APIRouter, Response

from cluster.api.access import CallingTenant, Cluster
from cluster.api.parsing import body_of
from cluster.api.routes.jobs import Asker, PolledRoute, accepted
from cluster.api.streaming import answer
from cluster.protocol.base import StreamedBody
from cluster.protocol.completions import ChatBody, CompletionBody
from cluster.requests.request import GenerationRequest
from cluster.services import Services
from cluster.tenants.records import Tenant
from cluster.validation import Json

routes = APIRouter(prefix="/v1", route_class=PolledRoute)


@routes.post("/completions")
async def completions(body: CompletionBody, asker: Asker) -> Response:
    return await _generate("/v1/completions", body, asker)


@routes.post("/chat/completions")
async def chat(body: ChatBody, asker: Asker) -> Response:
    return await _generate("/v1/chat/completions", body, asker)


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


async def _generate(route: str, body: StreamedBody, asker: Asker) -> Response:
    generator = asker.cluster.generator
    if asker.synchronous:
        return await answer(generator, body, GenerationRequest.of(body, asker.tenant, asker.key))
    job = asker.job(route, await body_of(asker.request))
    model = generator.check_model(asker.tenant, body.model)
    return accepted(await asker.submit(replace(job, model=model)))
