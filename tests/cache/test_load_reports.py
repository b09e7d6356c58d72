import pytest

from cache.connection import RedisAddress
from cache.load_reports import LoadReports

pytestmark = pytest.mark.anyio


async def test_a_replica_hears_what_the_others_computed_as_one_total_for_each_tenant(redis_server):
    async with RedisAddress(redis_server.url, "").connect() as redis:
        replicas = {name: LoadReports(redis, "p") for name in "abc"}

        async def serve(name, **computed):
            return await replicas[name].serve("pool", name, [name], computed)

        assert [await serve(name, x=1) for name in "abc"] == [{}] * 3
        await serve("b", x=10, y=5)
        assert await serve("a", x=100) == {"x": 12, "y": 5}
        assert await serve("a") == {}
        assert sorted(await replicas["a"].of_pool("pool")) == [["a"], ["b"], ["c"]]
        await redis.flushall()
        await serve("b", x=10**6)
        assert await serve("a") == {}, "totals that have begun again say nothing yet"
