import asyncio
import json

import openai
import pytest

from cache.results import MemoryResults
from cluster.chores import stop
from cluster.config import Settings
from cluster.errors import RequestError
from tests.servers import redis_under_sentinel

pytestmark = pytest.mark.anyio
ROUTE, ASYNC = "/v1/completions", {"x-synchronous": "false"}
BODY = {"prompt": "Once", "max_tokens": 12, "temperature": 0}


async def submit(http, body=BODY, route=ROUTE, **headers):
    response = await http.post(route, json=body, headers=ASYNC | headers)
    return response.raise_for_status().headers["x-next-token"]


async def poll(http, token, route=ROUTE, **headers):
    return await http.post(route, headers={"x-starting-token": token} | headers)


async def collect(http, token, route=ROUTE, **headers):
    async with asyncio.timeout(30):
        while (response := await poll(http, token, route, **headers)).status_code == 202:
            assert response.headers["x-next-token"] == token
            await asyncio.sleep(0.02)
    return response


async def pages(http, token, **headers):
    found = []
    while token:
        page = await collect(http, token, **headers)
        found.append([line[6:] for line in page.text.splitlines() if line.startswith("data: ")])
        token = page.headers.get("x-next-token")
    return found


def texts(lines):
    choices = [choice for line in lines[:-1] for choice in json.loads(line)["choices"]]
    return ["".join(c["text"] for c in choices if c["index"] == n) for n in range(2)]


async def direct(http, body=BODY):
    return [c["text"] for c in (await http.post(ROUTE, json=body)).json()["choices"]]


@pytest.mark.parametrize("store", ["redis", "memory", "cache.results:MemoryResults"])
async def test_a_job_is_202_until_it_is_done_and_only_its_tenant_finds_it(start, model, store):
    gateway, model.allowance = start(jobs={"store": store}), 0
    token = await submit(gateway.http)
    assert (await poll(gateway.http, token)).status_code == 202
    model.allowance = 99
    done = await collect(gateway.http, token)
    assert [done.json()["choices"][0]["text"]] == await direct(gateway.http)
    assert (done.headers["x-replica"], "x-next-token" in done.headers) == ("replica", False)
    unknown = [await poll(gateway.client("other"), each) for each in (token, "0" * 32, "../x y")]
    await gateway.http.delete(f"/v1/jobs/{token}")
    unknown.append(await poll(gateway.http, token))
    assert {(each.status_code, each.text) for each in unknown} == {(400, unknown[0].text)}


@pytest.mark.parametrize("stream", [False, True])
async def test_an_error_is_stored_with_its_status_unless_it_shows_at_once(start, stream):
    http = start().http
    failed = await collect(
        http, await submit(http, BODY | {"prompt": [5, 6], "max_tokens": 8191, "stream": stream})
    )
    assert (failed.status_code, failed.json()["error"]["param"]) == (400, "max_tokens")
    for fields, status in ({"model": "absent"}, 404), ({"n": 0}, 400):
        assert (await http.post(ROUTE, json=BODY | fields, headers=ASYNC)).status_code == status


async def test_a_stream_is_read_in_pages_and_the_last_has_no_token(start):
    http = start().http
    found = await pages(http, await submit(http, BODY | {"stream": True}), **{"x-max-items": "5"})
    lines = [line for page in found for line in page]
    assert max(len(page) for page in found[:-1]) <= 5
    assert (texts(lines)[:1], lines[-1]) == (await direct(http), "[DONE]")


async def test_another_gateway_continues_a_stream_with_no_token_twice(start, model, until):
    body, first = BODY | {"n": 2, "stop": "never", "echo": True}, start()
    expected, model.allowance = await direct(first.http, body), 10
    token = await submit(first.http, body | {"stream": True})

    await collect(first.http, f"{token}.9")
    await first.die()
    second, model.allowance = start(), 99
    assert texts([line for page in await pages(second.http, token) for line in page]) == expected
    assert model.counts["tokens"] == 2 * 24


