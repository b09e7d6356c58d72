"""One suite for every result store."""

import asyncio

import pytest

from cache.connection import RedisAddress
from cache.redis_results import RedisResults
from cache.results import OVERHEAD_BYTES, MemoryResults, Page, QuotaError, ResultStore

pytestmark = pytest.mark.anyio
HOUR, ROOM = 3600, 2**53


@pytest.fixture(params=["memory", "redis"])
async def store(request):
    if request.param == "memory":
        yield MemoryResults()
        return
    async with RedisAddress(request.getfixturevalue("redis_server").url, "test").connect() as redis:
        yield RedisResults(redis, "test")


async def test_a_result_exists_first_grows_and_ends_once(store):
    assert isinstance(store, ResultStore)
    assert await store.create("a", "k", b"head", HOUR, ROOM)
    assert not await store.create("a", "k", b"other", HOUR, ROOM)
    assert (await store.head("a", "k"), await store.read("a", "k", 0, 9)) == (
        b"head",
        ([], 0, None),
    )
    assert await store.append("a", "k", 0, [b"0", b"\xff\0"])
    assert await store.append("a", "k", 2, [b"2"])
    assert [await store.finish("a", "k", end, HOUR) for end in (b"x", b"y", b"x")] == [1, 0, 1]
    assert not await store.append("a", "k", 3, [b"late"])
    assert await store.read("a", "k", 1, 1) == Page([b"\xff\0"], 3, b"x")
    assert await store.read("a", "k", 0, 0) == await store.read("a", "k", 7, 9) == ([], 3, b"x")


async def test_of_two_writers_one_wins_and_a_repeat_adds_nothing(store):
    await store.create("a", "k", b"", HOUR, ROOM)
    won = await asyncio.gather(*(store.append("a", "k", 0, [item]) for item in (b"x", b"y")))
    assert sorted(won) == [False, True]
    (item,) = (await store.read("a", "k", 0, 9)).items
    assert await store.append("a", "k", 0, [item])
    assert not await store.append("a", "k", 2, [b"gap"])
    assert (await store.read("a", "k", 0, 9)).length == 1


async def test_another_owners_key_is_as_unknown_as_a_removed_one(store):
    for key in "kept", "removed", "other":
        await store.create("a", key, b"head", HOUR, ROOM)
    assert await store.remove("a", "removed")
    for name in ("b", "kept"), ("a", "removed"):
        assert (await store.head(*name), await store.read(*name, 0, 9)) == (None, None)
        assert not await store.append(*name, 0, [b"x"])
        assert not await store.finish(*name, b"x", HOUR)
        assert not await store.remove(*name)
    assert (await store.keys("a", "k"), await store.keys("b")) == (["kept"], [])


@pytest.mark.parametrize("by", ["removal", "expiry"])
async def test_the_quota_counts_all_of_a_result_until_it_goes(store, by):
    quota = 3 * OVERHEAD_BYTES + 100
    await store.create("a", "lasting", b"", HOUR, quota)
    await store.create("a", "large", b"x" * 50, HOUR, quota)
    await store.append("a", "large", 0, [b"x" * 51])
    with pytest.raises(QuotaError):
        await store.create("a", "next", b"", HOUR, quota)
    assert await store.create("b", "next", b"", HOUR, quota)
    assert await store.finish("a", "large", b"x" * 1000, HOUR if by == "removal" else 0.05)
    await (store.remove("a", "large") if by == "removal" else asyncio.sleep(0.1))
    assert (await store.read("a", "large", 0, 9), await store.keys("a")) == (None, ["lasting"])
    assert await store.create("a", "large", b"x" * (100 + OVERHEAD_BYTES), HOUR, quota)
    assert await store.read("a", "large", 0, 9) == ([], 0, None)


async def test_memory_is_bounded_over_all_owners():
    store = MemoryResults(max_bytes=1000)
    await store.create("a", "k", b"x" * 600, HOUR, ROOM)
    with pytest.raises(QuotaError):
        await store.create("b", "k", b"", HOUR, ROOM)
