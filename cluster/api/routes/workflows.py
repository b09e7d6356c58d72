"""Runs a workflow, at once or as a job."""

from fastapi import APIRouter, Response

from cluster.api.envelope import json_response
from cluster.api.routes.jobs import Asker, PolledRoute, accepted
from cluster.jobs.records import WORKFLOWS
from cluster.jobs.workflows import WorkflowBody

routes = APIRouter(prefix=WORKFLOWS, route_class=PolledRoute)


@routes.post("/{name}")
async def run(name: str, body: WorkflowBody, asker: Asker) -> Response:
    workflows = asker.cluster.jobs.workflows
    if asker.synchronous:
        return json_response(await workflows.run(name, body, asker.tenant, asker.key))
    workflows.check(name, body)
    return accepted(await asker.submit(asker.job(f"{WORKFLOWS}/{name}", body.model_dump())))
