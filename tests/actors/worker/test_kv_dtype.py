"""KV of 16 and 8 bits in a whole engine. `tests/actors/kernels` has each back end's arithmetic."""

from dataclasses import replace

import pytest
import torch

from actors.config import EngineSettings, UnsupportedModelError
from actors.engine.plan import ShiftBlocks
from actors.kernels.check import relative_error
from actors.kernels.interface import Chunk
from actors.kv_transfer.loader import Rate
from actors.models.rope import shift_kv
from actors.protocol import Peer, SamplingParams
from actors.worker.loading import load
from cache.tiers import DISK, HOST
from tests.actors.kernels.test_cpu_stack import SIZES, plans
from tests.actors.kv_transfer import test_moves
from tests.actors.kv_transfer.test_moves import SHARES, Replica, document, push_down
from tests.tiny import save_tiny_model

TOLERANCES = {"float32": 1e-6, "float16": 5e-3, "bfloat16": 3e-2, "int8": 0.1, "fp8": 0.4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), dtype="bfloat16", **SIZES)


def start(folder, kv_dtype, kernels="reference", **settings):
    settings = {"device": "cpu", "threads": 1, "kv_blocks": 99} | settings
    return load(folder, EngineSettings(kv_dtype=kv_dtype, kernels=kernels, **settings))


def chunk(tokens, start, blocks):
    return Chunk("", tokens, len(tokens), start, len(tokens), blocks, SamplingParams())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_each_type_is_near_float32_and_has_its_own_size_and_fingerprint(tmp_path, family):
    runner, usual = start(save_tiny_model(tmp_path, family), "auto")
    prompt = [chunk(document(0), 0, range(7))]
    expected, (layers, _, kv_heads, head_dim) = runner.logits(prompt), runner._model.shape
    head_bytes = {"float32": 4 * head_dim, "float16": 2 * head_dim, "bfloat16": 2 * head_dim}
    head_bytes |= dict.fromkeys(["int8", "fp8"], head_dim + 4)  # with a float32 scale
    fingerprints = []
    for kv_dtype, tolerance in TOLERANCES.items():
        runner, info = start(tmp_path, kv_dtype)
        assert relative_error(runner.logits(prompt), expected) < tolerance
        heads = 99 * 16 * layers * 2 * kv_heads
        assert info.settings.kv_cache == runner.pages.nbytes
        assert info.settings.kv_cache == heads * head_bytes[kv_dtype]
        assert info.can_shift == (family == "llama" and "8" not in kv_dtype)
        fingerprints.append(info.fingerprint)
    assert (usual.settings.kv_dtype, usual.fingerprint) == ("float32", fingerprints[0])
    assert len(set(fingerprints)) == len(TOLERANCES)


def test_a_type_that_the_model_cannot_have_is_refused(tmp_path):
    save_tiny_model(tmp_path, head_dim=6)
    with pytest.raises(UnsupportedModelError, match="multiple of 4, not 6"):
        start(tmp_path, "int8")
    with pytest.raises(UnsupportedModelError, match="float32, but dtype is float16"):
        start(tmp_path, "float32", dtype="float16")


def test_one_call_and_shared_prefixes_change_no_bit_over_int8(folder):
    (stacked, _), (alone, _) = start(folder, "int8", "cpu"), start(folder, "int8", "cpu")
    assert stacked._model._stack
    alone._model._stack = None
    *prefills, decodes = plans()
    expected = torch.cat([alone.logits(plan) for plan in [*prefills, *([c] for c in decodes)]])
    assert torch.cat([stacked.logits(plan) for plan in plans()]).equal(expected)


@pytest.mark.parametrize("kv_dtype", ["float16", "bfloat16"])
def test_shifted_sixteen_bit_kv_is_what_its_new_position_would_give(tmp_path, kv_dtype):
    """With one layer, a token's KV depends only on itself and its position."""
    runner, _ = start(save_tiny_model(tmp_path, num_hidden_layers=1), kv_dtype, "cpu")
    moved, before = document(0)[:32], document(1)[:5]
    runner.logits([chunk(moved, 0, [0, 1]), chunk(before, 0, [2])])
    shift = ShiftBlocks("", [0, 1], 0, len(before))
    shift_kv(runner.pages, runner._kernels.layout, [2, 3, 4], shift, runner._model.rope.turn)
    tokens = [*before, *moved, 7]
    warm, cold = runner.logits([chunk(tokens, 37, [2, 3, 4]), chunk(tokens, 0, [5, 6, 7])])
    assert relative_error(warm, cold) < TOLERANCES[kv_dtype]


@pytest.mark.anyio
@pytest.mark.parametrize(("kv_dtype", "kernels"), [("int8", "cpu"), ("bfloat16", "reference")])
async def test_blocks_come_back_from_the_tiers_and_from_a_peer(
    folder, tmp_path, monkeypatch, kv_dtype, kernels
):
    def load_small(model, settings):
        return load(model, replace(settings, kv_dtype=kv_dtype, kernels=kernels))

    monkeypatch.setattr(Rate, "beats", lambda *_: True)
    monkeypatch.setattr(test_moves, "load", load_small)
    warm, other = Replica(folder, "cpu", tmp_path, 2, 20), Replica(folder, "cpu", None)
    try:
        for each in warm, other:
            await each.offloader.set_shares(SHARES)
        cold = await push_down(warm)
        assert await warm.tiers(document(0)) == [HOST] * 2 + [DISK] * 4
        assert await warm.run(document(0)) == (cold, 96)
        other.peer = warm.offloader
        assert await other.run(document(0), peer=Peer("warm", 6)) == (cold, 96)
    finally:
        warm.stop()
        other.stop()
