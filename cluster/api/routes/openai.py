"""OpenAI's completions, chat completions and models."""

from fastapi import APIRouter, Response

from cluster.api.access import CallingTenant, Cluster
from cluster.api.routes.jobs import Asker, PolledRoute
from cluster.config.models import ModelSpec
from cluster.protocol.completions import ChatBody, CompletionBody
from cluster.requests.preprocessing import context_of
from cluster.services import Services
from cluster.tenants.records import Tenant
from cluster.validation import Json

routes = APIRouter(prefix="/v1", route_class=PolledRoute)


@routes.post("/completions")
async def completions(body: CompletionBody, asker: Asker) -> Response:
    return await asker.generate("/v1/completions", body)


@routes.post("/chat/completions")
async def chat(body: ChatBody, asker: Asker) -> Response:
    return await asker.generate("/v1/chat/completions", body)


@routes.get("/models")
async def models(tenant: CallingTenant, cluster: Cluster) -> Json:
    offered = cluster.registry.offered(tenant).items()
    return {"object": "list", "data": [_model(*each, tenant, cluster) for each in offered]}


@routes.get("/models/{name:path}")
async def model(name: str, tenant: CallingTenant, cluster: Cluster) -> Json:
    return _model(name, cluster.registry.resolve(tenant, name), tenant, cluster)


def _model(name: str, spec: ModelSpec, tenant: Tenant, cluster: Services) -> Json:
    fleet = cluster.generator.fleet  # A listing neither waits for a replica nor starts one.
    pool = fleet.serving(tenant.name, spec.key)
    served = pool.model() if pool else fleet.known(spec.key)
    card: Json = {"id": name, "object": "model", "created": 0, "owned_by": "warmfront"}
    card["max_model_len"] = context_of(served, tenant) if served else None
    card["task"] = fleet.task_of(spec.key)
    if name in tenant.settings.of_model(spec.key).adapters:
        card |= {"owned_by": tenant.name, "parent": spec.name}
    return card
