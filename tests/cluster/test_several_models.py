"""Models that come, go, fail and take turns, in one whole cluster."""

import contextlib
import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.servers import Server, eventually
from tests.tiny import save_tiny_model

ADMIN_KEY = "the-admin-key-of-this-test"


@contextlib.contextmanager
def traffic(server):
    """For the default model. A request that fails fails the test."""
    done = threading.Event()

    def send():
        texts = set()
        while not done.wait(0.2):
            texts.add(server.complete([5, 6, 7])["text"])
        return texts

    with ThreadPoolExecutor(1) as threads:
        sending = threads.submit(send)
        try:
            yield
        finally:
            done.set()
        assert len(sending.result()) == 1


@pytest.mark.long
def test_models_come_go_fail_and_take_turns_while_another_serves(tmp_path, real_model):
    def tiny(name, seed):
        folder = save_tiny_model(tmp_path / name, seed=seed, vocab_size=49152)
        for file in "tokenizer.json", "tokenizer_config.json":
            shutil.copy(real_model / file, folder)
        return str(folder)

    def models(*words):
        done = server.command("models", *words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pids(pool):
        return [(each["pid"], each["engine_pid"]) for each in server.replicas(pool)]

    # One CPU has room for four ranks. Two replicas stay, and leave room for `a` or for `b`.
    to_zero = {"replicas": {"min": 0, "max": 1, "scale_down_after": "1h"}}
    config = {"model": tiny("main", 0), "shared": {"replicas": 1}, "admin_key": ADMIN_KEY}
    config["engine"] = {"threads": 1, "kv_blocks": 128, "disk_cache": "10MB"}
    config["models"] = {
        "a": {"model": tiny("a", 1), **to_zero},
        "org/b": {"model": tiny("b", 2), "engine": {"tensor_parallel": 2}, **to_zero},
    }
    broken = tiny("broken", 3)
    (tmp_path / "broken" / "model.safetensors").write_bytes(b"not weights")
    one_cpu = {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 1})}
    document = random.Random(0).choices(range(100, 40_000), k=100)

    with Server.configured(tmp_path, one_cpu, **config) as server, traffic(server):
        steady = pids("shared")
        models("add", "extra", tiny("extra", 4))
        models("add", "broken", broken)
        first = server.complete(document, model="a")
        assert server.complete(document, model="extra")["text"] != first["text"]
        extra = pids("extra/shared")

        refused = server.http.post("/v1/completions", json={"model": "broken", "prompt": "a"})
        pool = server.status()["pools"]["broken/shared"]
        assert (refused.status_code, pool["model"], pool["ready"]) == (503, "broken", 0)
        assert "the engine can't start" in pool["reason"] and pool["reason"] in models("list")

        # It takes the room of the idle model, and that of the broken one.
        other = server.complete(document, model="org/b")
        assert (first["cached"], other["cached"], pids("a/shared")) == (0, 0, [])
        again = server.complete(document, model="a")
        assert (again["cached"], again["text"]) == (96, first["text"])
        assert (again["replica"] != first["replica"], pids("org/b/shared")) == (True, [])
        blocks = tmp_path / ".warmfront" / "blocks"
        assert len(list(blocks.glob("org+b+shared/*/*.*/*"))) == 6

        models("set", "extra", "served_model_name=[alias]")
        assert server.complete(document, model="alias")["cached"] == 96
        assert pids("extra/shared") == extra
        for name in "extra", "broken", "org/b":
            models("remove", name)
        gone = server.http.post("/v1/completions", json={"model": "extra", "prompt": "a"})
        assert (gone.status_code, list(server.status()["pools"])) == (404, ["shared", "a/shared"])
        eventually(lambda: not any(map(psutil.pid_exists, extra[0])))
        eventually(lambda: not list(blocks.glob("org+b+shared/*/*.*")))
        assert pids("shared") == steady
