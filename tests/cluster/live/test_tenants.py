import re
import time
from decimal import Decimal

import openai
import psutil
import pytest

from tests.cluster.live.test_pools import pids
from tests.servers import eventually


def test_every_route_needs_a_key_and_admin_routes_need_the_admins(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(m, re.sub("{.*?}", "acme", path)) for path in paths for m in paths[path]]
    assert len(routes) >= 12
    for method, path in [*routes, ("get", "/openapi.json")]:
        for key in None, "wrong":
            status = server.client(key).request(method, path).status_code
            assert status == (200 if path in ("/health", "/ready") else 401), path
        if path.startswith("/admin"):
            assert server.client("acme-secret").request(method, path).status_code == 403


def test_the_key_decides_the_tenant(server, tokens):
    def cached(client):
        usage = client.completions.create(model="tiny", prompt=prompt, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    prompt = tokens(100)
    assert cached(server.openai(key="acme-secret")) == 0
    assert cached(server.openai("acme")) == 96
    assert cached(server.openai()) == 0
    with pytest.raises(openai.PermissionDeniedError):
        cached(server.openai("default", key="acme-secret"))
    with pytest.raises(openai.NotFoundError, match="nobody"):
        cached(server.openai("nobody"))


def test_a_salt_or_a_deletion_separates_caches(server, tenant, tokens):
    prompt, path = tokens(100), f"/admin/tenants/{tenant}"
    assert [server.complete(prompt, tenant)["cached"] for _ in range(2)] == [0, 96]
    assert server.complete(prompt, tenant, cache_salt="x")["cached"] == 0
    assert server.http.delete(path).status_code == 200
    assert server.http.get(path).status_code == 404
    server.http.put(path)
    assert server.complete(prompt, tenant)["cached"] == 0


def test_keys_work_until_removed_and_are_never_shown_or_stored(server, tenant):
    path, client = f"/admin/tenants/{tenant}", server.client("fresh-secret")
    shown = server.http.patch(path, json={"api_keys": ["fresh-secret"]})
    assert client.get("/v1/models").status_code == 200
    assert server.http.put(path, json=shown.json()).json() == shown.json()
    assert client.get("/v1/models").status_code == 200
    seen = server.http.get("/admin/tenants").text + server.http.get("/admin/status").text
    assert not re.search("secret|sha256", seen)
    stored = b"".join(f.read_bytes() for f in (server.folder / ".warmfront").rglob("*.aof"))
    assert tenant.encode() in stored
    assert b"-secret" not in stored + server.log.read_bytes()
    server.http.patch(path, json={"enabled": False})
    assert client.get("/v1/models").status_code == 403
    server.http.patch(path, json={"api_keys": [], "enabled": None})
    assert client.get("/v1/models").status_code == 401


@pytest.mark.parametrize(
    ("name", "fields", "param"),
    [
        ("Acme", {}, "tenant"),
        ("shared", {}, "tenant"),
        ("a" * 64, {}, "tenant"),
        ("new", {"replicas": -1}, "replicas"),
        ("new", {"replicas": 1.5}, "replicas"),
        ("new", {"replicas": {"min": 2, "max": 1}}, "replicas.min"),
        ("new", {"isolated": True}, "isolated"),
        ("acme", {"weight": 0}, "weight"),
        ("acme", {"weight": "heavy"}, "weight"),
        ("acme", {"requests_per_minute": -1}, "requests_per_minute"),
        ("acme", {"weight": 2, "max_cache_share": 1.5}, "max_cache_share"),
        ("acme", {"max_service_tier": "gold"}, "max_service_tier"),
        ("new", {"replica": 1}, "replica"),
        ("new", {"api_keys": ["acme-secret"]}, "api_keys"),
        ("new", {"api_keys": ["admin-secret"]}, "api_keys"),
        ("new", {"api_keys": ["env:HOME"]}, "api_keys.0"),
    ],
)
def test_a_bad_tenant_is_a_400_that_changes_nothing(server, name, fields, param):
    before = server.http.get("/admin/tenants").json()
    response = server.http.put(f"/admin/tenants/{name}", json=fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert server.http.get("/admin/tenants").json() == before


def test_the_default_tenant_stays_and_an_unknown_one_is_not_created_by_patch(server):
    assert server.http.delete("/admin/tenants/default").status_code == 400
    assert server.http.patch("/admin/tenants/nobody", json={"replicas": 1}).status_code == 404


def test_a_tenants_whole_life_from_the_terminal(server):
    def run(*words):
        done = server.command(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "weight: 3" in run("tenants", "create", "cli", "weight=3")
    assert "max_concurrent: 9" in run("tenants", "set", "cli", "max_concurrent=9")
    assert "cli" in run("tenants")
    key = run("keys", "create", "cli", "--label", "[bold]ci", "--expires-in", "90d").strip()
    assert server.openai(key=key).completions.create(model="tiny", prompt="Go").choices
    listing = run("keys", "list", "cli")
    assert ("[bold]ci" in listing, key in listing) == (True, False)
    key_id = re.search(r"key-\w+", listing)[0]
    assert re.search(f"cli +{key_id} +1 ", run("usage", "--by", "key"))
    run("keys", "revoke", "cli", key_id)
    eventually(
        lambda: all(server.client(key).get("/v1/models").status_code == 401 for _ in range(12)), 2
    )
    assert re.search(
        rf"{key_id} +\[bold\]ci( +\S+ \S+){{3}} +True", run("keys", "list", "cli", "--revoked")
    )
    assert "revoked" in server.command("tenants", "set", "cli", f"api_keys=[{key}]").stderr
    run("tenants", "delete", "cli")
    assert "\ncli,1," in run("usage", "--csv")


def test_cost_is_the_sum_over_the_responses_and_a_budget_holds_on_both_gateways(
    server, new_tenant, tokens
):
    def post():  # on a new connection, which may reach either gateway
        headers = {"x-tenant": tenant, "connection": "close"}
        return server.http.post("/v1/completions", json={"prompt": prompt}, headers=headers)

    def usage():
        return server.http.get("/v1/usage", headers={"x-tenant": tenant}).json()["tenants"][tenant]

    tenant, prompt, cost = new_tenant(budget_per_month=1), tokens(100), Decimal(0)
    for used in (post().json()["usage"] for _ in range(12)):
        cached = used["prompt_tokens_details"]["cached_tokens"]
        cost += Decimal(20 * (100 - cached) + 2 * cached + 80 * used["completion_tokens"]) / 10**8
    eventually(
        lambda: (usage()["cost"], usage()["budget"]["remaining"]) == (float(cost), float(1 - cost))
    )
    assert usage()["cache_savings"] > 0 == usage()["replica_seconds"]
    server.http.patch(f"/admin/tenants/{tenant}", json={"budget_per_month": float(cost)})
    eventually(lambda: all("insufficient_quota" in post().text for _ in range(12)))


@pytest.mark.long
def test_the_replicas_of_a_tenants_own_pool_are_metered(server, new_tenant):
    def seconds():
        used = server.http.get("/admin/usage").json()["tenants"]
        return used[tenant]["replica_seconds"]

    began, tenant = time.monotonic(), new_tenant(replicas=1)
    eventually(lambda: seconds() > 2, 240)
    assert seconds() <= time.monotonic() - began
    assert "shared" not in server.http.get("/admin/usage").json()["tenants"]


@pytest.mark.long
def test_new_prices_replace_no_replica_and_leave_past_costs_alone(server, config, tenant):
    def cost():
        return server.http.get("/admin/usage").json()["tenants"][tenant]["cost"]

    before = pids(server)
    for args, total in (config | {"prices": {"input": 10**6}}, 2), (config, 2.0000012):
        old = server.apply(**args)
        eventually(lambda old=old: not any(map(psutil.pid_exists, old)), 240)
        server.complete([5, 6], tenant, max_tokens=1)
        eventually(lambda total=total: cost() == total)
    assert pids(server) == before
