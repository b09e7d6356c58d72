"""Runs a workflow, at once or as a job."""

from fastapi import APIRouter, Response

from cluster.api.envelope import sized_response
from cluster.api.routes.jobs import Asker, PolledRoute, accepted
from cluster.jobs.records import WORKFLOWS
from cluster.protocol.auxiliary import WorkflowBody

routes = APIRouter(prefix=WORKFLOWS, route_class=PolledRoute)


@routes.post("/{name}")
async def run(name: str, body: WorkflowBody, asker: Asker) -> Response:
    workflows = asker.cluster.jobs.workflows
    if asker.synchronous:
        result = await workflows.run(name, body, asker.tenant, asker.key)
        return sized_response(asker.tenant.name, result)
    workflows.check(name, body)
    return accepted(await asker.submit(asker.job(f"{WORKFLOWS}/{name}", dict(body))))
