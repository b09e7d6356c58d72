"""Launching a step before the last has ended changes no output, whatever happens meanwhile."""

import random
from collections import defaultdict
from concurrent.futures import wait
from itertools import count

import pytest
import torch

from actors.adapters.files import AdapterFiles
from actors.config import EngineSettings
from actors.engine.plan import ReadBlocks, StepPlan
from actors.protocol import Adapter, SamplingParams
from actors.worker.lanes import Lanes
from actors.worker.loading import load
from actors.worker.masks import Masks
from actors.worker.preprocessor import Prepared
from actors.worker.sampling import Sampler
from tests.fakes import Alternating, Overlap, make_request, make_scheduler, output_of, run_all, step
from tests.tiny import save_tiny_adapter, save_tiny_model

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def runner(request, tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"))
    settings = EngineSettings(device=request.param, dtype="float32", kv_blocks=64, threads=1)
    return load(folder, settings)[0]


@pytest.fixture
def fed(runner, monkeypatch):
    """The positions whose tokens came from the device."""
    logits, positions = runner.forward.logits, []

    def record(chunks, fed=None):
        positions.extend(chunks[place].start for place in (fed.chunks if fed else ()))
        return logits(chunks, fed)

    monkeypatch.setattr(runner.forward, "logits", record)
    return positions


def test_every_decode_is_fed_and_none_runs_past_the_limit(runner, fed):
    run_all(make_scheduler(budget=4), runner, make_request("a", range(10), 40), step=Overlap())
    assert fed == list(range(10, 49))


@pytest.mark.parametrize("seed", range(4))
def test_output_is_the_same_through_arrivals_stops_aborts_and_preemption(
    runner, fed, seed, monkeypatch
):
    lanes = Lanes()
    monkeypatch.setattr("actors.worker.masks.wait", lambda masks, _: wait(masks))

    def outputs(advance):
        rng, scheduler, kept = random.Random(seed), make_scheduler(10, budget=24), []
        sent = defaultdict(list)

        def recorded(*arguments):
            for output in advance(*arguments):
                sent[output.request_id].append(output)

        for n in range(14):
            terms = {"frequency_penalty": 0.5 * (n % 2), "repetition_penalty": 1 + n % 3 / 5}
            sampling = SamplingParams(seed=n, top_p=0.95, logprobs={5: 1, 6: 3}.get(n), **terms)
            prompt = [7] * 16 + rng.choices(range(257), k=rng.randrange(30))
            more = {"sampling": sampling, "stop_ids": frozenset(range(4)), "scores_prompt": n == 5}
            if n % 5 == 1:
                runner.batch.prepared[str(n)] = Prepared(Masks(Alternating(), "acme", lanes))
            request = scheduler.add(make_request(str(n), prompt, rng.randrange(1, 90), **more))
            for _ in range(rng.randrange(20)):
                recorded(scheduler, runner)
            scheduler.abort(str(n)) if n % 4 == 3 else kept.append(request)
        run_all(scheduler, runner, step=recorded)
        recorded(scheduler, runner)
        assert scheduler.pool.held == 0
        assert scheduler.preemptions
        for own in sent.values():
            assert [bool(each.finish_reason) for each in own] == [False] * (len(own) - 1) + [True]
        scores = [score for id in "56" for each in sent[id] for score in each.logprobs]
        tops = [[score.token, *dict(score.top)] for score in scores]
        return list(map(output_of, kept)), tops, [score.logprob for score in scores]

    *expected, logprobs = outputs(step)
    assert not fed
    if seed % 2:
        monkeypatch.setattr(runner, "sampler", Sampler(on_host=False))
    assert outputs(Overlap()) == (*expected, pytest.approx(logprobs, abs=1e-3))
    assert len(fed) > 100


def test_a_step_that_runs_out_of_memory_late_counts_no_token_twice(runner, monkeypatch):
    sampling = SamplingParams(frequency_penalty=-0.7)
    asked = [make_request(str(n), [n] * 9, 40, sampling=sampling) for n in range(4)]
    expected = list(map(output_of, run_all(make_scheduler(), runner, *asked)))
    calls = count(1)

    def run_out(logits, chunks, fed):
        if next(calls) % 9 == 0 and len(chunks) > 1:
            raise MemoryError

    monkeypatch.setattr(runner.sampler, "processors", [*runner.sampler.processors, run_out])
    requests = run_all(make_scheduler(), runner, *asked, step=Overlap())
    assert list(map(output_of, requests)) == expected


def test_adapters_that_take_turns_in_one_slot_give_the_same_output(tmp_path):
    pytest.importorskip("peft")
    folder, asked = save_tiny_model(tmp_path / "model"), []
    runner, _ = load(folder, EngineSettings(dtype="float32", kv_blocks=64, threads=1))
    for n in range(2):
        save_tiny_adapter(path := tmp_path / str(n), folder, seed=n)
        adapter = Adapter(str(path), AdapterFiles(path).digest())
        asked.append(make_request(str(n), range(30), 9, model=str(n), adapter=adapter))
    asked.append(make_request("base", range(30), 20))

    def outputs(advance):
        assert [runner.prepare(each).result() for each in asked] == [None] * 3
        scheduler = make_scheduler(budget=20, max_adapters=1)
        requests = run_all(scheduler, runner, *asked, step=advance)
        advance(scheduler, runner)
        return list(map(output_of, requests))

    assert outputs(step) == outputs(Overlap())


def test_a_run_is_reused_after_chunks_that_were_in_flight(runner):
    def outcome(advance):
        scheduler, shared = make_scheduler(budget=8), list(range(100, 148))
        for name, prompt in ("a", [*shared, 1]), ("b", [*range(21), *shared, 1, 2]):
            asked = make_request(name, prompt, 9, cache_reuse=16)
            (request,) = run_all(scheduler, runner, asked, step=advance)
        return request.cached_tokens, output_of(request)

    assert outcome(Overlap()) == (48, outcome(step)[1])


def test_reading_blocks_leaves_a_step_in_flight_alone(runner, fed):
    scheduler, overlap = make_scheduler(), Overlap()
    scheduler.add(make_request("a", range(10), 2))
    overlap(scheduler, runner)
    assert len(runner.submit(StepPlan(kv_operations=[ReadBlocks([0])])).result().payloads) == 1
    run_all(scheduler, runner, step=overlap)
    assert fed == [10]
