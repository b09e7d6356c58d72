"""Placing, dispatching and retrying, over fake replicas."""

import asyncio
from contextlib import aclosing

import pytest

from actors.protocol import SHARED
from cluster.errors import RequestError
from cluster.protocol.options import Options
from cluster.requests.request import GenerationRequest
from tests.cluster.fakes import Formula

pytestmark = pytest.mark.anyio

LOST = "replica", "lost"
PROMPT = list(range(300))


def asking(gateway, prompt=PROMPT, tenant="default", **options):
    options = Options.parse({"max_tokens": 8, "seed": 1} | options)
    return GenerationRequest(gateway.registry.find(tenant), "key", [prompt], options)


async def answer(gateway, *args, **options):
    return (await gateway.generator.whole(asking(gateway, *args, **options)))[0]


def load(gateway):
    return {id: m.inflight.requests for id, m in gateway.fleet.pools[SHARED].met.items()}


async def test_a_prompt_goes_where_it_has_been_and_others_to_the_idle_replica(start):
    gateway = start(replicas={"a": Formula(), "b": Formula()})
    prompts = [[n] * 300 for n in (1, 2, 2, 1, 1)]
    assert [(await answer(gateway, each))["replica"] for each in prompts] == [*"abbaa"]
    assert load(gateway) == {"a": 0, "b": 0}


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.parametrize("code", ["lost", "failed", "refused"])
async def test_a_request_goes_on_elsewhere_from_the_tokens_that_it_has(start, tokens, code):
    expected = (await answer(start()))["token_ids"]
    gateway = start(replicas={"a": Formula(tokens, ("replica", code)), "b": (b := Formula())})
    assert (await answer(gateway))["token_ids"] == expected
    assert [(r.output, r.suspect) for r in b.requests] == [(tuple(expected[:tokens]), True)]
    assert (list(gateway.fleet.members(SHARED)), load(gateway)) == (["b"], {"a": 0, "b": 0})


async def test_a_request_that_loses_two_replicas_is_not_tried_again(start):
    gateway = start(replicas={"a": Formula(1, LOST), "b": Formula(1, LOST), "c": Formula()})
    with pytest.raises(RequestError, match="2 replicas were lost") as caught:
        await answer(gateway)
    assert (caught.value.status, caught.value.final) == (503, True)


@pytest.mark.parametrize("second", [LOST, ("replica", "refused")])
async def test_a_replica_that_never_ran_a_resumed_request_is_not_counted_against_it(start, second):
    gateway = start(replicas={"a": Formula(1, LOST), "b": Formula(0, second), "c": Formula()})
    assert (await answer(gateway))["replica"] == "c"


@pytest.mark.parametrize(
    ("code", "status"),
    [("failed", 500), ("grammar", 400), ("adapter", 503), ("cancelled", 409), ("expired", 429)],
)
async def test_a_requests_own_error_is_final_and_costs_the_replica_nothing(start, code, status):
    gateway = start(replicas={"a": Formula(0, ("request", code)), "b": (b := Formula())})
    with pytest.raises(RequestError) as caught:
        await answer(gateway)
    assert (caught.value.status, b.requests) == (status, [])
    assert list(gateway.fleet.members(SHARED)) == ["a", "b"]


@pytest.mark.parametrize(("error", "peer"), [(None, "p"), (LOST, None)])
async def test_a_long_prompt_is_fetched_from_a_prefill_replica_or_else_computed(start, error, peer):
    decoder, helper = Formula(), Formula(0 if error else 9, error)
    await answer(start(replicas={"d": decoder}, prefill={"p": helper}))
    assert [request.max_tokens for request in helper.requests + decoder.requests] == [1, 8]
    assert (decoder.requests[0].peer and decoder.requests[0].peer.address) == peer


