"""Clusters that need a start of their own."""

import contextlib
import os
import shutil
import signal
import subprocess
import time

import httpx
import psutil
import pytest

from tests.servers import BIN, RedisServer, Server, eventually, free_port, write_config
from tests.tiny import save_tiny_model


def assert_ends_with_all_its_processes(server, number):
    processes = psutil.Process(server.process.pid).children(recursive=True)
    server.process.send_signal(number)
    assert server.process.wait(120) == 0
    assert psutil.wait_procs(processes, timeout=60)[1] == []


@pytest.mark.long
@pytest.mark.timeout(900)
def test_tenants_usage_and_warmth_survive_scaling_and_restarts_and_no_signal_leaves_a_process(
    tmp_path, tiny_model
):
    engine = {"kv_blocks": 400, "host_cache": "100kB", "disk_cache": "20MB"}
    config = {"model": str(tiny_model), "engine": engine, "shared": {"replicas": 1}}
    config["prices"] = {"input": 3, "cached_input": 1, "output": 7}
    documents, answers = [[100 + n] * 801 for n in range(6)], []

    def ask(chosen):
        answers.extend(server.complete(document, "kept") for document in chosen)
        return answers[-len(chosen) :]

    def scale(replicas):
        server.http.patch("/admin/pools/shared", json={"replicas": replicas}).raise_for_status()
        server.wait_until_ready()
        return server.replicas()

    def assert_all_warm(when):
        again = ask(documents)
        share = sum(answer["cached"] for answer in again) / (6 * 801)
        print(f"{share:.1%} cached {when}")
        assert (share >= 0.9, [answer["text"] for answer in again]) == (True, cold)

    with Server.configured(tmp_path, **config) as server:
        server.http.put("/admin/tenants/kept").raise_for_status()
        ask(documents[:2])
        both = scale(2)
        assert [replica["blocks"]["cached"] for replica in both] == [100, 100]
        assert len({answer["replica"] for answer in ask(documents[2:])}) == 2
        cold = [answer["text"] for answer in answers]
        scale(1)
        eventually(lambda: sum(psutil.pid_exists(replica["pid"]) for replica in both) == 1)
        assert_all_warm("after scaling 1, 2, 1")
        assert_ends_with_all_its_processes(server, signal.SIGINT)
    with Server.configured(tmp_path, **config) as server:
        usage = server.http.get("/admin/usage").json()["tenants"]["kept"]
        assert (usage["requests"], usage["cached_tokens"]) == (
            12,
            sum(a["cached"] for a in answers),
        )
        millionths = (
            3 * 801 - 2 * a["cached"] + 7 * a["usage"]["completion_tokens"] for a in answers
        )
        assert usage["cost"] == sum(millionths) / 10**6
        assert server.replicas()[0]["tiers"]["disk"]["cached"] == 300
        assert_all_warm("after a restart")
        server.http.delete("/admin/tenants/kept/cache").raise_for_status()
        eventually(lambda: not list(tmp_path.glob(".warmfront/blocks/*/*/kept.*/*")))

        orphans = psutil.Process(server.process.pid).children(recursive=True)
        redis = psutil.Process(server.status()["redis"]["pid"])
        server.process.kill()
    redis.wait(60)
    with Server(server.process.args, tmp_path, server.port) as server:
        assert server.complete(documents[0], "kept")["text"] == cold[0]
        assert_ends_with_all_its_processes(server, signal.SIGTERM)
    assert psutil.wait_procs(orphans, timeout=120)[1] == []


@pytest.mark.long
def test_generation_goes_on_while_redis_is_absent_frozen_and_emptied(tmp_path, tiny_model):
    """This is also started by Ray's own `serve run`, and behind Serve's proxy."""
    redis, port = RedisServer(tmp_path), free_port()
    config = {"model": str(tiny_model), "redis_url": "env:REDIS", "tenants": {"acme": {}}}
    command = [BIN / "serve", "run", write_config(tmp_path, port, proxy=True, **config)]

    def follow_up_is_warm(first_token):
        prompts = [[first_token + n] * 100 for n in range(3)]
        return [server.complete(p, "acme")["cached"] for p in prompts * 2] == [0] * 3 + [96] * 3

    def listed():
        return sum(map(redis.client().hlen, redis.client().keys("*:directory:*:{acme}:*")))

    try:
        with Server(command, tmp_path, port, env={"REDIS": redis.url}) as server:
            assert follow_up_is_warm(100)
            with server.send({"prompt": "Go", "max_tokens": 8000, "n": 8, "stream": True}):
                eventually(lambda: server.work()["running"])
            eventually(lambda: '"status": 499' in server.log.read_text())
            assert not server.status()["redis"]["connected"]
            assert server.http.patch("/admin/tenants/acme", json={"replicas": 1}).status_code == 503
            assert "REDIS IS AWAY" in server.log.read_text()

            redis.start()
            eventually(lambda: server.http.put("/admin/tenants/late").status_code == 200)
            eventually(lambda: listed() == 18)
            eventually(lambda: "appendonly yes" in server.log.read_text())
            time.sleep(2)  # for the supervisor, which refills Redis, to see `late`

            psutil.Process(redis.process.pid).suspend()
            assert follow_up_is_warm(200)
            redis.stop()
            redis.start()
            eventually(
                lambda: listed() == 36 and redis.client().hexists("warmfront:tenants", "late")
            )
    finally:
        redis.stop()


@pytest.mark.long
def test_a_model_that_cannot_be_served_ends_the_command_with_the_cause(tmp_path, tiny_model):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = save_tiny_model(tmp_path / "model", rope_parameters=rope)
    shutil.copy(tiny_model / "tokenizer.json", model)
    config = write_config(tmp_path, free_port(), model=str(model), shared={"replicas": 1})
    env = os.environ | {"RAY_ADDRESS": "local"}
    command = [BIN / "warmfront", "serve", "--no-ray-dashboard", config]
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert run.returncode == 1
    assert "dynamic" in run.stderr.splitlines()[-1]


@pytest.mark.long
def test_under_serve_run_the_gateways_listen_and_a_second_cluster_does_not_join_them(
    tmp_path, tiny_model
):
    def start(name, replicas):
        (folder := tmp_path / name).mkdir()
        args = {
            "served_model_name": name,
            "shared": {"replicas": replicas},
            "gateway": {"replicas": 2},
        }
        config = write_config(folder, port, model=str(tiny_model), **args)
        return Server([BIN / "serve", "run", config], folder, port)

    port = free_port()
    with start("first", 1) as server, contextlib.ExitStack() as stack:
        stack.push(second := start("second", 0))
        eventually(lambda: f"can't listen on 127.0.0.1 port {port}" in second.log.read_text(), 240)
        names = {httpx.get(f"{server.url}/v1/models").json()["data"][0]["id"] for _ in range(30)}
        assert (names, server.complete("Go")["usage"]["completion_tokens"]) == ({"first"}, 4)
