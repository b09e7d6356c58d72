import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
from ray import serve

from tests.servers import eventually


def ids(server, pool="shared"):
    return {replica["id"] for replica in server.replicas(pool)}


def pids(server, pool="shared"):
    return {replica["pid"] for replica in server.replicas(pool)}


@contextmanager
def steady_traffic(server, tenant):
    """Two clients that check every answer. Yields the set of replicas that have served them."""
    expected, done, served = server.complete("Go", max_tokens=12)["text"], threading.Event(), set()

    def client(stream):
        completions = server.openai(tenant).completions.with_raw_response
        for _ in range(2000):
            raw = completions.create(
                model="tiny", prompt="Go", max_tokens=12, temperature=0, stream=stream
            )
            chunks = raw.parse() if stream else [raw.parse()]
            assert "".join(chunk.choices[0].text for chunk in chunks) == expected
            served.add(raw.headers["x-replica"])
            if done.wait(0.25):  # Replicas start on the same cores.
                return

    with ThreadPoolExecutor(2) as threads:
        clients = [threads.submit(client, stream) for stream in (False, True)]
        try:
            yield served
        finally:
            done.set()
            for finished in clients:
                finished.result()


@pytest.mark.long
def test_a_tenant_is_scaled_up_and_down_under_traffic_with_no_failure(server, tenant, tokens):
    lost_before = server.log.read_text().count("lost its replica")
    document, shared = tokens(200), pids(server)
    server.complete(document)
    with steady_traffic(server, tenant) as served:
        scaled = server.handle.scale.remote(tenant, 1).result()
        assert scaled == {"target": 1, "ready": 0, "reason": None}
        eventually(lambda: ids(server, tenant) & served)
        first = pids(server, tenant)
        assert server.complete(document, tenant)["replica"] in ids(server, tenant)

        server.http.patch(f"/admin/tenants/{tenant}", json={"replicas": 2}).raise_for_status()
        eventually(lambda: len(ids(server, tenant) & served) == 2)
        both = pids(server, tenant)
        assert first < both
        assert server.complete(document, tenant)["cached"] == 192

        # Held still, so that it is certain to be under way when its pool is deleted.
        long = {"model": "tiny", "prompt": "Go", "max_tokens": 2000, "temperature": 0}
        draining = server.openai(tenant).completions.create(**long, stream=True)
        holder = draining.response.headers["x-replica"]
        process = psutil.Process(
            next(r["engine_pid"] for r in server.replicas(tenant) if r["id"] == holder)
        )
        process.suspend()
        assert server.command("scale", tenant, "0").returncode == 0
        assert server.complete("Go", tenant)["replica"] in ids(server)
        eventually(
            lambda: serve.status().applications[f"warmfront-pool-{tenant}"].status == "DELETING"
        )
        process.resume()
        assert list(draining)[-1].choices[0].finish_reason == "length"
        eventually(lambda: not any(map(psutil.pid_exists, both)))
    assert (pids(server), server.complete(document)["cached"]) == (shared, 192)
    assert server.cached_blocks(tenant, lambda replica: replica not in ids(server)) == 0
    assert server.log.read_text().count("lost its replica") == lost_before

    server.handle.scale.remote(tenant, 1).result()  # A pool that was deleted can come back.
    eventually(lambda: server.complete("Go", tenant)["replica"] in ids(server, tenant))


def test_a_target_that_cannot_be_placed_says_why(server, tenant):
    handle, supervisor = server.handle, psutil.Process(server.status()["supervisor"]["pid"])
    supervisor.suspend()  # or it may start all the replicas that fit, only to stop them
    try:
        scaled = handle.scale.remote(tenant, 1000).result()
        shown = server.status()["pools"][tenant]
        handle.scale.remote(tenant, 0).result()
    finally:
        supervisor.resume()
    assert "the cluster has room for" in scaled["reason"]
    assert (shown["target"], shown["reason"]) == (1000, scaled["reason"])
    eventually(lambda: f"warmfront-pool-{tenant}" not in serve.status().applications)


def test_the_command_shows_status_and_names_a_bad_tenant(server):
    assert all(replica in server.command("status").stdout for replica in ids(server))
    assert json.loads(server.command("status", "--json").stdout)["redis"]["connected"]
    refused = server.command("scale", "nobody", "1")
    assert (refused.returncode, refused.stderr) == (1, "warmfront: tenant: no tenant 'nobody'\n")


def test_requests_outlive_their_replica_and_its_entries_leave_redis(server, tenant, tokens):
    document = tokens(3300)
    numbers = {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 999}
    asked = {"model": "tiny", "prompt": document, "max_tokens": 1000, "temperature": 1, "seed": 7}
    asked["response_format"] = {
        "type": "json_schema",
        "json_schema": {"name": "n", "schema": numbers},
    }
    first = server.complete(tenant=tenant, frequency_penalty=0.1, **asked)
    victim = next(r for r in server.replicas() if r["id"] == first["replica"])
    stop = first["text"][-60:]
    midway = server.openai(tenant).completions.create(
        model=asked.pop("model"),
        prompt=asked.pop("prompt"),
        frequency_penalty=0.1,
        stop=stop,
        stream=True,
        extra_body=asked,
    )
    with ThreadPoolExecutor() as threads:  # The two don't fit together, so this one queues.
        unstarted = threads.submit(server.complete, document + tokens(3090), tenant)
        eventually(lambda: server.work()["waiting"])
        psutil.Process(victim["pid"]).kill()
        assert unstarted.result()["replica"] != victim["id"]
    assert "".join(chunk.choices[0].text for chunk in midway) == first["text"].partition(stop)[0]
    eventually(lambda: server.log.read_text().count(f"replica: replica {victim['id']}") == 2, 10)
    eventually(lambda: not server.cached_blocks(tenant, victim["id"].__eq__))


def test_a_frozen_replica_costs_a_bounded_wait(server, tenant, tokens):
    document = tokens(320)
    first = server.complete(document, tenant)
    process = psutil.Process(
        next(r["engine_pid"] for r in server.replicas() if r["id"] == first["replica"])
    )
    process.suspend()
    try:
        second = server.complete(document, tenant)
    finally:
        process.resume()
    assert (second["text"], second["replica"] != first["replica"]) == (first["text"], True)


def test_a_new_supervisor_and_a_new_redis_keep_the_pools_and_tenants(server, tenant):
    before = pids(server)
    server.kill_and_wait(server.status()["supervisor"])
    server.kill_and_wait(server.status()["redis"])
    eventually(
        lambda: server.status()["redis"]["connected"] and server.status()["supervisor"]["pid"]
    )
    assert server.http.patch(f"/admin/tenants/{tenant}", json={}).status_code == 200
    assert pids(server) == before
