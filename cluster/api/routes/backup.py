"""Backing up and restoring. The gate has asked for the admin key."""

import asyncio
import tempfile

from fastapi import APIRouter, Request, Response
from starlette.responses import StreamingResponse

from cluster.api.access import Cluster
from cluster.api.bodies import RESTORE
from cluster.api.envelope import json_response
from cluster.backup.restore import restore
from cluster.backup.save import save
from cluster.errors import ServerError
from cluster.telemetry.log import log_admin

routes = APIRouter()


@routes.get("/admin/backup")
async def download(cluster: Cluster) -> Response:
    await anext(parts := save(cluster.state))
    log_admin("backup")
    return StreamingResponse(parts, media_type="application/zip")


@routes.post(RESTORE)
async def upload(request: Request, cluster: Cluster) -> Response:
    try:
        with tempfile.TemporaryFile() as file:
            async for chunk in request.stream():
                await asyncio.to_thread(file.write, chunk)
            return json_response(await restore(cluster.state, file, cluster.spread))
    except OSError as error:
        raise ServerError(f"the restore stopped, and can be run again: {error}") from None
