"""Stored responses: how one looks at each stage, and how the next turn continues from it."""

from cluster.errors import CancelledWorkError, NotFoundError, RequestError
from cluster.jobs.records import RESPONSES, Job, Outcome
from cluster.jobs.service import JobService
from cluster.protocol.responses import failure
from cluster.tenants.records import Tenant
from cluster.validation import Json


async def find_response(
    service: JobService, tenant: Tenant, id: str, param: str = "response_id"
) -> Job:
    job = await service.find(tenant, id.removeprefix("resp_"))
    if not job or job.route != RESPONSES or not job.shown:
        raise NotFoundError(
            f"no stored response {id!r:.80}", param=param, code="response_not_found"
        )
    return job


async def response_of(service: JobService, job: Job) -> Json:
    started = "tries" in await service.notes(job)  # first, since the notes go when the job ends
    if outcome := (await service.read(job)).outcome:
        return ended(job, outcome)
    return job.shown | {"status": "in_progress" if started else "queued"}


def ended(job: Job, outcome: Outcome) -> Json:
    if outcome.status == CancelledWorkError.status:
        return job.shown | {"status": "cancelled"}
    if outcome.status != 200:
        return job.shown | failure(outcome.status, outcome.body["error"]["message"])
    return outcome.body


async def with_history(service: JobService, tenant: Tenant, body: Json) -> Json:
    """The body with the earlier turns in its input. Stored so, it needs no other response."""
    if not isinstance(previous := body.get("previous_response_id"), str):
        return body
    job = await find_response(service, tenant, previous, "previous_response_id")
    response = await response_of(service, job)
    if response["status"] not in ("completed", "incomplete"):
        raise RequestError(f"that response is {response['status']}", param="previous_response_id")
    return body | {"input": [*_items(job.body), *response["output"], *_items(body)]}


def _items(body: Json) -> list[object]:
    given = body.get("input")
    return given if isinstance(given, list) else [{"role": "user", "content": given}]
