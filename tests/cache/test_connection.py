import pytest

from cache.connection import RedisAddress, examine, too_old
from cluster.config import Settings
from cluster.control import embedded_redis
from cluster.errors import RequestError


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("REPLICAOF 127.0.0.1 0", "read only"),
        ("CONFIG SET maxmemory 1", "maxmemory"),
        ("CONFIG SET min-replicas-to-write 1", "replicas"),
    ],
)
async def test_a_redis_that_refuses_writes_is_found_out(redis_server, command, cause):
    async with RedisAddress(redis_server.url, "").connect() as client:
        assert "reason" not in await examine(client, "")
        await client.execute_command(*command.split())
        found = await examine(client, "")
    assert (found["writable"], cause in found["reason"]) == (False, True)


def test_a_redis_that_is_too_old_stops_the_start(redis_server, monkeypatch):
    assert [bool(too_old(each)) for each in ("6.0.16", "6.2.0", "10.0.1")] == [True, False, False]
    monkeypatch.setattr("cache.connection.LEAST_VERSION", (99, 0))
    for settings in Settings(), Settings(redis_url=redis_server.url):
        with pytest.raises(ValueError, match=r"can't run jobs; Warmfront needs 99\.0"):
            embedded_redis.check_version(settings)
    embedded_redis.check_version(Settings(allow_old_redis=True))
    redis_server.stop()
    embedded_redis.check_version(settings)  # It may come later.


def test_a_sentinel_url_names_its_sentinels_its_master_and_two_passwords():
    url = "rediss+sentinel://me:p%40ss@one,[::1]:7/main/2?sentinel_password=s&ssl_ca_certs=/ca"
    pool = RedisAddress(Settings(redis_url=url).redis_url, "").connect().connection_pool
    own = [each.connection_pool.connection_kwargs for each in pool.sentinel_manager.sentinels]
    assert [(each["host"], each["port"], each["password"]) for each in own] == [
        ("one", 26379, "s"),
        ("::1", 7, "s"),
    ]
    assert {
        "username": "me",
        "password": "p@ss",
        "db": 2,
        "ssl_ca_certs": "/ca",
    }.items() <= pool.connection_kwargs.items()
    assert (pool.service_name, "SSL" in pool.connection_class.__name__) == ("main", True)
    for rest in "one:26379", ",/main", "one/main/x":
        with pytest.raises(RequestError, match="should name the master"):
            Settings.parse({"redis_url": f"redis+sentinel://{rest}"})
