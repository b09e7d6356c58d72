"""OpenAI's completions, chat completions and models."""

from fastapi import APIRouter, Response

from cluster.api.access import CallingTenant, Cluster
from cluster.api.routes.jobs import Asker, PolledRoute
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
    names = cluster.generator.model_names(tenant)
    return {"object": "list", "data": [_model(name, tenant, cluster) for name in names]}


@routes.get("/models/{name:path}")
async def model(name: str, tenant: CallingTenant, cluster: Cluster) -> Json:
    return _model(cluster.generator.check_model(tenant, name), tenant, cluster)


def _model(name: str, tenant: Tenant, cluster: Services) -> Json:
    pool = cluster.generator.fleet.serving(tenant.name)  # A listing neither waits nor starts one.
    card: Json = {"id": name, "object": "model", "created": 0, "owned_by": "warmfront"}
    card["max_model_len"] = context_of(pool.model(), tenant) if pool else None
    if name in tenant.settings.adapters:
        card |= {"owned_by": tenant.name, "parent": cluster.settings.model_names[0]}
    return card
