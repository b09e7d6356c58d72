"""OpenAI's Files API, for batches."""

from typing import Annotated, Literal

from fastapi import APIRouter, Form, Query, Response, UploadFile
from fastapi.responses import FileResponse

from cluster import offload
from cluster.api.access import CallingTenant, Cluster
from cluster.api.bodies import UPLOADS
from cluster.api.envelope import json_response, page_of, sized_response
from cluster.api.parsing import TenantRoute
from cluster.errors import TooLargeError, UnavailableError
from cluster.jobs.files import FILE_TTL, MAX_FILE_BYTES
from cluster.validation import Json

routes = APIRouter(prefix=UPLOADS, route_class=TenantRoute)


@routes.post("")
async def upload(
    file: UploadFile,
    purpose: Annotated[Literal["batch"], Form()],
    tenant: CallingTenant,
    cluster: Cluster,
    ttl: Annotated[int, Form(alias="expires_after[seconds]", ge=1, le=FILE_TTL)] = FILE_TTL,
) -> Response:
    if (size := file.size or 0) > MAX_FILE_BYTES:
        raise TooLargeError(f"is larger than {MAX_FILE_BYTES >> 20} MiB", param="file")
    name, files = (file.filename or "upload")[:255], cluster.jobs.files
    try:
        stored = await offload.in_thread(
            tenant.name, files.upload, tenant, file.file, size, name, ttl
        )
    except OSError as error:
        raise UnavailableError(f"the file can't be stored: {error.strerror}") from None
    return json_response(stored.shown())


@routes.get("")
async def list_files(
    tenant: CallingTenant,
    cluster: Cluster,
    purpose: str | None = None,
    after: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
) -> Response:
    files = await offload.in_thread(tenant.name, cluster.jobs.files.all, tenant.owner)
    files = [f for f in files[:: 1 if order == "asc" else -1] if purpose in (None, f.purpose)]
    part, page = page_of([file.id for file in files], after, limit)
    return sized_response(tenant.name, page | {"data": [file.shown() for file in files[part]]})


@routes.get("/{id}")
def retrieve(id: str, tenant: CallingTenant, cluster: Cluster) -> Response:
    return json_response(cluster.jobs.files.find(tenant.owner, id)[0].shown())


@routes.get("/{id}/content")
def content(id: str, tenant: CallingTenant, cluster: Cluster) -> Response:
    _, path = cluster.jobs.files.find(tenant.owner, id)
    response = FileResponse(path, media_type="application/octet-stream", filename=f"{id}.jsonl")
    response.chunk_size = 2**19  # Each message costs Serve a millisecond or two.
    return response


@routes.delete("/{id}")
def delete(id: str, tenant: CallingTenant, cluster: Cluster) -> Json:
    cluster.jobs.files.remove(tenant.owner, id)
    return {"id": id, "object": "file", "deleted": True}
