import asyncio
from itertools import count

import pytest

from cache.connection import REDIS_ERRORS, RedisAddress
from cluster.config.tenants import TenantSettings
from cluster.errors import RateLimitError
from cluster.protocol.results import Tokens
from cluster.tenants import limits
from cluster.tenants.limits import Limiter, Reservation
from cluster.tenants.records import Tenant
from cluster.tenants.usage import Meter

pytestmark = pytest.mark.anyio
_ids = count()


def asking(tokens=0, **terms):
    return Reservation(str(next(_ids)), Tenant("acme", "", TenantSettings(**terms)), tokens)


async def granted(limiter, reservation):
    try:
        await limiter.reserve(reservation)
    except RateLimitError:
        return False
    return True


@pytest.fixture
def connect(redis_server):
    return RedisAddress(redis_server.url, "p").connect


@pytest.fixture(params=["redis", "local"])
def limiter(request, redis_server, connect):
    if request.param == "local":
        redis_server.stop()
    return Limiter(connect(), "p", gateways=1)


@pytest.mark.parametrize(
    "terms", [{"requests_per_minute": 5}, {"tokens_per_minute": 55}, {"max_concurrent": 5}]
)
async def test_a_limit_is_atomic_across_gateways(connect, terms):
    limiters = [Limiter(connect(), "p", gateways=2) for _ in "ab"]
    attempts = [granted(limiters[n < 3], asking(10, **terms)) for n in range(20)]
    assert sum(await asyncio.gather(*attempts)) == 5


async def test_a_refusal_names_the_limit_and_says_when_to_retry(limiter):
    headers = await limiter.reserve(asking(requests_per_minute=1))
    assert headers == {
        "x-ratelimit-limit-requests": "1",
        "x-ratelimit-remaining-requests": "0",
        "x-ratelimit-reset-requests": "60s",
    }
    with pytest.raises(RateLimitError, match="requests_per_minute of 1") as caught:
        await limiter.reserve(asking(requests_per_minute=1))
    assert 30 < int(caught.value.headers["retry-after"]) <= 60
    with pytest.raises(RateLimitError, match="shorten it") as caught:
        await limiter.reserve(asking(101, tokens_per_minute=100))
    assert caught.value.headers["x-should-retry"] == "false"


async def test_settling_returns_what_was_not_used_and_charges_the_rest(limiter):
    terms = {"tokens_per_minute": 100, "max_concurrent": 1}
    first, second = asking(90, **terms), asking(80, **terms)
    assert await granted(limiter, first)
    assert not await granted(limiter, asking(1, **terms))
    await limiter.settle(first, 10)
    assert await granted(limiter, second)
    await limiter.settle(second, 500)
    assert not await granted(limiter, asking(1, **terms))


async def test_without_redis_a_gateway_enforces_its_share_which_refills(redis_server, connect):
    now = 0
    limiter = Limiter(connect(), "p", gateways=2, clock=lambda: now)
    assert await granted(limiter, asking(requests_per_minute=6))
    redis_server.stop()
    assert sum([await granted(limiter, asking(requests_per_minute=6)) for _ in range(6)]) == 2
    now = 20
    assert sum([await granted(limiter, asking(requests_per_minute=6)) for _ in range(6)]) == 1


async def test_what_redis_allowed_beyond_a_gateways_share_is_no_debt(redis_server, connect):
    now, terms = 0, {"requests_per_minute": 8, "tokens_per_minute": 80}
    limiter = Limiter(connect(), "p", gateways=4, clock=lambda: now)
    assert all([await granted(limiter, asking(10, **terms)) for _ in range(8)])
    redis_server.stop()
    now = 60
    assert sum([await granted(limiter, asking(10, **terms)) for _ in range(8)]) == 2


async def test_a_place_lasts_only_while_its_gateway_renews_it(connect, monkeypatch):
    dead, alive, other = (Limiter(connect(), "p", gateways=1) for _ in range(3))
    monkeypatch.setattr(limits, "LEASE_SECONDS", 0.2)
    for limiter in dead, alive:
        await limiter.reserve(asking(max_concurrent=2))
    monkeypatch.undo()
    await alive.renew_leases()
    await asyncio.sleep(0.3)
    assert [await granted(other, asking(max_concurrent=2)) for _ in "ab"] == [True, False]


async def test_usage_counts_once_though_an_answer_is_lost_and_waits_for_redis(
    redis_server, connect
):
    meter = Meter(connect(), "p")
    add = meter._add

    async def add_and_lose_the_answer(*arguments):
        await add(*arguments)
        raise TimeoutError

    redis_server.stop()
    meter.count("acme", "k", "default", Tokens(10, 4, 2), finished=True)
    with pytest.raises(REDIS_ERRORS):
        await meter.flush_soon()
    redis_server.start()
    meter._add = add_and_lose_the_answer
    with pytest.raises(TimeoutError):
        await meter.flush()
    meter._add = add
    meter.count("acme", "k", "default", Tokens(5, 0, 1), finished=False)
    (row,) = await meter.report(["acme"])
    assert list(row.values()) == ["acme", 1, 10, 4, 2, 1, 5, 0, 1, 0, 0, 0, 0]


async def test_usage_format_1_is_read(redis_server, connect):
    stored = {"2026-01-01 admin requests": 2, "2026-01-02 key-1 requests": 3}
    redis_server.client().hset("p:usage:1:{gone}", mapping=stored)
    redis_server.client().sadd("p:usage:1", "gone")
    rows = await Meter(connect(), "p").report([], ["key", "service_tier"], everyone=True)
    assert {(row["service_tier"], row["cost"]) for row in rows} == {("unknown", 0)}
    assert [(r["tenant"], r["key"], r["requests"]) for r in rows] == [
        ("gone", "admin", 2),
        ("gone", "key-1", 3),
    ]
