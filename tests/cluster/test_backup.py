import asyncio
import io
import json
import zipfile

import pytest

from tests.cluster.jobs.test_batches import begin, line
from tests.cluster.jobs.test_requests import BODY, collect, direct, submit

pytestmark = pytest.mark.anyio
CONFIG = {"admin_key": "admin", "prices": {"input": 1, "output": 2}}


@pytest.fixture
def cluster(start, redis_server, tmp_path):
    async def one(number, **args):
        place = {"redis_url": f"{redis_server.url}/{number}", "state_dir": tmp_path / str(number)}
        gateway = start(**CONFIG | place | args)
        records = gateway.registry.records
        gateway.registry.adopt(records | {"shared": records["shared"].but(generation=str(number))})
        gateway.admin = gateway.client(key="admin")
        return await gateway.join()

    return one


async def get(gateway, route):
    return (await gateway.admin.get(route)).raise_for_status()


async def restore(gateway, content):
    return await gateway.admin.post("/admin/restore", content=content)


async def test_work_that_was_half_done_goes_on_after_a_restore(cluster, model, until):
    old = await cluster(1)
    await old.admin.put("/admin/tenants/acme", json={"weight": 3})
    made = [(await old.admin.post("/admin/tenants/acme/keys")).json() for _ in "ab"]
    await old.admin.delete(f"/admin/tenants/acme/keys/{made[1]['id']}")
    http, client = old.client("acme", made[0]["key"]), old.openai("acme")
    client.api_key, expected = made[0]["key"], await direct(http)
    ended = await submit(http, **{"idempotency-key": "once"})
    await collect(http, ended)
    model.allowance = 400
    batch = await begin(client, [line(n, f"Line {n}") for n in range(300)])
    await until(lambda: not model.allowance)
    waiting = await submit(http, BODY)
    routes = "/admin/tenants", "/admin/tenants/acme/keys?include=revoked"
    before = [(await get(old, route)).json() for route in routes]
    content = (await get(old, "/admin/backup")).content
    await old.die()

    model.allowance, new = 10**9, await cluster(2)
    told = (await restore(new, content)).raise_for_status().json()
    assert [told[name] for name in ("keys", "jobs", "files", "resumed_jobs")] == [1, 3, 1, 2]
    assert [(await get(new, route)).json() for route in routes] == before
    http, client = new.client("acme", made[0]["key"]), new.openai("acme")
    client.api_key = made[0]["key"]
    assert (await new.client("acme", made[1]["key"]).get("/v1/models")).status_code == 401
    assert await submit(http, **{"idempotency-key": "once"}) == ended
    for token in ended, waiting:
        assert [c["text"] for c in (await collect(http, token)).json()["choices"]] == expected

    async def output():
        return (await client.batches.retrieve(batch.id)).output_file_id

    lines = (await client.files.content(await until(output))).text.splitlines()
    assert sorted(int(json.loads(each)["custom_id"]) for each in lines) == [*range(300)]
    assert (await client.files.content(batch.input_file_id)).text.count("Line") == 300
    assert (await get(new, "/admin/usage")).json()["tenants"]["acme"]["requests"] <= 303


async def test_a_restore_that_was_cut_short_can_be_repeated_and_counts_usage_once(
    cluster, monkeypatch
):
    old, new = await cluster(1), await cluster(2)
    await collect(old.admin, await submit(old.admin))
    await direct(new.admin)  # as an operator would, to see that it works
    content = (await get(old, "/admin/backup")).content
    with monkeypatch.context() as patch:
        patch.setattr("cluster.backup.restore._restore_files", lambda *_: open("/dev/full/x"))  # noqa: PTH123, SIM115
        assert "can be run again" in (await restore(new, content)).text
    other = (await get(old, "/admin/backup")).content
    assert "partly restored" in (await restore(new, other)).text
    (await restore(new, content)).raise_for_status()
    assert (await get(new, "/admin/usage")).json()["tenants"]["default"]["requests"] == 2
    for gateway in old, new:
        assert "restored already" in (await restore(gateway, content)).text


async def test_a_cluster_that_is_not_empty_and_a_file_that_is_not_whole_are_refused(cluster):
    old, used, busy, empty = [await cluster(number) for number in (1, 2, 3, 4)]
    await old.admin.put("/admin/tenants/acme")
    await used.admin.put("/admin/tenants/mine")
    await submit(busy.admin)
    content = (await get(old, "/admin/backup")).content
    assert "changes to 'mine'" in (await restore(used, content)).text
    assert "has jobs" in (await restore(busy, content)).text
    with zipfile.ZipFile(newer := io.BytesIO(), "w") as archive:
        archive.writestr("manifest.json", '{"format": 2}')
    flipped = content[:80] + bytes([content[80] ^ 1]) + content[81:]
    for bad in b"", content[:-30], flipped, newer.getvalue():
        refusal = await restore(empty, bad)
        assert (refusal.status_code, "Warmfront" in refusal.text) == (400, True)
    assert "acme" not in (await get(empty, "/admin/tenants")).text


async def test_a_tenant_that_only_the_old_config_had_stays_enabled(cluster):
    old = await cluster(1, tenants={"acme": {"api_keys": ["its-key"]}})
    new, keyless = await cluster(2), await cluster(3, admin_key=None)
    content = (await get(old, "/admin/backup")).content
    assert (await restore(new, content)).json()["not_in_config"] == ["acme"]
    assert await direct(new.client("acme", "its-key"))
    assert "need admin_key" in (await restore(keyless, content)).text


async def test_a_backup_is_refused_while_redis_is_away(cluster, redis_server):
    gateway = await cluster(1)
    await asyncio.to_thread(redis_server.stop)
    assert (await gateway.admin.get("/admin/backup")).status_code == 503
