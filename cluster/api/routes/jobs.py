"""Async requests, in the headers that DJL Serving's clients use."""

import re
from dataclasses import dataclass, replace
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Request, Response

from cluster import offload
from cluster.api.access import CallingTenant, Cluster, calling_tenant
from cluster.api.envelope import in_dialect, json_response, sized_response
from cluster.api.parsing import Handler, TenantRoute, body_of
from cluster.api.streaming import DONE, answer
from cluster.errors import RequestError
from cluster.jobs.journal import PAGE_ITEMS
from cluster.jobs.records import BATCHES, RESPONSES, Job
from cluster.protocol.anthropic.body import MESSAGES
from cluster.protocol.base import StreamedBody, event_lines
from cluster.requests.request import GenerationRequest
from cluster.services import Services
from cluster.tenants.records import Tenant
from cluster.validation import Json

routes = APIRouter(prefix="/v1/jobs", route_class=TenantRoute)


@dataclass
class Asking:
    """Who asks, and whether they wait for the answer."""

    request: Request
    cluster: Services
    tenant: Tenant
    key: str
    synchronous: bool
    idempotency_key: str | None

    def job(self, route: str, body: Json) -> Job:
        return Job.new(self.tenant, self.key, route, body)

    async def generate(self, route: str, body: StreamedBody) -> Response:
        if self.synchronous:
            return await answer(
                self.cluster, body, GenerationRequest.of(body, self.tenant, self.key)
            )
        job = self.job(route, await body_of(self.request))
        model = self.cluster.generator.check_model(self.tenant, body.model)
        return accepted(await self.submit(replace(job, model=model)))

    async def submit(self, job: Job) -> Job:
        return await self.cluster.jobs.service.submit(self.tenant, job, self.idempotency_key)


async def _asking(
    request: Request,
    x_synchronous: Annotated[bool, Header()] = True,
    idempotency_key: Annotated[str | None, Header(max_length=1024)] = None,
) -> Asking:
    """A coroutine, since FastAPI would call the class itself on a thread."""
    who = await calling_tenant(request), request.state.caller.key
    return Asking(request, request.app.state.services, *who, x_synchronous, idempotency_key)


Asker = Annotated[Asking, Depends(_asking)]


def accepted(job: Job) -> Response:
    return json_response({"id": job.id}, headers={"x-next-token": job.id})


class PolledRoute(TenantRoute):
    """With `x-starting-token` the route gives a job's result, and ignores the body."""

    def get_route_handler(self) -> Handler:
        usual = super().get_route_handler()

        async def handle(request: Request) -> Response:
            polls = request.method == "POST" and "x-starting-token" in request.headers
            return await (_poll if polls else usual)(request)

        return handle


@routes.delete("/{token}")
async def delete_job(token: str, tenant: CallingTenant, cluster: Cluster) -> Json:
    job, _ = await _find(cluster, tenant, token)
    await cluster.jobs.service.remove(job)
    return {"id": job.id, "deleted": True}


async def _poll(request: Request) -> Response:
    await offload.take_turn(request.state.caller.tenant)
    cluster, token = request.app.state.services, request.headers["x-starting-token"]
    job, offset = await _find(cluster, await calling_tenant(request), token)
    most = request.headers.get("x-max-items", "-1")
    if not re.fullmatch(r"-1|[1-9]\d{0,18}", most):
        raise RequestError("should be a positive number", param="x-max-items")
    limit = PAGE_ITEMS if most == "-1" else min(int(most), PAGE_ITEMS)
    events, outcome = await cluster.jobs.service.read(job, offset, limit * job.streamed)
    if not events and not outcome:
        return Response(status_code=202, headers={"x-next-token": token})
    if outcome and outcome.status != 200:
        outcome = replace(outcome, body=in_dialect(request, outcome.status, outcome.body))
    if outcome and not events and not offset:
        return sized_response(job.tenant, outcome.body, outcome.status, outcome.headers)
    page = await offload.in_process(job.tenant, event_lines, *events)
    if outcome:
        page += event_lines(outcome.body) if outcome.status != 200 else b""
        page += b"" if job.route in (RESPONSES, MESSAGES) else DONE
    headers = {} if outcome else {"x-next-token": f"{job.id}.{offset + len(events)}"}
    return Response(page, headers=headers, media_type="text/event-stream")


async def _find(cluster: Services, tenant: Tenant, token: str) -> tuple[Job, int]:
    id, offset = (
        match.groups() if (match := re.fullmatch(r"(\w+)\.?(\d{0,9})", token)) else ("", "")
    )
    job = await cluster.jobs.service.find(tenant, id)
    if not job or job.route == BATCHES or (offset and not job.streamed):
        raise RequestError(
            "is unknown, or has expired", param="x-starting-token", code="job_not_found"
        )
    return job, int(offset or 0)
