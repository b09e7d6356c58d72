"""Applying a changed config to a running cluster."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.cluster.live.test_pools import ids, pids, steady_traffic
from tests.servers import eventually


@contextmanager
def slow_steps(server):
    (server.folder / "slow").touch()
    try:
        yield
    finally:
        (server.folder / "slow").unlink()


@pytest.mark.long
def test_changes_roll_without_failing_a_request_and_so_does_going_back(server, config, tenant):
    def settled(kv_blocks):
        sizes = [replica["blocks"]["total"] for replica in server.replicas()]
        return sizes == [kv_blocks] * 2

    before, redis = pids(server), server.status()["redis"]["pid"]
    edited = config | {"routing": {"profile": "round_robin"}, "tenants": {}, "gateway": {}}
    asked = {"model": "tiny", "prompt": "Go", "max_tokens": 600, "temperature": 0}
    expected = server.complete(tenant=tenant, **asked)["text"]

    with ThreadPoolExecutor() as threads, slow_steps(server):
        stream = server.openai(tenant).completions.create(**asked, stream=True)
        text = threads.submit(lambda: "".join(chunk.choices[0].text for chunk in stream))
        old = server.apply(**edited)
        eventually(lambda: not old & {gateway["pid"] for gateway in server.status()["gateways"]})
        assert not text.done()
    assert text.result() == expected
    assert (pids(server), server.status()["redis"]["pid"]) == (before, redis)
    assert {server.complete([7] * 99, tenant)["replica"] for _ in range(2)} == ids(server)
    assert server.client("acme-secret").get("/v1/models").status_code == 403

    with steady_traffic(server, tenant):
        for args in edited | {"engine": config["engine"] | {"kv_blocks": 300}}, config:
            server.apply(**args)
            eventually(lambda size=args["engine"]["kv_blocks"]: settled(size), 240)
    assert not before & pids(server)
    assert server.client("acme-secret").get("/v1/models").status_code == 200
    assert server.status()["redis"]["pid"] == redis
    eventually(lambda: len(server.status()["gateways"]) == 2)
