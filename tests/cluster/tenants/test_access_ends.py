"""Keys that expire or are revoked, and tenants that are disabled or deleted, while work runs."""

import asyncio
import json
import time
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from cluster.errors import RequestError
from cluster.protocol.options import Options
from cluster.requests.request import GenerationRequest
from tests.cluster.jobs.test_batches import line
from tests.cluster.jobs.test_requests import BODY, ROUTE, collect, submit

pytestmark = pytest.mark.anyio
TENANT = "/admin/tenants/other"
FLOWS = {"one": {"inputs": "text", "steps": {"a": {"prompt": "$text"}}}}
ENDINGS = {"disable": "tenant_disabled", "delete": "tenant_not_found"}
ENDINGS |= {"revoke": "invalid_api_key", "expire": "invalid_api_key"}


@pytest.fixture
async def scene(start, monkeypatch):
    """A key is used at one gateway, and the admin acts at another."""
    first, gateway = [await start(admin_key="root", workflows=FLOWS).join() for _ in "ab"]
    admin = first.client("other", "root")
    key = (await admin.post(f"{TENANT}/keys", json={"label": "ci", "expires_in": "1h"})).json()
    await gateway.catch_up()

    async def end(how):
        if how == "expire":
            later = SimpleNamespace(time=lambda: key["expires_at"])
            monkeypatch.setattr("cluster.tenants.registry.time", later)
        elif how == "disable":
            await admin.patch(TENANT, json={"enabled": False})
        else:
            await admin.delete(TENANT if how == "delete" else f"{TENANT}/keys/{key['id']}")

    http = gateway.client("other", key["key"])
    return SimpleNamespace(gateway=gateway, admin=admin, key=key, http=http, end=end)


@pytest.mark.parametrize("how", ENDINGS)
async def test_running_requests_end_with_the_reason_and_are_billed(scene, model, until, how):
    model.allowance, model.prefilled = 3, 1
    stream = asyncio.create_task(scene.http.post(ROUTE, json=BODY | {"stream": True}))
    await until(lambda: not model.allowance)
    asked = {ROUTE: BODY, "/v1/workflows/one": {"inputs": {"text": "Go"}}}
    waiting = [asyncio.create_task(scene.http.post(to, json=body)) for to, body in asked.items()]
    bystander = asyncio.create_task(scene.gateway.client("default", "root").post(ROUTE, json=BODY))
    await until(lambda: model.counts["running"] == 4)

    await scene.end(how)
    last = (await stream).text.split("data: ")[-2]
    errors = json.loads(last), *[answer.json() for answer in await asyncio.gather(*waiting)]
    assert [error["error"]["code"] for error in errors] == [ENDINGS[how]] * 3
    await until(lambda: model.counts["running"] == 1)
    (used,) = await scene.gateway.meter.report(["other"])
    assert (used["cancelled_requests"], used["cancelled_completion_tokens"]) == (3, 3)
    model.allowance = 99
    assert (await bystander).status_code == 200


async def test_the_work_of_a_reader_that_is_stuck_ends_too(scene, model, until):
    model.allowance, tenant = 1, scene.gateway.registry.find("other")
    request = GenerationRequest(tenant, "handle", ["Go"], Options(max_tokens=9))
    async with aclosing(scene.gateway.generator.generate(request)) as deltas:
        await anext(deltas)
        await scene.end("disable")
        await until(lambda: not model.counts["running"])
        with pytest.raises(RequestError, match="disabled"):
            await anext(deltas)


async def test_a_guarded_stream_ends_while_it_is_silent(scene):
    async def silent():
        yield "first"
        await asyncio.Event().wait()

    tenant = scene.gateway.registry.find("other")
    items = scene.gateway.watchdog.stream(tenant, scene.key["id"], silent())
    assert await anext(items) == "first"
    reading = asyncio.ensure_future(anext(items))
    await scene.end("revoke")
    with pytest.raises(RequestError, match="was revoked"):
        await reading


@pytest.mark.parametrize("how", ["disable", "delete", "revoke"])
async def test_jobs_workflows_and_batches_stop(scene, model, until, how, tmp_path):
    http, model.allowance = scene.http, 0
    jobs = await submit(http), await submit(http, {"inputs": {"text": "Go"}}, "/v1/workflows/one")
    file = await http.post("/v1/files", files={"file": line(1).encode()}, data={"purpose": "batch"})
    asked = {"input_file_id": file.json()["id"], "endpoint": ROUTE, "completion_window": "24h"}
    batch = (await http.post("/v1/batches", json=asked)).json()["id"]
    await until(lambda: model.counts["running"] == 3)

    await scene.end(how)
    await until(lambda: not model.counts["running"])
    if how == "delete":
        assert not [path for path in tmp_path.glob("files/other.0/**/*") if path.is_file()]
        return

    async def failure():
        return (await scene.admin.get(f"/v1/batches/{batch}")).json()["errors"]

    await scene.admin.patch(TENANT, json={"enabled": True})
    errors = [(await collect(scene.admin, job)).json()["error"] for job in jobs]
    assert [e["code"] for e in errors + (await until(failure))["data"]] == [ENDINGS[how]] * 3


async def test_a_job_outlives_the_expiry_of_its_key(scene, model, until):
    model.allowance = 0
    job = await submit(scene.http)
    await until(lambda: model.requests)
    await scene.end("expire")
    await scene.gateway.catch_up()
    assert "has expired" in (await scene.http.get("/v1/models")).text
    model.allowance = 99
    assert (await collect(scene.admin, job)).status_code == 200


async def test_a_listing_shows_use_and_revocation_and_the_log_says_who_revoked(scene, serve_log):
    async def listed(query=""):
        return (await scene.admin.get(f"{TENANT}/keys{query}")).json()["keys"]

    survivor = (await scene.admin.post(f"{TENANT}/keys")).json()["id"]
    assert [key["last_used_at"] for key in await listed()] == [None, None]
    await scene.http.get("/v1/models")
    await scene.gateway.last_use.flush()
    await scene.end("revoke")
    assert [key["id"] for key in await listed()] == [survivor]
    _, gone = await listed("?include=revoked")
    assert (gone["id"], gone["label"], gone["revoked"]) == (scene.key["id"], "ci", True)
    assert gone["created"] <= gone["last_used_at"] <= time.time()
    (audit,) = [record.message for record in serve_log.records if "revoke_key" in record.message]
    assert json.loads(audit).items() >= {"key": gone["id"], "actor": "admin"}.items()
    assert survivor not in audit


async def test_an_expiry_is_one_time_in_the_future(scene):
    async def create(**body):
        return (await scene.admin.post(f"{TENANT}/keys", json=body)).json()

    for at in 4_102_444_800, "2100-01-01T00:00:00Z":
        assert (await create(expires_at=at))["expires_at"] == 4_102_444_800
    assert (await create(expires_at=5))["error"]["param"] == "expires_at"
    assert (await create(expires_at=4_102_444_800, expires_in=5))["error"]["param"] == "expires_in"
