import asyncio
import csv
import pickle
from datetime import date
from decimal import Decimal

import openai
import pytest

from cache.connection import RedisAddress
from cluster.config import Settings
from cluster.config.prices import Prices
from cluster.errors import BudgetError, InternalError, RateLimitError, RequestError
from cluster.protocol.results import Tokens
from cluster.tenants.usage import COUNTS, Meter
from tests.cluster.jobs.test_batches import begin, line
from tests.cluster.jobs.test_requests import BODY, ROUTE, collect, poll, submit
from tests.cluster.jobs.test_shedding import unreadable

pytestmark = pytest.mark.anyio
PRICES = {"input": 0.1, "cached_input": 0.01, "output": 0.7, "service_tiers": {"flex": 0.3}}
# BODY then costs 12.
BY_OUTPUT = {"prices": {"output": 1_000_000}, "tenants": {"default": {"budget_per_month": 20}}}


async def usage(gateway, query=""):
    return (await gateway.http.get(f"/v1/usage?{query}")).json()["tenants"]["default"]


async def spend_the_budget(gateway):
    assert [(await gateway.http.post(ROUTE, json=BODY)).status_code for _ in "ab"] == [200] * 2


async def test_cost_is_the_sum_over_responses_across_gateways_a_restart_and_new_prices(start):
    expected = {"default": Decimal(0), "flex": Decimal(0)}

    async def ask(gateway, n, output_price):
        tier = "flex" if n % 3 else "default"
        body = BODY | {"prompt": [5] * (n + 1), "n": 1 + n % 2, "service_tier": tier}
        used = (await gateway.http.post(ROUTE, json=body)).json()["usage"]
        cost = used["prompt_tokens"] * Decimal("0.1") + used["completion_tokens"] * output_price
        expected[tier] += cost * Decimal("0.3" if n % 3 else 1) / 10**6

    old = [start(prices=PRICES) for _ in "ab"]
    await asyncio.gather(*(ask(old[n < 4], n, Decimal("0.7")) for n in range(10)))
    for gateway in old:
        await gateway.meter.close()
        await gateway.die()
    new = start(prices=PRICES | {"output": 3})
    await asyncio.gather(*(ask(new, n, 3) for n in range(4)))

    used = await usage(new, "by=service_tier")
    assert used["cost"] == float(sum(expected.values()))
    assert {g["service_tier"]: g["cost"] for g in used["groups"]} == {
        tier: float(cost) for tier, cost in expected.items()
    }
    table = (await new.http.get("/admin/usage?by=month&format=csv")).text.splitlines()
    assert table[0].split(",")[:11] == ["tenant", "month", *COUNTS, "cost"]
    assert sum(Decimal(row["cost"]) for row in csv.DictReader(table)) == sum(expected.values())


@pytest.mark.parametrize(
    ("prices", "cost", "savings"),
    [(PRICES, "0.000001340", "0.00000036"), ({"input": 1e12}, "10000000", "0")],
)
async def test_cached_and_cancelled_tokens_are_priced(redis_server, prices, cost, savings):
    meter = Meter(RedisAddress(redis_server.url, "").connect(), "", prices=Prices(**prices))
    for finished in True, False:
        meter.count("a", "k", "default", Tokens(10**13, 4 * 10**12, 10**12), finished=finished)
    meter.count_replicas("a", 1.5)
    (row,) = await meter.report(["a"])
    each = Decimal(cost) * 10**12
    assert (row["cost"], row["cancelled_cost"], meter.spent("a")) == (2 * each, each, 2 * each)
    assert (row["cache_savings"], row["replica_seconds"]) == (2 * Decimal(savings) * 10**12, 1.5)


async def test_a_budget_holds_on_every_gateway_and_after_a_restart(start, until):
    one, two = [await start(**BY_OUTPUT).join() for _ in "ab"]
    await one.http.post(ROUTE, json=BODY)
    assert (await usage(one))["budget"].items() >= {"limit": 20, "remaining": 8}.items()
    await two.http.post(ROUTE, json=BODY)
    await until(lambda: one.meter.spent("default") == two.meter.spent("default") == 24)
    for gateway in one, two, await start(**BY_OUTPUT).join():
        refused = await gateway.http.post(ROUTE, content=unreadable())
        assert (refused.status_code, refused.headers["x-should-retry"]) == (429, "false")
        with pytest.raises(openai.RateLimitError) as caught:
            await gateway.openai().responses.create(input="Hi")
        assert caught.value.code == caught.value.type == "insufficient_quota"
    assert (await usage(two))["budget"].items() >= {"spent": 24, "remaining": 0}.items()


async def test_without_redis_a_gateway_adds_its_own_spending_to_the_last_known(start, redis_server):
    gateway = start(**BY_OUTPUT)
    await gateway.http.post(ROUTE, json=BODY)
    await gateway.meter.flush()
    await (gateway := start(**BY_OUTPUT)).budgets.refresh()
    redis_server.stop()
    for status in 200, 429:
        await gateway.budgets.refresh()
        assert (await gateway.http.post(ROUTE, json=BODY)).status_code == status


@pytest.mark.parametrize("relief", ["raise", "month"])
async def test_jobs_and_batches_wait_for_the_budget_past_the_usual_deadline(
    start, model, until, monkeypatch, serve_log, relief
):
    monkeypatch.setattr("cluster.jobs.generating.DEADLINE_SECONDS", -1)
    gateway = await start(**BY_OUTPUT).join()
    await spend_the_budget(gateway)
    job, batch = await submit(gateway.http), await begin(client := gateway.openai(), [line(1)])
    await until(lambda: serve_log.text.count('"limit": "budget_per_month"') >= 2)
    assert ((await poll(gateway.http, job)).status_code, len(model.requests)) == (202, 2)

    if relief == "raise":
        await gateway.http.patch("/admin/tenants/default", json={"budget_per_month": 100})
    else:
        monkeypatch.setattr("cluster.tenants.usage.today", lambda: date(2999, 1, 1))

    async def completed():
        return (await client.batches.retrieve(batch.id)).request_counts.completed

    assert (await collect(gateway.http, job)).status_code == 200
    assert await until(completed) == 1


async def test_a_job_that_would_outlast_its_storage_fails_for_want_of_budget(start, monkeypatch):
    monkeypatch.setattr("cluster.jobs.generating.BUDGET_WAIT_SECONDS", -1)
    await spend_the_budget(gateway := start(**BY_OUTPUT))
    failed = await collect(gateway.http, await submit(gateway.http))
    assert (failed.status_code, failed.json()["error"]["code"]) == (429, "insufficient_quota")


async def test_a_budget_without_prices_is_refused(start):
    with pytest.raises(RequestError, match=r"tenants\.a\.budget_per_month: .*prices"):
        Settings.parse({"tenants": {"a": {"budget_per_month": 5}}})
    http, path = (await start().join()).http, "/admin/tenants/other"
    refused = await http.patch(path, json={"budget_per_month": 5})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "budget_per_month")
    assert (await http.put(path, json=(await http.get(path)).json())).status_code == 200


@pytest.mark.parametrize(
    "error",
    [RateLimitError("a", "b", 7), BudgetError("a"), InternalError(), RequestError("a", param="b")],
)
def test_an_error_is_pickled_whole(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
