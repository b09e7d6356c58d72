import asyncio
import random
import subprocess

import pytest
from redis import RedisError

from cache.checkpoints import KVCacheSpec
from cache.connection import Breaker, RedisAddress
from cache.directory import Directory, Publisher
from cache.keys import block_keys
from cache.tiers import DISK, HOST, Listing
from tests.servers import RedisServer, free_port

pytestmark = pytest.mark.anyio
KEYS = block_keys(b"root", range(16 * 37), 16)


@pytest.fixture
async def directory(redis_server):
    async with RedisAddress(redis_server.url, "test").connect() as redis:
        yield Directory(redis, "test")


def publisher_of(directory, replica, keys):
    publisher = Publisher(directory, replica)
    publisher.record(Listing("acme", key, 0) for key in keys)
    return publisher


async def matched(directory, tenant="acme"):
    return (await directory.lookup(tenant, ["r"], KEYS))["r"].blocks


async def test_a_lookup_gives_each_replicas_longest_prefix_for_that_tenant_alone(directory):
    lengths = {f"r{n}": n for n in (0, 1, 2, 19, 36, 37)}
    for replica, length in lengths.items():
        await publisher_of(directory, replica, KEYS[:length]).flush()
    assert await directory.lookup("acme", list(lengths), KEYS) == {
        r: (n, n, n, 0) for r, n in lengths.items()
    }
    assert set((await directory.lookup("other", list(lengths), KEYS)).values()) == {(0, 0, 0, 0)}


async def test_evictions_and_a_leaving_replica_are_withdrawn(directory, redis_server):
    publisher = publisher_of(directory, "r", KEYS)
    await publisher.flush()
    publisher.record(Listing("acme", key, None) for key in KEYS[10:])
    await publisher.flush(renew=False)
    assert await matched(directory) == 10
    await publisher.withdraw()
    assert redis_server.client().dbsize() == 0


async def test_entries_end_with_their_lease_even_if_written_late(directory, redis_server):
    directory.lease = 0.2
    await directory.update("acme", "r", dict.fromkeys(KEYS, 0), [])
    async with asyncio.timeout(30):
        while await matched(directory):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    assert redis_server.client().keys() == []


async def test_entries_are_published_again_after_redis_lost_them(directory, redis_server):
    publisher = publisher_of(directory, "r", KEYS)
    await publisher.flush()
    redis_server.client().flushall()
    await publisher.flush()
    assert await matched(directory) == 37


async def test_a_failed_batch_is_made_up_for_even_if_the_count_is_unchanged(
    directory, redis_server
):
    publisher = publisher_of(directory, "r", [*KEYS[:5], b"other"])
    await publisher.flush()
    publisher.record([Listing("acme", b"other", None), Listing("acme", KEYS[5], 0)])
    redis_server.client().config_set("min-replicas-to-write", 1)
    with pytest.raises(RedisError):
        await publisher.flush()
    redis_server.client().config_set("min-replicas-to-write", 0)
    await publisher.flush(renew=False)
    assert await matched(directory) == 6


async def test_a_url_can_carry_a_password_and_tls(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext"
    names = "subjectAltName=DNS:localhost"
    subprocess.run([*request.split(), names, "-keyout", key, "-out", certificate], check=True)  # noqa: ASYNC221
    options = f"--port 0 --tls-port {port} --tls-auth-clients no --requirepass p@ss".split()
    files = "--tls-cert-file", certificate, "--tls-key-file", key
    server = RedisServer(tmp_path, *options, *files).start()
    try:
        url = f"rediss://:p%40ss@localhost:{port}?ssl_ca_certs={certificate}"
        async with RedisAddress(url, "test").connect() as redis:
            directory = Directory(redis, "test")
            await publisher_of(directory, "r", KEYS).flush()
            assert await matched(directory) == 37
    finally:
        server.stop()


async def test_the_breaker_skips_calls_while_redis_hangs_and_then_tries_again():
    now, calls = 0.0, []
    breaker = Breaker(deadline=0.01, tolerance=2, rest=1, clock=lambda: now)

    async def hang():
        calls.append(now)
        await asyncio.Event().wait()

    async def answer():
        return "ok"

    assert [await breaker.call(hang) for _ in range(5)] == [None] * 5
    assert (len(calls), await breaker.call(answer)) == (2, None)
    now = 1.5
    assert [await breaker.call(answer) for _ in range(2)] == ["ok", "ok"]


@pytest.mark.parametrize("counts", [(3, 5, 9), (0, 0, 4), (0, 7, 0), (6, 0, 30), (0, 1, 1)])
async def test_a_lookup_says_which_part_is_in_which_tier(directory, counts):
    tiers = [0] * counts[0] + [HOST] * counts[1] + [DISK] * counts[2]
    await directory.update("acme", "r", dict(zip(KEYS, tiers, strict=False)), [])
    match = (await directory.lookup("acme", ["r"], KEYS))["r"]
    assert match == (sum(counts), counts[0] + counts[1], counts[0], 0)


@pytest.mark.parametrize("spec", [KVCacheSpec(0, 0, 3), KVCacheSpec(2, 3), KVCacheSpec(1, 2, 2)])
async def test_a_replica_is_credited_only_with_what_it_can_resume(directory, spec):
    rng, credits = random.Random(0), set()
    for replica in map(str, range(30)):
        chain = KEYS[: rng.randrange(len(KEYS))]
        branches = (branch.keys(key) for key in chain for branch in spec.branches)
        held = {*chain, *(key for keys in branches for key in keys[: rng.choice([1, 9, 9])])}
        await publisher_of(directory, replica, held).flush()
        match = (await directory.lookup("acme", [replica], KEYS, spec.branches))[replica]
        whole = (
            blocks
            for blocks in range(len(chain) + 1)
            if held.issuperset(key for _, path in spec.paths(chain[:blocks]) for key in path)
        )
        assert match.blocks == max(whole) == spec.resumable(chain, held.__contains__)
        assert max(match.blocks, match.seen) == len(chain)
        credits.add(match.blocks == len(chain))
    assert credits == {False, True}
