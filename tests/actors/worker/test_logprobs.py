import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from actors.config import EngineSettings
from actors.engine.planner import SCORED_ROWS
from actors.protocol import SamplingParams
from actors.worker.loading import load
from tests.fakes import make_request, make_scheduler
from tests.tiny import save_tiny_model


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_prompt_scores_equal_transformers_cold_warm_and_preempted(tmp_path, family):
    folder = save_tiny_model(tmp_path, family)
    runner, _ = load(folder, EngineSettings(kv_blocks=100, threads=1))
    oracle, scheduler = (
        AutoModelForCausalLM.from_pretrained(folder),
        make_scheduler(100, budget=999),
    )
    prompt = random.Random(0).choices(range(257), k=600)
    sampling = SamplingParams(top_k=1, logprobs=2, repetition_penalty=2)

    def run(*prompts, pause=False):
        orders = [
            make_request(str(n), each, 3, sampling=sampling, scores_prompt=True)
            for n, each in enumerate(prompts)
        ]
        requests, scores = [scheduler.add(order) for order in orders], [[] for _ in orders]
        scheduler.add(make_request("bystander", [9] * 20, tenant="other"))
        while scheduler.requests:
            plan = scheduler.schedule()
            assert sum(len(chunk.scored) for chunk in plan.scheduled) <= SCORED_ROWS
            for update in scheduler.commit(plan, runner.submit(plan).result()):
                assert update.request_id != "bystander" or not update.logprobs
                if update.logprobs:
                    scores[int(update.request_id)] += update.logprobs
            if pause and requests[0] in scheduler.running:
                scheduler._holdings.free(requests[0])
                scheduler._requeue(requests[0])
        for request, own in zip(requests, scores, strict=True):
            with torch.no_grad():
                expected = oracle(torch.tensor([request.tokens[:-1]])).logits[0].log_softmax(1)
            assert [score.token for score in own] == request.tokens[1:]
            for score, row in zip(own, expected, strict=True):
                assert score.logprob == pytest.approx(row[score.token].item(), abs=1e-3)
                assert [p for _, p in score.top] == pytest.approx(row.topk(2)[0].tolist(), abs=1e-3)

    run(prompt)
    run(prompt, prompt[:300], [5])
    run(prompt[::-1], pause=True)
    assert scheduler.pool.held == 0