async def test_a_job_that_kills_gateways_fails_and_takes_no_other_with_it(start, model, until):
    gateway, model.allowance = start(jobs={"max_tries": 4}), 0
    poison, innocent = (
        await submit(gateway.http, BODY | {"prompt": [7]}),
        await submit(gateway.http),
    )
    for tries in range(1, 5):
        await until(lambda n=tries: sum(order.prompt == [7] for order in model.requests) == n)
        await until(lambda n=tries: model.counts["running"] == (2 if n < 3 else 1))
        await gateway.die()
        gateway = start(jobs={"max_tries": 4})
    model.allowance = 99
    failed = await collect(gateway.http, poison)
    assert (failed.status_code, "each of 4 tries" in failed.text) == (500, True)
    assert (await collect(gateway.http, innocent)).status_code == 200


async def test_a_clean_stop_costs_a_job_no_try(start, model, until):
    gateway, model.allowance = start(jobs={"max_tries": 1}), 0
    token = await submit(gateway.http)
    await until(lambda: model.counts["running"])
    await stop(gateway.chores)
    await gateway.jobs.worker.close()
    model.allowance = 99
    assert (await collect(start(jobs={"max_tries": 1}).http, token)).status_code == 200


async def test_an_idempotency_key_gives_the_first_job_of_that_tenant(start, model):
    gateway, same = start(), {"idempotency-key": "once"}
    tokens = await asyncio.gather(*(submit(gateway.http, **same) for _ in range(5)))
    await collect(gateway.http, tokens[0])
    assert {*tokens, await submit(gateway.http, BODY | {"prompt": "Other"}, **same)} == {tokens[0]}
    assert len(model.requests) == 1
    assert await submit(gateway.client("other"), **same) != tokens[0]


async def test_a_deleted_jobs_idempotency_key_starts_a_job_of_its_own(start, model, until):
    http, same, model.allowance = start().http, {"idempotency-key": "once"}, 0
    first = await submit(http, **same)
    await until(lambda: model.counts["running"])
    await http.delete(f"/v1/jobs/{first}")
    second, model.allowance = await submit(http, BODY | {"max_tokens": 3}, **same), 99
    assert (await collect(http, second)).json()["usage"]["completion_tokens"] == 3


async def test_a_retry_is_refused_if_its_job_was_never_queued_and_cannot_be(start, model):
    gateway, model.allowance = start(tenants={"default": {"max_jobs": 1}}), 0
    same, queue = ASYNC | {"idempotency-key": "once"}, gateway.jobs.service._queue
    add, queue.add = queue.add, lambda *_: asyncio.sleep(0, True)  # as if it died just there
    await submit(gateway.http, **same)
    queue.add = add
    await submit(gateway.http)
    assert (await gateway.http.post(ROUTE, json=BODY, headers=same)).status_code == 429


async def test_too_many_choices_are_a_400_however_long_the_queue_is(start, model, until):
    http, model.allowance = start().http, 0
    await submit(http)
    await until(lambda: model.counts["running"])
    assert (await http.post(ROUTE, json={"prompt": ["a"] * 100, "n": 100})).status_code == 400


async def test_jobs_wait_for_a_limit_rather_than_fail_and_hold_up_no_other_tenant(start, model):
    limits = {"other": {"requests_per_minute": 60}, "third": {"tokens_per_minute": 5}}
    gateway = start(tenants=limits)
    other, third = gateway.client("other"), gateway.client("third")
    tokens = [await submit(other, BODY | {"max_tokens": 1}) for _ in range(62)]
    assert (await collect(gateway.http, await submit(gateway.http))).status_code == 200
    assert {(await collect(other, token)).status_code for token in tokens} == {200}
    assert (await collect(third, await submit(third))).status_code == 429  # It could never fit.


