import asyncio

import pytest

from cache.connection import RedisAddress
from cluster.errors import RequestError, UnavailableError
from cluster.tenants.admin import TenantAdmin
from cluster.tenants.keys import hash_key
from cluster.tenants.records import Record, apply_config
from cluster.tenants.registry import Registry


def declare(records, **fields):
    return apply_config(records, {"acme": fields})


def change(records, **fields):
    return {"acme": records["acme"].but(fields=records["acme"].fields | fields)}


def test_a_field_is_applied_again_only_when_it_changes_in_the_config():
    records = change(declare({}, replicas=1), replicas=3)
    assert declare(records, replicas=1) == records
    assert declare(records, replicas=1, enabled=True)["acme"].fields["replicas"] == 3
    assert declare(records, replicas=0)["acme"].fields == {"replicas": 0}
    assert declare(records)["acme"].fields == {}


def test_a_removed_key_stays_removed_when_the_configs_other_keys_change():
    records = change(declare({}, api_keys=["leaked", "old"]), api_keys=["old", "manual"])
    keys = declare(records, api_keys=["leaked", "new"])["acme"].fields["api_keys"]
    assert keys == ["manual", "new"]


def test_a_tenant_that_leaves_the_config_is_disabled_until_it_returns():
    records = declare({}, replicas=1)
    removed = apply_config(records, {})
    assert removed["acme"].fields == {"replicas": 1, "enabled": False}
    assert apply_config(removed, {}) == removed
    assert declare(removed, replicas=1) == records


def test_a_tenant_made_or_deleted_at_run_time_stays_so():
    records = {"manual": Record(), "acme": Record(declared={"api_keys": ["k"]}, deleted=True)}
    assert declare(records, api_keys=["k"]) == records
    revived = declare(records, api_keys=["k"], replicas=1)["acme"]
    assert (revived.deleted, revived.fields) == (False, {"api_keys": [], "replicas": 1})


@pytest.mark.anyio
async def test_format_1_is_read(redis_server):
    stored = (
        f'{{"format":1,"fields":{{"api_keys":["{hash_key("k")}"],"replicas":2}},'
        '"declared":{"replicas":0},"generation":"00ff","deleted":false}'
    )
    redis_server.client().hset("p:tenants", mapping={"@revision": "1", "acme": stored})
    registry = Registry(RedisAddress(redis_server.url, "p").connect(), "p", {})
    assert await registry.refresh()
    acme = registry.find("acme")
    assert (acme.generation, acme.settings.replicas) == ("00ff", 2)
    assert acme.settings.api_keys == [hash_key("k")]


@pytest.mark.anyio
async def test_concurrent_changes_all_land_and_an_empty_redis_erases_nothing(redis_server):
    registries = [Registry(RedisAddress(redis_server.url, "p").connect(), "p", {}) for _ in "ab"]
    admins = [TenantAdmin(registry, None) for registry in registries]
    await registries[0].change(lambda _: declare({}))
    await asyncio.gather(*(admins[n % 2].put(f"t{n}", {}) for n in range(10)))
    with pytest.raises(RequestError, match="need admin_key"):
        await admins[0].patch("acme", {"api_keys": ["k"]})
    await registries[1].refresh()
    redis_server.client().flushall()
    assert not await registries[1].refresh()
    with pytest.raises(UnavailableError):
        await admins[1].put("late", {})
    assert len(registries[1].tenants) == 11
