"""OpenAI's Batch API."""

import asyncio
import json
import time
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query, Response

from cluster.api.access import CallingTenant, Cluster
from cluster.api.envelope import json_response, page_of
from cluster.api.parsing import TenantRoute
from cluster.api.routes.jobs import Asker
from cluster.errors import NotFoundError, RequestError
from cluster.jobs.batch_input import BatchBody
from cluster.jobs.files import FILE_TTL
from cluster.jobs.records import BATCHES, DEADLINE_SECONDS, Job, Outcome
from cluster.jobs.service import JobService
from cluster.tenants.records import Tenant
from cluster.validation import Json

routes = APIRouter(prefix=BATCHES, route_class=TenantRoute)


@routes.post("")
async def create(body: BatchBody, asker: Asker) -> Response:
    jobs, job = asker.cluster.jobs, asker.job(BATCHES, body.model_dump())
    if first := await jobs.service.first(asker.tenant, BATCHES, asker.idempotency_key):
        return json_response(await _batch(jobs.service, await asker.submit(first)))
    shown = body.model_dump(exclude={"output_expires_after"}) | {
        "id": job.id,
        "object": "batch",
        "status": "validating",
        "created_at": job.created,
        "expires_at": job.created + DEADLINE_SECONDS,
        "request_counts": {"total": 0, "completed": 0, "failed": 0},
        **dict.fromkeys(["errors", "output_file_id", "error_file_id"]),
    }
    await asyncio.to_thread(jobs.files.start_batch, job, body.input_file_id)
    try:
        accepted = await asker.submit(replace(job, shown=shown))
    except RequestError:
        await asyncio.to_thread(jobs.files.clear_batch, job)
        raise
    if accepted.id != job.id:
        await asyncio.to_thread(jobs.files.clear_batch, job)
    return json_response(await _batch(jobs.service, accepted))


@routes.get("")
async def list_batches(
    tenant: CallingTenant,
    cluster: Cluster,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Response:
    service = cluster.jobs.service
    jobs = sorted(
        await service.batches(tenant), key=lambda job: (job.created, job.id), reverse=True
    )
    part, page = page_of([job.id for job in jobs], after, limit)
    return json_response(page | {"data": [await _batch(service, job) for job in jobs[part]]})


@routes.get("/{id}")
async def retrieve(id: str, tenant: CallingTenant, cluster: Cluster) -> Response:
    return json_response(
        await _batch(cluster.jobs.service, await _find(cluster.jobs.service, tenant, id))
    )


@routes.post("/{id}/cancel")
async def cancel(id: str, tenant: CallingTenant, cluster: Cluster) -> Response:
    service, now = cluster.jobs.service, int(time.time())
    job = await _find(service, tenant, id)
    status = (await _batch(service, job))["status"]
    if status in ("completed", "failed", "expired"):
        raise RequestError(f"the batch has already ended: it is {status}")
    if status != "cancelling":
        await service.note(job, "cancelling_at", now)  # Its gateway then publishes what there is.
    if status == "validating" and "tries" not in await service.notes(job):  # It has none yet.
        state = {"status": "cancelled", "cancelling_at": now, "cancelled_at": now}
        await service.cancel(job, Outcome(200, state), FILE_TTL)
        await asyncio.to_thread(cluster.jobs.files.clear_batch, job)
    return json_response(await _batch(service, job))


async def _find(service: JobService, tenant: Tenant, id: str) -> Job:
    if not (job := await service.find(tenant, id)) or job.route != BATCHES:
        raise NotFoundError(f"no batch {id!r:.80}", param="batch_id", code="batch_not_found")
    return job


async def _batch(service: JobService, job: Job) -> Json:
    notes = await service.notes(job)  # first, since they go when the job ends
    outcome = (await service.read(job)).outcome
    if outcome:
        return job.shown | (outcome.body if outcome.status == 200 else {"status": "cancelled"})
    batch: Json = job.shown | json.loads(notes.get("progress", "{}"))
    if asked := notes.get("cancelling_at"):
        batch |= {"status": "cancelling", "cancelling_at": int(asked)}
    return batch
