"""Stored responses: how one looks at each stage, and how the next turn continues from it."""

import re
from typing import Any

from cluster import offload
from cluster.errors import CancelledWorkError, NotFoundError, RequestError, TooLargeError
from cluster.jobs.records import RESPONSES, Job, Outcome
from cluster.jobs.service import JobService
from cluster.protocol.formats import json_length
from cluster.protocol.messages import MAX_MESSAGES
from cluster.protocol.responses.body import failure
from cluster.protocol.responses.input import is_reference
from cluster.tenants.records import Tenant
from cluster.validation import Json

MAX_REFERRED_CHARACTERS = 16 << 20  # as much as the body could have had itself
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})\d+")  # with its response's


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
        return job.shown | failure(outcome.status, outcome.body)
    return outcome.body


async def with_history(service: JobService, tenant: Tenant, body: Json) -> Json:
    """With the earlier turns, and the items that it refers to. Stored so, it needs no other."""
    if any(map(is_reference, _items(body)[:MAX_MESSAGES])):
        body = body | {"input": await _resolved(service, tenant, _items(body))}
    if not isinstance(previous := body.get("previous_response_id"), str):
        return body
    job = await find_response(service, tenant, previous, "previous_response_id")
    response = await response_of(service, job)
    if response["status"] not in ("completed", "incomplete"):
        raise RequestError(f"that response is {response['status']}", param="previous_response_id")
    return body | {"input": [*_items(job.body), *response["output"], *_items(body)]}


async def _resolved(service: JobService, tenant: Tenant, items: list[Any]) -> list[object]:
    found, room, items = dict[str, Json](), MAX_REFERRED_CHARACTERS, list(items)
    for index, item in enumerate(items[:MAX_MESSAGES]):
        if not is_reference(item):
            continue
        id, param = str(item.get("id")), f"input.{index}.id"
        if id not in found and (match := _ITEM_ID.fullmatch(id)):
            response = await response_of(
                service, await find_response(service, tenant, match[1], param)
            )
            found |= {each["id"]: each for each in response["output"]}
        if id not in found:
            raise NotFoundError(f"no stored item {id!r:.80}", param=param, code="item_not_found")
        items[index] = found[id]
        if (room := room - await offload.in_process(tenant.name, json_length, found[id])) < 0:
            raise TooLargeError("refers to more than 16 MiB of stored items", param="input")
    return items


def _items(body: Json) -> list[object]:
    given = body.get("input")
    return given if isinstance(given, list) else [{"role": "user", "content": given}]