async def test_leaving_aborts_every_choice(start, model, until):
    gateway, model.allowance = start(), 1
    async with aclosing(gateway.generator.generate(asking(gateway, n=3))) as deltas:
        await anext(deltas)
    await until(lambda: not model.counts["running"])
    assert (len(model.requests), load(gateway)) == (3, {"replica": 0})


async def test_a_busy_replica_that_is_trusted_again_still_has_its_load(start, model, until):
    gateway, model.allowance = start(), 0
    busy = asyncio.create_task(answer(gateway))
    await until(lambda: model.requests)
    gateway.fleet.pools[SHARED].distrust("replica")
    gateway.fleet.follow(gateway.fleet.targets)
    assert (await until(lambda: gateway.fleet.members(SHARED)))["replica"].inflight.requests == 1
    busy.cancel()


async def test_a_prompt_that_is_given_up_halfway_is_charged_as_far_as_it_came(start, model, until):
    gateway = start(tenants={"default": {"tokens_per_minute": 400}})
    model.allowance, model.prefilled = 0, 250
    leaving = asyncio.create_task(answer(gateway))
    await until(lambda: model.requests)
    leaving.cancel()
    await asyncio.wait([leaving])
    (usage,) = await gateway.meter.report(["default"])
    assert (usage["cancelled_requests"], usage["cancelled_prompt_tokens"]) == (1, 250)
    with pytest.raises(RequestError, match="tokens_per_minute"):
        await answer(gateway, [7] * 300)


async def test_the_last_token_does_not_wait_for_usage_to_be_written(start, monkeypatch):
    gateway = start()
    monkeypatch.setattr(gateway.meter, "_send", None)
    assert (await answer(gateway))["finish_reason"] == "length"


async def test_a_deleted_tenant_is_forgotten(start):
    gateway = start(tenants={"gone": {"requests_per_minute": 9}})
    await answer(gateway, tenant="gone")
    gateway.fleet.follow(gateway.fleet.targets | {"gone": 1})
    gateway.registry.adopt({"default": gateway.registry.records["default"]})
    gateway.fleet.follow({SHARED: 1})
    gateway.limiter.keep_only(gateway.registry.tenants)
    gateway.generator.admission.take_active()
    parts = gateway.generator.admission, gateway.limiter, gateway.fleet
    assert "gone" not in repr(list(map(vars, parts)))


async def test_a_reader_that_is_behind_gets_all_that_waits_in_one_delta(start, model, until):
    gateway, model.allowance, model.unread = start(), 1, None
    async with aclosing(gateway.generator.generate(asking(gateway))) as deltas:
        first, model.allowance = await anext(deltas), 99
        await until(lambda: not model.counts["running"])
        rest = await anext(deltas)
    assert (len(rest["token_ids"]), rest["finish_reason"]) == (7, "length")
    assert first["text"] + rest["text"] == (await answer(gateway))["text"]


async def test_the_work_of_a_reader_that_has_stopped_ends_at_a_bound(
    start, model, until, monkeypatch
):
    monkeypatch.setattr("cluster.requests.dispatch.UNREAD_BYTES", 1000)
    monkeypatch.setattr("cluster.requests.dispatch.UNREAD_SECONDS", 0)
    gateway, model.allowance, model.unread = start(), 1, None
    async with aclosing(
        gateway.generator.generate(asking(gateway, max_tokens=5000, n=2))
    ) as deltas:
        await anext(deltas)
        model.allowance = 10_000
        await until(lambda: not model.counts["running"])
        assert model.counts["tokens"] < 100
        with pytest.raises(RequestError, match="left unread"):
            [delta async for delta in deltas]


async def test_output_that_was_never_read_is_charged_too(start, model, until):
    gateway, model.allowance, model.unread = start(), 1, None
    async with aclosing(gateway.generator.generate(asking(gateway, max_tokens=99))) as deltas:
        await anext(deltas)
        model.allowance = 20
        await until(lambda: not model.allowance)
    assert (await gateway.meter.report(["default"]))[0]["cancelled_completion_tokens"] == 21
