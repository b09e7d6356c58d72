import json

from transformers import LlamaConfig

from benchmarks import gpu
from benchmarks.engine import Case


def test_the_limits_count_llama_3_8bs_weights_and_kv():
    config = LlamaConfig(**gpu.LLAMA_3_8B)
    weights, with_kv = (gpu.decode_bytes(config, Case(n, 1008, True), 2) for n in (0, 1))
    assert round(weights / 1e9, 1) == 15.0  # all but the embedding
    assert with_kv - weights == 1024 * (128 << 10)
    assert round(gpu.prefill_operations(config, Case(1, 4096, False)) / 1e9, 1) == 14.6


def test_the_tiny_shape_runs_every_side(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.harness.RESULTS", tmp_path)
    monkeypatch.setattr(gpu, "alternate", lambda sides, _: {k: [f()] for k, f in sides.items()})
    gpu.main(["--tiny"])
    results = json.loads((tmp_path / "gpu.json").read_text())["results"]
    every = ["warmfront", "limit", "transformers"]
    assert [list(sides) for sides in results.values()] == [every] * 4 + [["warmfront"]]
    assert all(rate > 0 for sides in results.values() for (rate,) in sides.values())
