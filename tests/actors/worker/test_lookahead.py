"""Running a step ahead changes no output, whoever joins, leaves or is preempted meanwhile."""

import random
from dataclasses import replace

import pytest
import torch

from actors.config import EngineSettings
from actors.protocol import SamplingParams
from actors.worker.loading import load
from actors.worker.model_runner import ModelRunner
from tests.fakes import make_request, make_scheduler, output_of, run_all, step
from tests.tiny import save_tiny_model

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


class EagerDecoder:
    """Stands in for the graphs on a CPU."""

    def __init__(self, runner):
        self._runner = runner

    def covers(self, chunks):
        return all(c.start + 1 == c.stop and c.samples and not c.scored for c in chunks)

    def forward(self, batch, tokens=None):
        batch = batch if tokens is None else replace(batch, tokens=tokens.numpy())
        return self._runner._model.forward(batch, self._runner.forward._layers)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def runners(request, tmp_path_factory):
    """One that runs ahead, one that doesn't, and the rows that the first has run early."""
    folder = save_tiny_model(tmp_path_factory.mktemp("model"))
    settings = EngineSettings(device=request.param, dtype="float32", kv_blocks=64, threads=1)
    ahead, plain = (load(folder, replace(settings, cuda_graphs=on))[0] for on in (True, False))
    if request.param == "cpu":
        ahead = ModelRunner(ahead._model, ahead._kernels, ahead.pages, 1, EagerDecoder(ahead))
    forward, early = ahead._graphs.forward, []

    def record(batch, tokens=None):
        early.extend([] if tokens is None else batch.positions.tolist())
        return forward(batch, tokens)

    ahead._graphs.forward = record
    return ahead, plain, early


def test_every_decode_but_the_first_runs_early_and_none_past_the_limit(runners):
    ahead, _, early = runners
    early.clear()
    run_all(make_scheduler(cuda_graphs=True), ahead, make_request("a", range(10), 40))
    assert early == list(range(11, 49))


@pytest.mark.parametrize("seed", range(4))
def test_output_is_the_same_through_arrivals_stops_cancels_and_preempts(runners, seed):
    def outputs(runner, **limits):
        rng, scheduler, kept = random.Random(seed), make_scheduler(10, budget=24, **limits), []
        for n in range(14):
            sampling = SamplingParams(seed=n, frequency_penalty=0.5, logprobs=1 if n == 5 else None)
            prompt = [7] * 16 + rng.choices(range(257), k=rng.randrange(30))
            more = {"sampling": sampling, "stop_ids": frozenset(range(4)), "scores_prompt": n == 5}
            request = scheduler.add(make_request(str(n), prompt, rng.randrange(1, 90), **more))
            for _ in range(rng.randrange(20)):
                step(scheduler, runner)
            scheduler.abort(str(n)) if n % 4 == 3 else kept.append(request)
        run_all(scheduler, runner)
        assert scheduler.pool.held == 0
        return list(map(output_of, kept))

    ahead, plain, early = runners
    early.clear()
    assert outputs(ahead, cuda_graphs=True) == outputs(plain)
    assert len(early) > 100
