"""A model with recurrent layers, whose prefixes resume only at checkpoints, in a whole cluster."""

import json
import random
import shutil

import psutil
import pytest

from tests.hybrids import HYBRIDS
from tests.servers import Server, eventually
from tests.tiny import save_tiny_model


def text(seed, length):
    return random.Random(seed).choices(range(100, 40_000), k=length)


@pytest.mark.long
def test_checkpoints_are_routed_to_explained_moved_and_outlive_their_replica(tmp_path, real_model):
    family, fields = HYBRIDS["qwen3_5"]
    folder = save_tiny_model(tmp_path / "model", family, **fields, vocab_size=49152)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(real_model / name, folder)
    config = {"model": str(folder), "shared": {"replicas": 2, "prefill_replicas": 1}}
    config |= {
        "routing": {"prefill_threshold": 600},
        "tenants": {"other": {}, "cold": {"cache": False}},
    }

    def ask(prompt, tenant="default", **options):
        answer = server.complete(prompt, tenant, **options)
        assert answer["text"] == server.complete(prompt, "cold", **options)["text"]
        return answer

    with Server.configured(tmp_path, **config) as server:
        document = text(0, 400)
        assert ask(document + text(1, 50))["cached"] == 0
        asked = {"prompt": document + text(2, 50)}
        explained = server.http.post("/v1/cache/explain", json=asked).json()
        assert (explained["cached_tokens"], explained["divergence"]["cause"]) == (
            0,
            "no_checkpoint",
        )
        assert [ask(document + text(n, 50))["cached"] for n in (2, 3, 4)] == [0, 400, 400]
        nodes = server.http.get("/v1/cache/tree").json()["nodes"]
        assert max(node["start"] + node["tokens"] for node in nodes) == 448

        prefix = server.handle.read_cache.remote(document + text(5, 50)).result()
        assert (prefix["tokens"], len(prefix["payloads"]) > 25) == (document, True)
        written = server.handle.write_cache.remote(**prefix, tenant="other").result()
        assert written["cached_tokens"] == ask(document + text(5, 50), "other")["cached"] == 400

        long = text(6, 1000)
        decoder = ask(long)["replica"]
        (found,) = server.handle.query.remote([long]).result()
        assert [each["cached_tokens"] for each in found["replicas"]] == [992, 992]
        assert "couldn't be fetched" not in server.log.read_text()

        body = {"prompt": long, "max_tokens": 500, "temperature": 0, "ignore_eos": True}
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as stream:
            lines = (line for line in stream.iter_lines() if line.startswith("data: {"))
            events = [next(lines)]
            (victim,) = [each for each in server.replicas() if each["id"] == decoder]
            psutil.Process(victim["engine_pid"]).kill()
            events += lines
        streamed = "".join(json.loads(event[6:])["choices"][0]["text"] for event in events)
        assert streamed == server.complete(tenant="cold", **body)["text"]
        eventually(lambda: "lost its replica" in server.log.read_text())
