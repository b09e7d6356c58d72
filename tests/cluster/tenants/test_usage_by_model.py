"""Usage, prices, limits and history, when a tenant's requests go to several models."""

import asyncio
import csv
import json
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from cluster.errors import BudgetError, RateLimitError
from cluster.protocol.results import Tokens
from cluster.requests.admission import SAMPLES
from cluster.telemetry.history import History
from cluster.telemetry.summary import Summary
from cluster.tenants.usage import this_month
from tests.cluster.jobs.test_requests import BODY, ROUTE
from tests.cluster.tenants.test_billing import usage

pytestmark = pytest.mark.anyio
EACH = 1_000_000  # a price of 1 for each token
MODELS = {
    "embed": {"model": "org/embedder", "prices": {"input": 2 * EACH}},
    "plain": {"model": "a/b"},
}
PRICES = {"input": EACH, "output": EACH, "service_tiers": {"flex": 0.5}}


@pytest.fixture
def serve(start):
    def with_terms(**terms):
        return start(
            served_model_name="m", models=MODELS, prices=PRICES, tenants={"default": terms}
        )

    return with_terms


def ticket(gateway, model="embed", tier="default"):
    tenant, summary = gateway.registry.tenants["default"], Summary()
    request = SimpleNamespace(
        id=str(id(summary)), tenant=tenant, key="k", service_tier=tier, headers={}, summary=summary
    )
    return gateway.generator.admission.ticket(request, gateway.registry.models[model])


def inputs(count):
    return [
        SimpleNamespace(index=n, reached=0, cached=0, unbilled=0, task=None) for n in range(count)
    ]


def answer(gateway, held, index):
    held.choices[index].reached = 5
    gateway.generator.admission.record_input(held, "replica")


async def embed(gateway, count=2, **asked):
    async with ticket(gateway, **asked) as held:
        held.choices = inputs(count)
        await gateway.generator.admission.reserve(held, 5 * count)
        for index in range(count):
            answer(gateway, held, index)
        held.finished = True


async def by_model(gateway, *fields):
    groups = (await usage(gateway, "by=model"))["groups"]
    return {group["model"]: [group[field] for field in fields] for group in groups}


async def test_each_model_has_its_own_usage_prices_and_log_line(serve, serve_log):
    gateway = serve()
    total = (await gateway.http.post(ROUTE, json=BODY)).json()["usage"]["total_tokens"]
    for asked in {}, {"tier": "flex"}, {"model": "plain"}:
        await embed(gateway, **asked)
    gateway.meter.count_replicas("default", 1.5, "embed")
    assert await by_model(gateway, "requests", "cost", "replica_seconds") == {
        "embed": [2, 20 + 10, 1.5],
        "m": [1, total, 0],
        "plain": [1, 10, 0],
    }
    lines = [json.loads(r.message) for r in serve_log.records if '"request"' in r.message]
    logged = [(line["model"], line["inputs"], line["status"]) for line in lines]
    assert logged == [("m", 0, 200), ("embed", 2, 200), ("embed", 2, 200), ("plain", 2, 200)]


async def test_older_formats_count_as_the_default_models_and_towards_the_budget(serve):
    gateway = serve(budget_per_month=40)
    old = {
        ":usage:1:{default}": {"2026-01-01 admin requests": 2, "2026-01-01 admin prompt_tokens": 7},
        ":usage:2:{default}": {
            f"2026-01-01 admin default {EACH}/0/0 requests": 3,
            f"2026-01-01 admin default {EACH}/0/0 prompt_tokens": 25,
            "2026-01-01 pool none 0/0/0 replica_milliseconds": 4000,
        },
        ":usage:2:{default}:spent": {f"{this_month()} {EACH}": 25},
    }
    for name, fields in old.items():
        await gateway.redis.hset(name, mapping=fields)
    await embed(gateway, model="")
    fields = "requests", "prompt_tokens", "cost", "replica_seconds"
    assert await by_model(gateway, *fields) == {"m": [6, 42, 35, 4]}

    await embed(gateway)
    assert (await usage(gateway))["budget"]["spent"] == 55
    with pytest.raises(BudgetError):
        await embed(gateway, model="plain")
    assert (await gateway.http.post(ROUTE, json=BODY)).status_code == 429


async def test_any_name_comes_back_whole_and_is_no_formula_in_csv(serve):
    gateway, names = serve(), ['=1+1,"a" b', "org/é 2"]
    for name in names:
        gateway.meter.count("default", "k", "default", Tokens(1, 0, 0), finished=True, model=name)
    assert [*await by_model(gateway)] == names
    table = (await gateway.http.get("/v1/usage?by=model&format=csv")).text.splitlines()
    assert [row["model"] for row in csv.DictReader(table)] == [f"'{names[0]}", names[1]]


async def test_a_cancelled_embedding_pays_for_what_was_computed_and_gets_the_rest_back(serve):
    gateway = serve(tokens_per_minute=20, max_concurrent=1)
    with pytest.raises(asyncio.CancelledError):
        async with ticket(gateway) as held:
            held.choices = inputs(4)
            await gateway.generator.admission.reserve(held, 20)
            answer(gateway, held, 2)
            raise asyncio.CancelledError
    fields = "requests", "cancelled_requests", "cancelled_prompt_tokens", "cancelled_cost"
    assert await by_model(gateway, *fields) == {"embed": [0, 1, 5, 10]}
    await embed(gateway, count=3, model="plain")
    with pytest.raises(RateLimitError, match="tokens_per_minute"):
        await embed(gateway, count=4)


async def test_an_embedding_holds_one_place_in_the_queue_until_its_last_input(serve):
    gateway = serve(max_queued=1)
    async with ticket(gateway) as held:
        held.choices = inputs(3)
        for index in range(3):
            refused = await gateway.http.post(ROUTE, json=BODY)
            assert "max_queued" in refused.json()["error"]["message"]
            answer(gateway, held, index)
        assert (await gateway.http.post(ROUTE, json=BODY)).status_code == 200


async def test_a_slow_queue_at_one_model_refuses_nothing_at_another(serve):
    gateway = serve()
    async with AsyncExitStack() as stack:
        held = [await stack.enter_async_context(ticket(gateway, "")) for _ in range(SAMPLES)]
        for n in range(3):
            held[n].backlog.start(arrived=0, now=1000.0 * n)
        assert "queue_timeout" in (await gateway.http.post(ROUTE, json=BODY)).text
        await gateway.generator.admission.screen(gateway.registry.tenants["default"], "k")
        await embed(gateway)


async def test_the_history_is_of_all_models_or_of_one(serve):
    history = History(serve().redis, "")
    for model, status in ("m", 200), ("embed", 200), ("embed", 500), ("", 429):
        history.add(Summary(model=model, status=status))
    await history.flush()
    for model, expected in {"": [4, 2], "embed": [2, 1], "m": [1, 0], "gone": [0, 0]}.items():
        points = (await history.read(model))["points"]
        assert [sum(p[field] for p in points) for field in ("requests", "errors")] == expected


async def test_demand_is_told_by_model_for_requests_that_are_not_refused(serve):
    take = (gateway := serve(tokens_per_minute=20)).generator.admission.take_active
    with pytest.raises(RateLimitError):
        await embed(gateway, count=5, model="")
    async with ticket(gateway, "plain"):
        await embed(gateway)
        assert take() == {("default", "plain"), ("default", "embed")}
        assert take() == {("default", "plain")}
    assert [take(), take()] == [{("default", "plain")}, set()]
