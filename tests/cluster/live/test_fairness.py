import csv
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby

import openai
import pytest

from tests.servers import eventually

ENDLESS = {"prompt": "Go", "max_tokens": 6000, "ignore_eos": True}


@contextmanager
def clients(count, ask):
    """`count` threads that repeat `ask` until the block ends. Any failure fails the test."""
    done = threading.Event()

    def client():
        for _ in range(2000):
            if not done.is_set():
                ask()

    with ThreadPoolExecutor(count) as threads:
        running = [threads.submit(client) for _ in range(count)]
        try:
            yield
        finally:
            done.set()
            for each in running:
                each.result()


def post(server, tenant, **body):
    return server.http.post(
        "/v1/completions", json={"prompt": "Go"} | body, headers={"x-tenant": tenant}
    )


@pytest.mark.long
def test_weights_hold_across_replicas_and_gateways_under_skewed_traffic(server, new_tenant, tokens):
    heavy, light, served = new_tenant(weight=3), new_tenant(), []

    def asker(tenant):
        return lambda: (server.complete(tokens(1500), tenant, max_tokens=1), served.append(tenant))

    with clients(14, asker(heavy)), clients(30, asker(light)):
        eventually(lambda: len(served) >= 160, 200)
    shares = Counter(served[20:160])
    print(f"service was {shares[heavy] / shares[light]:.2f} to 1")
    assert shares[heavy] / shares[light] == pytest.approx(3, rel=0.1)
    assert len(server.status()["gateways"]) == 2


def test_a_tenant_within_its_share_keeps_its_hits_through_a_flood(server, new_tenant, tokens):
    quiet, flood = new_tenant(), new_tenant()
    for other in "default", "acme":
        server.http.delete(f"/admin/tenants/{other}/cache").raise_for_status()
    documents, flooded = [tokens(641) for _ in range(8)], []  # 40% of the cache
    homes = Counter(server.complete_when_idle(each, quiet)["replica"] for each in documents)
    assert max(homes.values()) <= 5, "six would be over its share of one replica"
    with clients(16, lambda: flooded.append(server.complete(tokens(1000), flood, max_tokens=20))):
        eventually(lambda: len(flooded) * 1000 >= 10 * 2 * 400 * 16, 200)
        kept = sum(server.complete(document, quiet)["cached"] for document in documents) / 5120
    print(f"{kept:.1%} of its hits were kept")
    assert kept >= 0.9


def test_a_purge_a_cap_and_cache_false_free_the_blocks_everywhere(server, tenant, tokens):
    prompts, path = [tokens(801) for _ in range(4)], f"/admin/tenants/{tenant}"
    assert [server.complete(p, tenant)["cached"] for p in prompts * 2] == [0] * 4 + [800] * 4
    server.http.delete(f"{path}/cache").raise_for_status()
    eventually(lambda: server.cached_blocks(tenant) == 0)
    assert [server.complete(p, tenant)["cached"] for p in prompts] == [0] * 4
    server.http.patch(path, json={"max_cache_share": 0.1}).raise_for_status()
    eventually(lambda: server.cached_blocks(tenant) == 2 * 40)
    server.http.patch(path, json={"cache": False}).raise_for_status()
    assert [server.complete(p, tenant)["cached"] for p in prompts[:1] * 3] == [0] * 3
    eventually(lambda: server.cached_blocks(tenant) == 0)


@pytest.mark.parametrize(
    ("highest", "asked", "given"),
    [
        ("default", "priority", "default"),
        ("default", "flex", "flex"),
        ("priority", "scale", "priority"),
        ("flex", "auto", "flex"),
    ],
)
def test_the_response_says_which_tier_served_it(server, new_tenant, highest, asked, given):
    chat = server.openai(new_tenant(max_service_tier=highest)).chat.completions.create(
        model="tiny", messages=[{"role": "user", "content": "Hi"}], max_tokens=1, service_tier=asked
    )
    assert chat.service_tier == given


def test_queues_are_bounded_in_time_and_length_and_a_higher_tier_passes(server, new_tenant, tokens):
    tenant = new_tenant(max_service_tier="priority", queue_timeout=0.2, max_queued=2)
    body, hogs = ENDLESS | {"max_tokens": 3000, "stream": True}, []
    for _ in range(2):  # Each leaves no room for a second on its replica.
        hogs.append(server.send(body | {"prompt": tokens(3300)}, tenant))
        assert b"200 OK" in hogs[-1].recv(99)
        eventually(lambda: all(server.recorded_load() == len(hogs) for _ in range(4)))
    late = post(server, tenant, prompt=tokens(3300))
    assert (late.status_code, "queue_timeout" in late.text) == (429, True)
    assert post(server, tenant, prompt=tokens(3300), service_tier="priority").status_code == 200
    server.http.patch(f"/admin/tenants/{tenant}", json={"queue_timeout": 60})
    with ThreadPoolExecutor(4) as threads:
        crowd = [threads.submit(post, server, tenant, prompt=tokens(3300)) for _ in range(4)]
        eventually(lambda: sum(each.done() for each in crowd) >= 2)
        for hog in hogs:
            hog.close()
        assert sum("max_queued" in each.result().text for each in crowd) >= 2


