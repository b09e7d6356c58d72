"""What is going on now and lately, for the operator. The gate has asked for the admin key."""

import re
from itertools import chain

from fastapi import APIRouter, Response

from actors.protocol import model_of
from cluster.api.access import Cluster
from cluster.api.envelope import json_response
from cluster.control.sizing import model_name
from cluster.errors import NotFoundError
from cluster.telemetry.log import log_admin

routes = APIRouter(prefix="/admin")


@routes.get("/status")
async def status(cluster: Cluster) -> Response:
    return json_response(await cluster.status())


@routes.get("/history")
async def history(cluster: Cluster, model: str = "") -> Response:
    return json_response({"points": await cluster.history.points(model)})


@routes.get("/requests")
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


@routes.delete("/requests/{id}")
async def cancel(id: str, cluster: Cluster) -> Response:
    id = re.sub("^(cmpl-|chatcmpl-|resp_)", "", id)  # as the caller knows it
    if not any(await cluster.fleet.ask(cluster.fleet.everyone(), "cancel", id)):
        raise NotFoundError(f"no replica has {id!r:.80}", param="id", code="request_not_found")
    log_admin("cancel_request", id=id)
    return json_response({"id": id, "cancelled": True})
