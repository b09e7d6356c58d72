"""What the gateway does with the replicas' standings, over fake replicas."""

import asyncio

import pytest

from actors.protocol import SHARED
from actors.replica.standing import Standing
from tests.cluster.fakes import Formula
from tests.cluster.requests.test_dispatch import answer

pytestmark = pytest.mark.anyio


class Telling(Formula):
    def __init__(self, standing=None, **more):
        super().__init__(**more)
        self.standing, self.pulls = standing, []

    async def rpc(self, method, *args):
        self.pulls += [args] * (method == "pull")
        return self.standing if method == "standing" else await super().rpc(method, *args)


async def briefed(gateway):
    forecaster = gateway.generator.dispatcher.placer.forecaster
    forecaster.note(SHARED, "default")
    await forecaster.refresh()
    return gateway


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        (Standing(prefill=0.004), Standing(prefill=0.001)),
        (Standing(room={"default": 0}), Standing(room={"default": 500})),
    ],
    ids=["slower", "its share is full"],
)
async def test_cold_prompts_avoid_a_replica_that_is_worse_for_them(start, worse, better):
    gateway = await briefed(start(replicas={"a": Telling(worse), "b": Telling(better)}))
    assert [(await answer(gateway, [n] * 600))["replica"] for n in range(3)] == [*"bbb"]


@pytest.mark.parametrize("pulls", [True, False])
async def test_a_hot_prefix_is_pulled_once_by_a_quiet_replica(start, until, pulls):
    a, b = Telling(), Telling()
    gateway = start(replicas={"a": a, "b": b}, routing={"pull_from_peers": pulls})
    await answer(gateway, document := list(range(1600)))
    a.allowance = 0
    waiting = [asyncio.create_task(answer(gateway, document + [n] * 20)) for n in range(9)]
    await until(lambda: len(a.requests) == 10)
    a.allowance = 999
    await asyncio.gather(*waiting)
    assert [(chain.keys, donor) for chain, donor in b.pulls] == [(a.requests[0].keys, "a")] * pulls


@pytest.mark.parametrize(
    ("routing", "options", "expected"),
    [
        ({}, {}, -7),
        ({"eviction": "lru"}, {}, 0),
        ({}, {"prompt_cache_options": {"ttl": 300}}, 300),
    ],
)
async def test_a_learned_lifetime_yields_to_the_setting_and_to_a_ttl(
    start, monkeypatch, routing, options, expected
):
    monkeypatch.setattr("cluster.routing.returns.Returns.observe", lambda *_: 7)
    replica = Telling(Standing(capacity={"default": 100}))
    await answer(await briefed(start(replicas={"a": replica}, routing=routing)), **options)
    assert replica.requests[0].keep_seconds == expected
