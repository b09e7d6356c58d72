"""What is going on now and lately, for the operator. The gate has asked for the admin key."""

import re
from itertools import chain

from fastapi import APIRouter, Response

from cluster.api.access import Cluster
from cluster.api.envelope import json_response
from cluster.errors import NotFoundError
from cluster.telemetry.log import log_admin

routes = APIRouter(prefix="/admin")


@routes.get("/status")
async def status(cluster: Cluster) -> Response:
    return json_response(await cluster.status())


@routes.get("/history")
async def history(cluster: Cluster) -> Response:
    return json_response({"points": await cluster.history.points()})


@routes.get("/requests")
async def requests(cluster: Cluster, tenant: str | None = None) -> Response:
    listed = chain.from_iterable(await cluster.fleet.ask(cluster.fleet.everyone(), "running"))
    chosen = [each for each in listed if tenant in (None, each["tenant"])]
    return json_response({"requests": sorted(chosen, key=lambda each: -each["seconds"])})


@routes.delete("/requests/{id}")
async def cancel(id: str, cluster: Cluster) -> Response:
    id = re.sub("^(cmpl-|chatcmpl-|resp_)", "", id)  # as the caller knows it
    if not any(await cluster.fleet.ask(cluster.fleet.everyone(), "cancel", id)):
        raise NotFoundError(f"no replica has {id!r:.80}", param="id", code="request_not_found")
    log_admin("cancel_request", id=id)
    return json_response({"id": id, "cancelled": True})
