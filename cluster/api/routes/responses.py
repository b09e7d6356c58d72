"""The Responses API: in the foreground or the background, and what is stored of either."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query, Response

from cluster import offload
from cluster.api.access import Calling, CallingTenant, Cluster
from cluster.api.envelope import sized_response
from cluster.api.parsing import body_of
from cluster.api.routes.jobs import Asker, PolledRoute, accepted
from cluster.api.streaming import EventStream, answer
from cluster.errors import RequestError
from cluster.jobs.conversations import ended, find_response, response_of, with_history
from cluster.jobs.records import RESPONSES, Job, Outcome
from cluster.jobs.service import JobService
from cluster.protocol.responses.body import ResponsesBody
from cluster.requests.request import GenerationRequest
from cluster.services import Services
from cluster.tenants.records import Tenant
from cluster.validation import Json

routes = APIRouter(prefix=RESPONSES, route_class=PolledRoute)


@routes.post("")
async def create(body: ResponsesBody, asker: Asker) -> Response:
    tenant, generator, service = asker.tenant, asker.cluster.generator, asker.cluster.jobs.service
    sent, model = await body_of(asker.request), generator.check_model(tenant, body.model)
    if (fields := await with_history(service, tenant, sent)) is not sent:
        body = await offload.in_process(tenant.name, ResponsesBody.read, fields)
    waits = asker.synchronous and not body.background
    job = asker.job(RESPONSES, fields)
    request = job.own(GenerationRequest.of(body, tenant, asker.key))
    job = replace(job, model=model, shown=body.response(request.head(model), "queued"))
    if not waits:
        job = await asker.submit(job)
        if not body.background:
            return accepted(job)
        return (
            _stream(asker.cluster, tenant, asker.key, job, 0)
            if body.stream
            else sized_response(tenant.name, job.shown)
        )

    async def keep(said: Json) -> None:
        response = said.get("response", said)
        if body.store and response.get("status") in ("completed", "incomplete", "failed"):
            outcome, unstreamed = Outcome(200, response), fields | {"stream": False}
            response["store"] = await service.record(tenant, replace(job, body=unstreamed), outcome)

    return await answer(asker.cluster, body, request, keep)


@routes.get("/{id}")
async def retrieve(
    id: str,
    tenant: CallingTenant,
    caller: Calling,
    cluster: Cluster,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1, lt=2**31)] = -1,
) -> Response:
    service = cluster.jobs.service
    job = await find_response(service, tenant, id)
    if stream:
        return _stream(cluster, tenant, caller.key, job, starting_after + 1)
    return sized_response(tenant.name, await response_of(service, job))


@routes.post("/{id}/cancel")
async def cancel(id: str, tenant: CallingTenant, cluster: Cluster) -> Response:
    service = cluster.jobs.service
    await service.cancel(job := await find_response(service, tenant, id))
    return sized_response(tenant.name, await response_of(service, job))


@routes.delete("/{id}")
async def delete(id: str, tenant: CallingTenant, cluster: Cluster) -> Json:
    await cluster.jobs.service.remove(await find_response(cluster.jobs.service, tenant, id))
    return {"id": id, "object": "response", "deleted": True}


def _stream(cluster: Services, tenant: Tenant, key: str, job: Job, offset: int) -> Response:
    if not job.streamed:
        raise RequestError("is for a response made with background and stream", param="stream")
    events = cluster.watchdog.stream(tenant, key, _events(cluster.jobs.service, job, offset))
    return EventStream(job.tenant, lambda _: events, cluster.settings.gateway.stream_keepalive)


async def _events(service: JobService, job: Job, offset: int) -> AsyncGenerator[Json]:
    async with aclosing(service.follow(job, offset)) as news:
        async for item in news:
            if not isinstance(item, Outcome):
                offset += 1
                yield item
            elif item.status != 200:  # Nobody wrote a last event for it.
                if not offset:
                    yield {"type": "response.created", "response": job.shown, "sequence_number": 0}
                response, offset = ended(job, item), offset or 1
                kind = "failed" if response["status"] == "failed" else "incomplete"
                yield {"type": f"response.{kind}", "response": response, "sequence_number": offset}
