import asyncio
import json

import pytest

from cluster.requests.admission import SAMPLES, Backlog
from tests.cluster.jobs.test_requests import BODY, ROUTE, poll, submit
from tests.cluster.jobs.test_shedding import unreadable


def test_the_wait_follows_the_pace_of_starts_while_the_queue_lasts():
    backlog = Backlog()
    backlog.queued = SAMPLES + 11
    for n in range(SAMPLES + 1):
        backlog.start(arrived=0, now=2.0 * n)
        assert backlog.wait() == 2 * backlog.queued * n / SAMPLES  # believed by degrees
    assert backlog.wait() == 20
    backlog.leave(10)
    backlog.queued = 500  # a new burst, perhaps of other prompts
    assert backlog.wait() == 0


def test_requests_that_never_queued_say_nothing_of_the_pace():
    backlog = Backlog()
    backlog.queued = 1  # such as one whose adapter is downloading
    for n in range(100):
        backlog.queued += 1
        backlog.start(arrived=5.0 * n, now=5.0 * n + 0.1)
    backlog.queued += 50
    assert backlog.wait() == 0


@pytest.mark.anyio
@pytest.mark.parametrize("limit", ["requests_per_minute", "tokens_per_minute", "max_concurrent"])
async def test_a_limit_used_up_at_another_gateway_refuses_unread(
    start, model, until, serve_log, monkeypatch, limit
):
    monkeypatch.setattr("cluster.tenants.limits.REDIS_SECONDS", 30)  # however busy the machine is
    one, two = (start(tenants={"default": {limit: 13 if "tokens" in limit else 1}}) for _ in "ab")
    model.allowance = 0
    first = asyncio.create_task(one.http.post(ROUTE, json=BODY))
    await until(lambda: model.requests)
    if "minute" in limit:  # a debt, so that the bucket doesn't refill during the test
        await one.redis.hincrbyfloat(":rates:1:{default}", limit.partition("_")[0], 100)

    for route in ROUTE, "/v1/chat/completions", "/v1/cache/prewarm", "/v1/workflows/any":
        serve_log.clear()
        refused = await two.http.post(
            route, content=unreadable(), headers={"x-synchronous": "True"}
        )
        assert (refused.status_code, "retry-after" in refused.headers) == (429, True)
        assert any("x-ratelimit" in name for name in refused.headers) == ("minute" in limit)
        (line,) = [json.loads(r.message) for r in serve_log.records if r.name == "ray.serve"]
        assert (line["event"], line["limit"]) == ("request", limit)
    assert (await poll(two.http, await submit(two.http))).status_code == 202
    first.cancel()


@pytest.mark.anyio
async def test_background_work_gives_way_until_a_callers_first_token(
    start, model, until, monkeypatch
):
    monkeypatch.setattr("cluster.requests.admission.GIVE_WAY_SECONDS", 30)
    gateway, model.allowance = start(), 0
    await gateway.generator.admission.give_way()
    asking = asyncio.create_task(gateway.http.post(ROUTE, json=BODY))
    await until(lambda: model.requests)
    waiting = asyncio.create_task(gateway.generator.admission.give_way())
    assert not (await asyncio.wait([waiting], timeout=0.05))[0]
    model.allowance = 1
    await asyncio.wait_for(waiting, 10)
    model.allowance = 99
    assert (await asking).status_code == 200