def test_past_a_rate_the_client_gets_429_with_openais_headers(server, new_tenant):
    tenant = new_tenant(requests_per_minute=3)
    remaining = [post(server, tenant).headers["x-ratelimit-remaining-requests"] for _ in range(3)]
    assert remaining == ["2", "1", "0"]
    with pytest.raises(openai.RateLimitError, match="requests_per_minute") as caught:
        server.openai(tenant).completions.create(model="tiny", prompt="Go", stream=True)
    assert 1 <= int(caught.value.response.headers["retry-after"]) <= 20
    with pytest.raises(RuntimeError, match="requests_per_minute"):
        server.handle.generate.remote("Go", tenant=tenant).result()


def test_cached_tokens_cost_no_quota(server, new_tenant, tokens):
    tenant, prompt = new_tenant(tokens_per_minute=1000), tokens(801)
    eventually(
        lambda: post(server, tenant, prompt=prompt).is_success and server.cached_blocks(tenant)
    )
    assert [post(server, tenant, prompt=prompt).status_code for _ in range(3)] == [200] * 3
    assert post(server, tenant, prompt=tokens(801)).status_code == 429


def test_a_disconnect_returns_its_place_and_is_counted_apart(server, new_tenant):
    tenant = new_tenant(max_concurrent=1, max_context=6100)
    assert (
        post(server, tenant, prompt=[5, 6], max_tokens=6099).json()["error"]["code"]
        == "context_length_exceeded"
    )
    connection = server.send(ENDLESS | {"stream": True}, tenant)
    assert b"200 OK" in connection.recv(99)
    assert "max_concurrent" in post(server, tenant).text
    connection.close()
    eventually(lambda: post(server, tenant).is_success, 10)  # well before its lease would end
    usage = server.http.get("/admin/usage").json()["tenants"][tenant]
    assert (usage["requests"], usage["completion_tokens"], usage["cancelled_requests"]) == (
        1,
        16,
        1,
    )
    assert usage["cancelled_completion_tokens"] > 0


def test_usage_is_exactly_the_sum_of_the_responses(server, tenant, tokens):
    created = server.http.post(f"/admin/tenants/{tenant}/keys").json()
    client, document = server.openai(key=created["key"]), tokens(100)

    def ask(n):
        asked = {"model": "tiny", "prompt": document + tokens(n), "n": 1 + n % 3, "stop": " t"}
        if n % 2:
            return client.completions.create(**asked).usage
        options = {"include_usage": True}
        return list(client.completions.create(**asked, stream=True, stream_options=options))[
            -1
        ].usage

    with ThreadPoolExecutor(8) as threads:
        usages = list(threads.map(ask, range(40)))
    expected = {
        "requests": 40,
        "prompt_tokens": sum(u.prompt_tokens for u in usages),
        "cached_tokens": sum(u.prompt_tokens_details.cached_tokens for u in usages),
        "completion_tokens": sum(u.completion_tokens for u in usages),
        "cancelled_requests": 0,
    }

    def own():
        return server.client(created["key"]).get("/v1/usage").json()["tenants"]

    eventually(lambda: expected.items() <= own()[tenant].items(), 10)
    assert list(own()) == [tenant]
    table = server.http.get("/admin/usage?by=day&by=key&format=csv").text.splitlines()
    (row,) = (row for row in csv.DictReader(table) if row["tenant"] == tenant)
    assert (row["key"], int(row["prompt_tokens"])) == (created["id"], expected["prompt_tokens"])
    assert not server.http.get("/admin/usage?end=2000-01-01").json()["tenants"][tenant]["requests"]
    assert server.http.get("/admin/usage?by=week").status_code == 400


@pytest.mark.long
def test_a_load_ramp_grows_an_isolated_pool_from_nothing_and_shrinks_it(server, new_tenant, tokens):
    replicas = {"min": 0, "max": 2, "target_ttft": 0.5, "scale_down_after": "1h"}
    tenant, targets, served = new_tenant(replicas=replicas, isolated=True), [], set()
    shared, watcher = {each["id"] for each in server.replicas()}, server.client(server.admin_key)

    def ask(length=2000):
        served.add(server.complete(tokens(length), tenant, max_tokens=1)["replica"])

    def at(size):
        # From one gateway, over one connection, since two hear of a change at different moments.
        looked = watcher.get("/admin/status", headers={"connection": "keep-alive"})
        pool = looked.json()["pools"][tenant]
        targets.append(pool["target"])
        return pool["target"] == pool["ready"] == size

    assert at(0)
    with clients(1, lambda: (ask(8), time.sleep(1))):
        eventually(lambda: at(1) and served)
        with clients(24, ask):
            eventually(lambda: at(2) and len(served) == 2, 150)
        # Each half of the ramp has terms under which a stall of the machine can't reverse it.
        replicas |= {"target_ttft": "1h", "scale_down_after": "4s"}
        server.http.patch(f"/admin/pools/{tenant}", json={"replicas": replicas}).raise_for_status()
        eventually(lambda: at(1))
    eventually(lambda: at(0))
    assert [target for target, _ in groupby(targets)] == [0, 1, 2, 1, 0]
    assert not served & shared
    asked = {"json": {"prompt": "Go"}, "headers": {"x-tenant": tenant}}
    assert server.http.post("/v1/cache/explain", **asked).is_success  # which starts a replica too
