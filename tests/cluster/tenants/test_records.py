import asyncio
import json

import pytest

from cache.connection import RedisAddress
from cluster.config import Settings
from cluster.config.keys import hash_key
from cluster.errors import RequestError, ServerError, UnavailableError
from cluster.tenants.admin import TenantAdmin
from cluster.tenants.records import Record, apply_config
from cluster.tenants.registry import Registry
from cluster.tenants.withdrawn import WithdrawnKeys


async def no_adapters(adapters):
    assert not adapters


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
    enabled_again = change(removed, enabled=True)
    assert apply_config(enabled_again, {}) == enabled_again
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
        '"declared":{"replicas":0},"generation":"00ff","deleted":false,'
        '"dropped":false,"notes":{},"revoked":[]}'
    )
    redis_server.client().hset("p:tenants", mapping={"@revision": "1", "acme": stored})
    registry = Registry(RedisAddress(redis_server.url, "p").connect(), "p", {}, {})
    assert await registry.refresh()
    acme = registry.find("acme")
    assert (acme.generation, acme.settings.replicas) == ("00ff", 2)
    assert acme.settings.api_keys == [hash_key("k")]


@pytest.mark.anyio
async def test_concurrent_changes_all_land_and_an_empty_redis_erases_nothing(redis_server):
    registries = [
        Registry(RedisAddress(redis_server.url, "p").connect(), "p", {}, {}) for _ in "ab"
    ]
    admins = [TenantAdmin(registry, None, registry.refresh, no_adapters) for registry in registries]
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


def test_a_revoked_key_stays_revoked_whatever_the_config_does():
    records = {"acme": declare({}, api_keys=["leaked"])["acme"].but(revoked=["leaked"])}
    assert declare(declare(records), api_keys=["leaked", "new"])["acme"].keys == ["new"]


def test_a_removed_key_stays_out_at_a_start_without_redis(tmp_path):
    tenants = {"acme": {"api_keys": ["leaked", "good"]}}
    settings = Settings(state_dir=tmp_path, admin_key="root", tenants=tenants)
    fresh = apply_config({}, settings.declared())
    WithdrawnKeys(settings).note(change(fresh, api_keys=[hash_key("good")]))
    assert WithdrawnKeys(settings).remove_from(fresh)["acme"].keys == [hash_key("good")]
    (note,) = tmp_path.iterdir()
    assert json.loads(note.read_text()) == {"format": 1, "keys": [hash_key("leaked")]}
    note.write_text("")
    with pytest.raises(ServerError, match=f"{note.name} in state_dir is damaged"):
        WithdrawnKeys(settings)


def test_defaults_fill_only_what_a_tenant_leaves_unset():
    records = declare({}, requests_per_minute="unlimited")
    registry = Registry(None, "", records, {"requests_per_minute": 5, "weight": 2})
    shown = TenantAdmin(registry, None, None, None).describe("acme")
    assert (shown["requests_per_minute"], shown["weight"]) == ("unlimited", 2)