@pytest.mark.parametrize("limit", [{"max_jobs": 2}, {"max_result_bytes": 1200}])
async def test_a_full_quota_refuses_new_jobs_until_one_is_deleted(start, model, limit):
    http, model.allowance = start(tenants={"default": limit}).http, 0
    tokens = [await submit(http) for _ in range(2)]
    refusal = await http.post(ROUTE, json=BODY, headers=ASYNC)
    assert (refusal.status_code, next(iter(limit)) in refusal.text) == (429, True)
    await http.delete(f"/v1/jobs/{tokens[0]}")
    assert await submit(http)


async def test_without_redis_a_job_gets_503_and_a_response_goes_unstored(start, redis_server):
    gateway = start(tenants={"default": {"result_cache": True}})
    redis_server.stop()
    assert (await gateway.http.post(ROUTE, json=BODY, headers=ASYNC)).status_code == 503
    answer = await gateway.openai().responses.create(input="Hi", max_output_tokens=2, temperature=0)
    assert (bool(answer.output_text), answer.store) == (True, False)


def test_a_store_that_cannot_work_is_refused():
    for args in (
        {"jobs": {"store": "absent:Store"}},
        {"jobs": {"store": "builtins:dict"}},
        {"jobs": {"store": "memory"}, "gateway": {"replicas": 2}},
    ):
        with pytest.raises(RequestError, match=r"jobs\.store"):
            Settings.parse(args)
    options = {"store": "memory", "store_options": {"max_bytes": 5}}
    assert isinstance(Settings.parse({"jobs": options}).jobs.open_store(None, ""), MemoryResults)


async def test_a_background_response_is_polled_continued_and_deleted(start, model, until):
    gateway, model.allowance = start(), 0
    responses, asked = gateway.openai().responses, {"max_output_tokens": 5, "temperature": 0}
    first = await responses.create(input="Hi", instructions="Be brief.", background=True, **asked)
    await until(lambda: model.counts["running"])
    assert (first.status, (await responses.retrieve(first.id)).status) == ("queued", "in_progress")
    with pytest.raises(openai.BadRequestError, match="is in_progress"):
        await responses.create(input="And?", previous_response_id=first.id)
    model.allowance = 99

    async def ended():
        return (response := await responses.retrieve(first.id)).output_text and response

    turns = [{"role": "user", "content": "Hi"}, *(await until(ended)).output]
    previous = first
    for question in "And?", "So?":
        previous = await responses.create(input=question, previous_response_id=previous.id, **asked)
        turns.append({"role": "user", "content": question})
        unstored = await responses.create(input=turns, store=False, **asked)
        assert model.requests[-1].prompt == model.requests[-2].prompt
        assert await responses.retrieve(previous.id) == previous
        turns += previous.output
    await responses.delete(first.id)
    for client, id in (
        (responses, first.id),
        (responses, unstored.id),
        (gateway.openai("other").responses, previous.id),
    ):
        with pytest.raises(openai.NotFoundError):
            await client.retrieve(id)


