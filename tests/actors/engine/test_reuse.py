import random
from itertools import count

import pytest
import torch

from actors.config import EngineSettings
from actors.engine import reuse as reuse_module
from actors.worker.loading import load
from tests.fakes import Greedy, PagedEcho, make_request, make_scheduler, run_all
from tests.tiny import save_tiny_model

YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "rope_theta": 1e4,
    "original_max_position_embeddings": 512,
}
CHAT = random.Random(0).choices(range(3, 257), k=400)
TRIMMED = CHAT[:20] + CHAT[57:170] + CHAT[201:300] + CHAT[330:] + [5, 6]


@pytest.fixture(params=[("cpu", {}), ("reference", {"rope_parameters": YARN})], ids=["cpu", "yarn"])
def ask(request, tmp_path):
    """With one layer, a token's KV depends on nothing but itself and its position. So moving it is
    exact here, and any run on a wrong position shows in the logits."""
    kernels, config = request.param
    folder = save_tiny_model(tmp_path, num_hidden_layers=1, **config)
    settings = EngineSettings(device="cpu", kernels=kernels, kv_blocks=128, threads=1)
    model, names = Greedy(load(folder, settings)[0]), count()

    def ask(scheduler, prompt, reuse=32, tenant="acme"):
        (done,) = run_all(
            scheduler, model, make_request(str(next(names)), prompt, 1, tenant, cache_reuse=reuse)
        )
        return model.logits, done.cached_tokens

    return ask


def test_every_run_lands_on_its_position_with_several_spans_deleted(ask):
    cold, _ = ask(make_scheduler(128), TRIMMED)
    scheduler = make_scheduler(128, budget=50)
    ask(scheduler, CHAT)
    logits, cached = ask(scheduler, TRIMMED)
    torch.testing.assert_close(logits, cold, atol=1e-3, rtol=0)
    assert cached == 16 + 96 + 80 + 64, "the prefix, and the whole blocks of three runs"


def test_shifted_blocks_are_found_by_content_again_but_never_under_exact_keys(ask):
    scheduler, longer = make_scheduler(128), TRIMMED + CHAT[::-1][:100]
    ask(scheduler, CHAT)
    ask(scheduler, longer)
    assert len(scheduler.pool.match(make_request("", longer).keys)) == 1
    assert ask(scheduler, longer[:20] + longer[310:])[1] >= 16 + 64
    assert ask(scheduler, longer, reuse=0)[1] == 16


def test_short_runs_and_other_tenants_blocks_are_not_reused(ask):
    scheduler = make_scheduler(128)
    ask(scheduler, CHAT)
    assert ask(scheduler, TRIMMED, tenant="other")[1] == 0
    assert ask(scheduler, TRIMMED, reuse=90)[1] == 16 + 96


@pytest.mark.parametrize(
    ("hash", "least", "prompt", "most"),
    [("key_of", 16, [2] + [7] * 16 + CHAT, 2), ("block_keys", 512, [2] + [7] * 799, 100)],
    ids=["stops at the next run", "passes short runs"],
)
def test_the_search_takes_little_more_than_the_step_computes(
    monkeypatch, hash, least, prompt, most
):
    scheduler, calls, real = make_scheduler(128, budget=999), [], getattr(reuse_module, hash)
    run_all(scheduler, PagedEcho(), cached := make_request("a", [7] * 161, 1, cache_reuse=16))
    scheduler.kv._reuse._by_content.put(reuse_module.key_of(cached.root, [7] * 16), cached.keys[0])
    monkeypatch.setattr(reuse_module, hash, lambda *args: calls.append(1) or real(*args))
    scheduler.add(make_request("b", prompt, 1, cache_reuse=least))
    scheduler.schedule()
    assert 0 < len(calls) <= most
