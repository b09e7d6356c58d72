"""Applying a changed config to a running cluster."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cluster.config.keys import hash_key
from tests.cluster.live.test_pools import ids, pids, steady_traffic
from tests.servers import eventually


@pytest.mark.long
def test_changes_roll_without_failing_a_request_and_so_does_going_back(server, config, tenant):
    def settled(kv_blocks):
        sizes = [replica["blocks"]["total"] for replica in server.replicas()]
        return sizes == [kv_blocks] * 2

    before, redis = pids(server), server.status()["redis"]["pid"]
    edited = config | {"routing": {"profile": "round_robin"}, "tenants": {}, "gateway": {}}
    edited |= {"served_model_name": ["tiny", "new-name"], "jobs": {"concurrency": 1}}
    edited |= {"metrics_key": hash_key("rotated")}
    asked = {"model": "tiny", "prompt": "Go", "max_tokens": 600, "temperature": 0}
    expected = server.complete(tenant=tenant, **asked)["text"]

    with ThreadPoolExecutor() as threads, server.flag("slow"):
        stream = server.openai(tenant).completions.create(**asked, stream=True)
        text = threads.submit(lambda: "".join(chunk.choices[0].text for chunk in stream))
        old = server.apply(**edited)
        eventually(lambda: not old & {gateway["pid"] for gateway in server.status()["gateways"]})
        time.sleep(3)  # for the draining gateway to notice
        job = {"prompt": "Go", "model": "new-name", "max_tokens": 1}
        jobs = [server.handle.submit.remote(tenant=tenant, **job).result() for _ in range(12)]
        assert all(server.handle.result.remote(id, tenant).result()["token_ids"] for id in jobs)
        assert not text.done()
    assert text.result() == expected
    assert (pids(server), server.status()["redis"]["pid"]) == (before, redis)
    assert {server.complete([7] * 99, tenant)["replica"] for _ in range(2)} == ids(server)
    assert server.client("acme-secret").get("/v1/models").status_code == 403
    scrapes = [server.client(key).get("/metrics") for key in ("metrics-secret", "rotated")]
    assert [each.status_code for each in scrapes] == [401, 200]

    with steady_traffic(server, tenant):
        for args in edited | {"engine": config["engine"] | {"kv_blocks": 300}}, config:
            server.apply(**args)
            eventually(lambda size=args["engine"]["kv_blocks"]: settled(size), 240)
    assert not before & pids(server)
    assert server.client("acme-secret").get("/v1/models").status_code == 200
    assert server.status()["redis"]["pid"] == redis
    eventually(lambda: len(server.status()["gateways"]) == 2)


@pytest.mark.long
def test_a_stream_that_outlasts_drain_timeout_goes_on_elsewhere(server, config, tenant):
    def apply(args):
        old = pids(server)
        server.apply(**args)
        eventually(lambda: not any(map(psutil.pid_exists, old)), 240)
        server.wait_until_ready()

    apply(config | {"drain_timeout": "2s"})
    asked = {"model": "tiny", "prompt": "Go", "max_tokens": 600, "temperature": 0}
    expected = server.complete(tenant=tenant, **asked)["text"]
    server.handle.scale.remote(tenant, 1).result()
    server.wait_until_ready()
    (own,) = server.replicas(tenant)
    with server.flag("slow"):  # so the stream would take five minutes
        stream = server.openai(tenant).completions.create(**asked, stream=True)
        assert stream.response.headers["x-replica"] == own["id"]
        server.handle.scale.remote(tenant, 0).result()
        eventually(lambda: not psutil.pid_exists(own["pid"]))
    assert "".join(chunk.choices[0].text for chunk in stream) == expected
    apply(config)