async def test_a_background_stream_resumes_after_any_event_and_any_gateway(start, model, until):
    first, model.allowance = start(), 4
    body = {"input": "Hi", "max_output_tokens": 9, "background": True, "stream": True}
    body |= {"temperature": 0}  # A drawn token may be held back, and so make no event of its own.
    job = await submit(first.http, body | {"background": False}, "/v1/responses")
    await collect(first.http, f"{job}.7", "/v1/responses")
    await first.die()
    responses, model.allowance = start().openai().responses, 99
    events = [event async for event in await responses.retrieve(f"resp_{job}", stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert (len(deltas), "".join(deltas)) == (9, events[-1].response.output_text)
    rest = await responses.retrieve(f"resp_{job}", stream=True, starting_after=5)
    assert [event async for event in rest] == events[6:]
    assert len([event async for event in await responses.create(**body)]) == len(events)


async def test_cancelling_stops_the_work_and_a_failure_is_a_status(start, model, until):
    responses, model.allowance = start().openai().responses, 0
    job = await responses.create(input="Hi", background=True)
    await until(lambda: model.counts["running"])
    assert [(await responses.cancel(job.id)).status for _ in range(2)] == ["cancelled"] * 2
    await until(lambda: not model.counts["running"])
    job = await responses.create(input="Hi", background=True, max_output_tokens=8191)

    async def failed():
        return (await responses.retrieve(job.id)).error

    assert "max_output_tokens" in (await until(failed)).message


SHARING = {"default": {"result_cache": True}, "other": {"result_cache": True}, "plain": {}}


async def test_identical_deterministic_requests_are_computed_once_per_tenant(start, model):
    gateways = start(tenants=SHARING), start(tenants=SHARING)
    answers = await asyncio.gather(*(g.http.post(ROUTE, json=BODY) for g in gateways * 4))
    assert (len({a.json()["choices"][0]["text"] for a in answers}), len(model.requests)) == (1, 1)
    later = (await gateways[0].http.post(ROUTE, json=BODY | {"seed": 3, "user": "u"})).json()
    assert (later["usage"]["prompt_tokens_details"], len(model.requests)) == (
        {"cached_tokens": 1},
        1,
    )
    for tenant, fields, computed in [
        ("other", {}, 1),
        ("plain", {}, 2),
        ("default", {"temperature": 1}, 2),
        ("default", {"temperature": 1, "seed": 1}, 1),
        ("default", {"stop": "a"}, 1),
        ("default", {"cache_salt": "s"}, 1),
        ("default", {"max_tokens": 3}, 1),
    ]:
        model.requests.clear()
        for gateway in gateways:
            await direct(gateway.client(tenant), BODY | fields)
        assert len(model.requests) == computed, fields


@pytest.mark.parametrize("how", ["leaves", "falls silent"])
async def test_a_reader_goes_on_when_the_writer(start, model, until, how, monkeypatch):
    gateway = start(tenants=SHARING)
    expected, model.allowance = await direct(gateway.client("plain")), 5
    stored = []
    monkeypatch.setattr(gateway.generator.admission._observer, "first_token", stored.append)
    writer = asyncio.create_task(direct(gateway.http))
    await until(lambda: not model.allowance and stored)
    reader = asyncio.create_task(direct(gateway.http))
    if how == "leaves":
        writer.cancel()
    else:
        monkeypatch.setattr("cluster.requests.sharing.SILENCE_SECONDS", 0.1)
    await until(lambda: model.requests[-1].output)
    model.allowance = 99
    assert await reader == expected
    assert how == "leaves" or await writer == expected


async def test_a_stream_past_its_limit_ends_with_an_error_and_its_work_stops(
    start, model, until, monkeypatch
):
    monkeypatch.setattr("cluster.api.streaming.MAX_STREAM_BYTES", 2000)
    body = {"prompt": "Once", "max_tokens": 5000, "stream": True}
    response = await start().http.post("/v1/completions", json=body)
    *_, last, done = response.text.strip().split("\n\n")
    assert ("stream: may have" in last, done) == (True, "data: [DONE]")
    await until(lambda: not model.counts["running"])
    assert model.counts["tokens"] < 5000


async def test_a_running_job_and_the_tenants_outlive_a_sentinel_failover(
    start, model, until, tmp_path
):
    with redis_under_sentinel(tmp_path) as (url, master, replica):
        http = (await start(redis_url=url).join()).http
        expected, model.allowance = await direct(http), 5
        await http.put("/admin/tenants/early")
        token = await submit(http)
        await until(lambda: not model.allowance)
        await until(lambda: replica.client().keys("*:notes:*"))
        master.stop()
        model.allowance = 10**9
        assert await direct(http) == expected

        async def writes():
            return (await http.put("/admin/tenants/late")).is_success

        await until(writes)
        assert [each["text"] for each in (await collect(http, token)).json()["choices"]] == expected
        assert {b"early", b"late"} <= set(replica.client().hkeys(":tenants"))
