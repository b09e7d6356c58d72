"""The real model through the real scheduler, against transformers in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from actors.config import EngineSettings
from actors.protocol import SamplingParams
from actors.worker.loading import load
from tests.fakes import make_request, make_scheduler, output_of, run_all

NEW_TOKENS = 24
TEXTS = [
    "The lighthouse keeper climbed the stairs every evening, and " * 6,
    "def fibonacci(n):\n    '''Return the n-th Fibonacci number.'''\n",
    "The capital of France is",
    "Water boils at a lower temperature on a mountain because the air there is " * 2,
]
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(scope="module")
def oracle(real_model):
    return AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def generate(request, real_model, oracle):
    """Runs the prompts together, and checks that each token is the oracle's best, up to a tie."""
    settings = EngineSettings(device=request.param, dtype="float32", kv_blocks=64)
    runner, _ = load(real_model, settings)
    tokenizer = AutoTokenizer.from_pretrained(real_model)

    def generate(scheduler, texts):
        greedy = SamplingParams(temperature=0)
        orders = [make_request(t, tokenizer.encode(t), NEW_TOKENS, sampling=greedy) for t in texts]
        requests = run_all(scheduler, runner, *orders)
        for finished in requests:
            with torch.no_grad():
                logits = oracle(torch.tensor([finished.tokens[:-1]])).logits[0, -NEW_TOKENS:]
            chosen = logits[range(NEW_TOKENS), output_of(finished)]
            assert (logits.max(dim=1).values - chosen).max() <= 1e-3
        return requests

    return generate


def test_cold_and_then_warm(generate):
    scheduler = make_scheduler(budget=512)
    (cold,), (warm,) = generate(scheduler, TEXTS[:1]), generate(scheduler, TEXTS[:1])
    assert cold.cached_tokens == 0
    assert warm.cached_tokens >= 48


def test_chunked(generate):
    generate(make_scheduler(budget=7), TEXTS[:1])


def test_batched(generate):
    generate(make_scheduler(), TEXTS)


def test_preempted(generate, monkeypatch):
    scheduler, queued = make_scheduler(blocks=8), []
    enqueue = scheduler.policy.enqueue
    monkeypatch.setattr(scheduler.policy, "enqueue", lambda r: (queued.append(r), enqueue(r)))
    generate(scheduler, TEXTS)
    assert len(queued) > len(TEXTS), "a request was queued a second time"
