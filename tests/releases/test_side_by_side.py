"""During an upgrade, a released gateway reads what today's code stores."""

import asyncio
import os
import sys

import pytest

from cache.connection import RedisAddress
from cluster.config.prices import Prices
from cluster.protocol.results import Tokens
from cluster.tenants.records import KeyNote, apply_config
from cluster.tenants.registry import Registry
from cluster.tenants.usage import Meter
from tests.releases.released import in_git, install

RELEASE = "1f70679"
READ = """
import asyncio, sys
from redis.asyncio import Redis
from cluster.tenants.registry import Registry
from cluster.tenants.usage import Meter

async def read(redis):
    await (registry := Registry(redis, "p", {}, {})).refresh()
    rows = await Meter(redis, "p").report(await Meter(redis, "p").tenants())
    print(registry.find("acme").settings.weight, rows[0]["tenant"], *sorted(registry.tenants))

asyncio.run(read(Redis.from_url(sys.argv[1])))
"""


@pytest.mark.anyio
async def test_a_released_gateway_reads_budgets_expiries_models_and_usage(redis_server, tmp_path):
    if not in_git(RELEASE):
        pytest.skip(f"git doesn't have the released commit {RELEASE}: this needs a full clone")
    install(RELEASE, old := tmp_path / "installed")
    redis = RedisAddress(redis_server.url, "p").connect()
    terms = {"weight": 3, "budget_per_month": 5, "allowed_models": ["embed"]}
    terms["models"] = {"embed": {"replicas": 1}}
    records = apply_config({}, {"acme": terms, "models.embed": {"model": "org/embedder"}})
    records["acme"] = records["acme"].but(notes={"hash": KeyNote(expires_at=1)})
    await Registry(redis, "p", {}, {}).change(lambda _: records)
    meter = Meter(redis, "p", prices=Prices(input=0.2))
    meter.count("acme", "key", "flex", Tokens(9, 1, 2), finished=True, model="embed")
    await meter.flush()

    command, env = [sys.executable, "-P", "-c", READ, redis_server.url], {"PYTHONPATH": str(old)}
    process = await asyncio.create_subprocess_exec(
        *command, env=os.environ | env, stdout=asyncio.subprocess.PIPE
    )
    assert (await process.communicate())[0].split() == [b"3.0", b"acme", b"acme"]
    await (registry := Registry(redis, "p", {}, {})).refresh()
    assert registry.records == records
