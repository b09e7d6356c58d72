"""A full queue refuses completions unread, and still takes jobs."""

import asyncio
import json

import pytest

from cluster.requests.admission import Backlog
from tests.cluster.jobs.test_requests import BODY, ROUTE, collect, poll, submit

pytestmark = pytest.mark.anyio


async def unreadable():
    raise AssertionError("the body was read")
    yield


@pytest.mark.parametrize("route", [ROUTE, "/v1/chat/completions"])
async def test_a_full_queue_refuses_unread_and_logs_once(start, model, until, route, serve_log):
    gateway = start(tenants={"default": {"max_queued": 1}, "other": {}})
    model.allowance = 0
    first = asyncio.create_task(gateway.http.post(ROUTE, json=BODY))
    await until(lambda: model.requests)

    refused = await gateway.http.post(route, content=unreadable())
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert "max_queued" in refused.json()["error"]["message"]
    (line,) = [json.loads(r.message) for r in serve_log.records if r.name == "ray.serve"]
    assert (line["event"], line["tenant"], line["limit"]) == ("request", "default", "max_queued")

    other = asyncio.create_task(gateway.client("other").post(ROUTE, json=BODY))
    await until(lambda: len(model.requests) == 2)
    job = await submit(gateway.http)
    assert (await poll(gateway.http, job)).status_code == 202
    model.allowance = 100
    answers = await first, await other, await collect(gateway.http, job)
    assert [answer.status_code for answer in answers] == [200] * 3
    assert (await gateway.http.post(ROUTE, json=BODY)).status_code == 200


async def test_a_slow_queue_doesnt_keep_out_a_higher_tier(start, model, until, monkeypatch):
    gateway, model.allowance = start(tenants={"other": {"max_service_tier": "priority"}}), 0
    monkeypatch.setattr(Backlog, "wait", lambda backlog: 3600 * backlog.queued)
    plain, vip = gateway.http, gateway.client("other")
    waiting = [asyncio.create_task(http.post(ROUTE, json=BODY)) for http in (plain, vip)]
    await until(lambda: len(model.requests) == 2)

    for refused in await plain.post(ROUTE, content=unreadable()), await vip.post(ROUTE, json=BODY):
        assert (refused.status_code, "queue_timeout" in refused.text) == (429, True)
    waiting.append(asyncio.create_task(vip.post(ROUTE, json=BODY | {"service_tier": "priority"})))
    await until(lambda: len(model.requests) == 3)
    model.allowance = 100
    assert [answer.status_code for answer in await asyncio.gather(*waiting)] == [200] * 3
