"""What is going on now and lately: all of it for the operator, and its own for a tenant."""

import asyncio
from collections.abc import Iterable
from itertools import chain

from fastapi import APIRouter, Response

from actors.protocol import model_of
from cluster.api.access import METRICS, CallingTenant, Cluster
from cluster.api.envelope import json_response
from cluster.control import ray_serve
from cluster.control.sizing import model_name
from cluster.errors import NotFoundError
from cluster.services import HISTORY_SECONDS, Services
from cluster.telemetry.log import log_admin
from cluster.telemetry.recent import KEPT_REQUESTS
from cluster.telemetry.scrape import scrape
from cluster.telemetry.summary import id_of

routes = APIRouter()


@routes.get("/admin/status")
async def status(cluster: Cluster) -> Response:
    return json_response(await cluster.status())


@routes.get(METRICS)
async def metrics() -> Response:
    text = await scrape(*await asyncio.to_thread(ray_serve.metrics_exporters))
    return Response(text, media_type="text/plain; version=0.0.4")


@routes.get("/admin/history")
async def history(cluster: Cluster, model: str = "", tenant: str = "") -> Response:
    tenant = tenant and cluster.registry.find(tenant).name
    spec = cluster.registry.named(model)
    return json_response(await cluster.history.read(spec.name if spec else model, tenant))


@routes.get("/admin/latency")
async def latency(cluster: Cluster) -> Response:
    return json_response({"tenants": await cluster.history.by_tenant()})


@routes.get("/v1/history")
async def own_history(cluster: Cluster, tenant: CallingTenant, model: str = "") -> Response:
    model = model and cluster.registry.resolve(tenant, model).name
    return json_response(await cluster.history.read(model, tenant.name))


@routes.get("/admin/requests/{id}")
async def request(id: str, cluster: Cluster) -> Response:
    return await _recent(cluster, id, cluster.registry.tenants)


@routes.get("/v1/requests/{id}")
async def own_request(id: str, cluster: Cluster, tenant: CallingTenant) -> Response:
    return await _recent(cluster, id, [tenant.name])


async def _recent(cluster: Services, id: str, tenants: Iterable[str]) -> Response:
    for pause in 0, 2 * HISTORY_SECONDS:  # in which its gateway writes it
        await asyncio.sleep(pause)
        if found := await cluster.recent.find(id_of(id), tenants):
            return json_response(found)
    problem = (
        f"{id!r:.80} hasn't ended, or isn't among its tenant's last {KEPT_REQUESTS:,} requests"
    )
    raise NotFoundError(problem, param="id", code="request_not_found")


@routes.get("/admin/requests")
async def requests(
    cluster: Cluster, tenant: str | None = None, model: str | None = None
) -> Response:
    models, members = cluster.registry.models, cluster.fleet.everyone()
    if model:
        key = cluster.registry.find_model(model).key
        members = [member for member in members if model_of(member.pool.name) == key]
    names = {member.info.id: model_name(member.pool.name, models) for member in members}
    listed = chain.from_iterable(await cluster.fleet.ask(members, "running"))
    chosen = [
        each | {"model": names[each["replica"]]}
        for each in listed
        if tenant in (None, each["tenant"])
    ]
    return json_response({"requests": sorted(chosen, key=lambda each: -each["seconds"])})


@routes.delete("/admin/requests/{id}")
async def cancel(id: str, cluster: Cluster) -> Response:
    if not any(await cluster.fleet.ask(cluster.fleet.everyone(), "cancel", id := id_of(id))):
        raise NotFoundError(f"no replica has {id!r:.80}", param="id", code="request_not_found")
    log_admin("cancel_request", id=id)
    return json_response({"id": id, "cancelled": True})
