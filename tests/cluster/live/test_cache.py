import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.servers import eventually


def query(server, tenant, *prompts):
    response = server.http.post(
        "/v1/cache/query", json={"prompts": prompts}, headers={"x-tenant": tenant}
    )
    return response.raise_for_status().json()["results"]


def test_prewarming_is_seen_by_a_query_a_request_and_the_tree(server, tenant, tokens):
    head, chat = tokens(64), [{"role": "user", "content": "Read this. " * 20}]
    first = server.handle.prewarm.remote(head + tokens(32), tenant=tenant).result()
    assert (first["prompt_tokens"], first["cached_tokens"]) == (96, 0)
    body = {"messages": chat, "prompt_cache_options": {"ttl": "30m"}}
    server.http.post(
        "/v1/cache/prewarm", json=body, headers={"x-tenant": tenant}
    ).raise_for_status()
    known, chatted, unknown = query(server, tenant, head + tokens(20), chat, "Something else")
    holding = {"replica": first["replica"], "cached_tokens": 64}
    assert known["replicas"] == [holding | {"tiers": {"device": 64, "host": 0, "disk": 0}}]
    assert (chatted["cached_tokens"], unknown["cached_tokens"]) == (
        chatted["prompt_tokens"] // 16 * 16,
        0,
    )
    assert server.handle.query.remote([head]).result()[0]["cached_tokens"] == 0, "another tenant's"
    eventually(lambda: server.cached_blocks(tenant))
    assert server.complete(head + tokens(17), tenant)["cached"] == 64
    printed = server.command("cache", "tree", tenant).stdout
    assert {("64", "64"), ("32", "96"), ("16", "80")} < {
        *re.findall(r"(\d+) tokens, to (\d+)", printed)
    }
    assert f"{first['replica']} (device)" in printed
    assert server.http.get("/admin/usage").json()["tenants"][tenant]["completion_tokens"] == 4


def test_kv_that_is_read_can_be_written_elsewhere_and_nothing_else_can(server, new_tenant, tokens):
    source, target, prompt, app = new_tenant(), new_tenant(), tokens(100), server.handle
    cold = server.complete(prompt, source, max_tokens=8)
    read = app.read_cache.remote(prompt + tokens(50), tenant=source).result()
    assert (read["tokens"], len(read["payloads"])) == (prompt[:96], 6)
    assert app.read_cache.remote(prompt, tenant=target).result() == {"tokens": [], "payloads": []}
    good = read["payloads"]
    for ids, payloads, message in [
        (tokens(96), good, "payloads.0: is for other tokens"),
        (prompt, [*good[:3], good[3][:-1], *good[4:]], "payloads.3: is damaged"),
        (prompt, [b"junk"], "payloads.0: is not a block"),
        (prompt[:32], good, "payloads: there are 6"),
        (prompt, "bytes", "payloads: should be"),
    ]:
        with pytest.raises(ValueError, match=message):
            app.write_cache.remote(ids, payloads, tenant=target).result()
    assert query(server, target, prompt)[0]["cached_tokens"] == 0
    assert app.write_cache.remote(**read, tenant=target).result()["cached_tokens"] == 96
    eventually(lambda: server.cached_blocks(target))
    warm = server.complete(prompt, target, max_tokens=8)
    assert (warm["text"], warm["cached"]) == (cold["text"], 96)


def test_a_busy_replicas_prefix_is_pulled_by_an_idle_one(server, tenant, tokens):
    document = tokens(3000)
    cold = server.complete(document, tenant)
    eventually(lambda: server.cached_blocks(tenant))
    prompts = [document] * 48  # enough for the overload filter to turn some away from it
    lasting = {"max_tokens": 200, "ignore_eos": True}  # so that they are in flight together
    with ThreadPoolExecutor(48) as threads:
        answers = list(threads.map(lambda p: server.complete(p, tenant, **lasting), prompts))
    assert len({answer["replica"] for answer in answers}) == 2
    assert {a["cached"] for a in answers} <= {2992, 2999}  # the second once the last block is full
    assert all(a["text"].startswith(cold["text"]) for a in answers)


def test_a_tenant_can_turn_chunk_reuse_on(server, new_tenant, tokens):
    def ask(prompt, tenant):  # The key decides only between equal costs.
        return server.complete_when_idle(prompt, tenant, prompt_cache_key="chat")

    chat = tokens(1200)
    for tenant, least, most in (new_tenant(), 0, 16), (new_tenant(cache_reuse=True), 850, 920):
        home = ask(chat, tenant)["replica"]
        trimmed = ask(chat[:20] + chat[301:], tenant)
        assert (trimmed["replica"], least <= trimmed["cached"] <= most) == (home, True)


@pytest.mark.long
def test_a_prefill_replica_computes_long_prompts_and_its_death_loses_nothing(
    server, new_tenant, tokens
):
    tenant, short, long, doomed = new_tenant(), tokens(100), tokens(1000), tokens(5000)
    expected = [server.complete(prompt, new_tenant())["text"] for prompt in (long, doomed)]
    server.http.patch("/admin/pools/shared", json={"prefill_replicas": 1}).raise_for_status()
    try:
        server.wait_until_ready()
        roles = {replica["id"]: replica["role"] for replica in server.replicas()}
        assert sorted(roles.values()) == ["decode", "decode", "prefill"]

        def holders(prompt):
            return sorted(roles[r["replica"]] for r in query(server, tenant, prompt)[0]["replicas"])

        server.complete(short, tenant)
        split = server.complete(long, tenant)
        assert (holders(short), holders(long)) == (["decode"], ["decode", "prefill"])
        assert (split["text"], split["cached"], roles[split["replica"]]) == (
            expected[0],
            0,
            "decode",
        )
        assert server.complete(long, tenant)["cached"] == 992

        def helper():
            return next(replica for replica in server.replicas() if replica["role"] == "prefill")

        with ThreadPoolExecutor() as threads:
            asked = [threads.submit(server.complete, doomed, tenant, cache_salt=s) for s in "abc"]
            psutil.Process(eventually(lambda: (now := helper())["running"] and now["pid"])).kill()
            answers = [answer.result() for answer in asked]
        assert {(answer["text"], answer["cached"]) for answer in answers} == {(expected[1], 0)}
        eventually(lambda: "lost its prefill replica" in server.log.read_text(), 10)
    finally:
        server.http.patch("/admin/pools/shared", json={"prefill_replicas": 0})
