"""Drafts change no output, whatever a request asks for and whatever happens meanwhile."""

import random
from collections import defaultdict
from concurrent.futures import wait
from dataclasses import replace
from itertools import count

import pytest

from actors.adapters.files import AdapterFiles
from actors.config import EngineSettings, UnsupportedModelError, export_tokenizer
from actors.engine.drafts import Drafter, Guess
from actors.protocol import Adapter, SamplingParams
from actors.worker.grammar import Grammars
from actors.worker.lanes import Lanes
from actors.worker.loading import load
from actors.worker.masks import Masks
from actors.worker.preprocessor import Prepared
from actors.worker.sampling import Sampler
from tests.fakes import Alternating, Overlap, make_request, make_scheduler, output_of, run_all, step
from tests.hybrids import HYBRIDS
from tests.seq2seq import save_tiny_seq2seq
from tests.tiny import save_tiny_adapter, save_tiny_model

SETTINGS = EngineSettings(device="cpu", kv_blocks=64, threads=1)
SAMPLINGS = [
    SamplingParams(0),
    SamplingParams(top_p=0.9, logprobs=2),
    SamplingParams(0, frequency_penalty=0.7, repetition_penalty=1.3),
    SamplingParams(presence_penalty=-1, logit_bias={9: 3.0, 10: 2.0}),
    SamplingParams(logit_bias={3: 6.0}, min_tokens=25, early_bans=(3,)),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def runner(folder):
    return load(folder, SETTINGS)[0]


def mostly_right(monkeypatch, expected):
    """Drafts are then the expected tokens, of which about every sixth is changed."""
    rng = random.Random(0)

    def guess(self, recent):
        ahead = expected[self._request.id][self._request.generated :][:9]
        return Guess([(token + (rng.random() < 0.15)) % 257 for token in ahead], [1.0] * len(ahead))

    monkeypatch.setattr(Drafter, "guess", guess)


def outputs(runner, speculation, advance, blocks=10, **more):
    """The tokens that were sent, and their logprobs."""
    scheduler, rng = make_scheduler(blocks, speculation=speculation, **more), random.Random(0)
    tokens, scores, asked, lanes = defaultdict(list), defaultdict(list), [], Lanes()

    def recorded(*arguments):
        for output in advance(*arguments):
            tokens[output.request_id] += output.token_ids
            scores[output.request_id] += output.logprobs

    for n in range(10):
        terms = {"sampling": replace(SAMPLINGS[n % 5], seed=n), "scores_prompt": n == 1}
        prompt = rng.choices(range(257), k=rng.randrange(1, 30))
        asked.append(make_request(str(n), prompt, 50, stop_ids=frozenset([3]), **terms))
        if n > 5:
            runner.batch.prepared[str(n)] = Prepared(Masks(Alternating(), "acme", lanes, True))
    run_all(scheduler, runner, *asked, step=recorded)
    recorded(scheduler, runner)
    assert scheduler.preemptions
    assert not speculation or scheduler.speculator.accepted["acme"] > 60
    return tokens, scores


@pytest.fixture(scope="module")
def expected(runner):
    return outputs(runner, False, step)


def test_tokens_and_logprobs_are_the_same(runner, expected, monkeypatch):
    mostly_right(monkeypatch, expected[0])
    assert outputs(runner, "ngram", step) == expected


def test_and_when_steps_overlap(runner, expected, monkeypatch):
    mostly_right(monkeypatch, expected[0])
    monkeypatch.setattr(runner, "sampler", Sampler(on_host=False))
    assert outputs(runner, "ngram", Overlap()) == expected


@pytest.mark.parametrize("error", [MemoryError, RuntimeError])
def test_and_when_sampling_fails_now_and_then(runner, expected, monkeypatch, error):
    mostly_right(monkeypatch, expected[0])
    calls = count(1)

    def fail(logits, chunks, fed):
        if next(calls) % 11 == 0 and len(chunks) > 1:
            raise error

    monkeypatch.setattr(runner.sampler, "processors", [*runner.sampler.processors, fail])
    assert outputs(runner, "ngram", Overlap())[0] == expected[0]


@pytest.mark.parametrize("advance", [lambda: step, Overlap])
def test_and_when_masks_are_late(runner, expected, monkeypatch, advance):
    mostly_right(monkeypatch, expected[0])
    rng, done = random.Random(0), set()

    def some(masks, seconds):
        done.update(mask for mask in masks if rng.random() < 0.6)
        return wait(done.intersection(masks))

    monkeypatch.setattr("actors.worker.masks.wait", some)
    assert outputs(runner, "ngram", advance()) == expected


def test_and_with_windows(tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path, "mistral", sliding_window=24)
    runner, info = load(folder, replace(SETTINGS, sliding_windows="free"))
    assert info.cache.window_groups
    more = {"blocks": info.cache.blocks_to_run(9), "spec": info.cache}
    tokens, _ = outputs(runner, False, step, **more)
    mostly_right(monkeypatch, tokens)
    assert outputs(runner, "ngram", step, **more)[0] == tokens


def test_and_with_an_adapter_and_after_a_failover(runner, folder, tmp_path):
    pytest.importorskip("peft")
    save_tiny_adapter(tmp_path, folder)
    adapter = Adapter(str(tmp_path), AdapterFiles(tmp_path).digest())
    asked, scheduler = (
        make_request("a", range(9), 40, adapter=adapter),
        make_scheduler(speculation="ngram"),
    )

    def output(asked):
        assert runner.prepare(asked).result() is None
        (request,) = run_all(scheduler, runner, asked)
        step(scheduler, runner)
        return output_of(request)

    first = output(asked)
    assert output(replace(asked, output=tuple(first[:7]))) == first
    assert scheduler.speculator.accepted["acme"] > 20


def test_a_grammar_tells_the_tokens_that_it_then_forces(real_model):
    grammars = Grammars(export_tokenizer(real_model)["tokenizer.json"], 49_152, {2})
    matcher, output = grammars.matcher('start: "The quick brown fox jumps over " /[a-z]+/'), []
    for _ in range(3):  # A slow mask tells none.
        matcher.allowed(output)
        forced = matcher.forced()
    assert len(forced) >= 5
    for token in forced:
        assert int.from_bytes(matcher.allowed(output), "little") == 1 << token
        output.append(token)


@pytest.mark.parametrize("family", ["t5", "qwen3_5"])
def test_a_model_that_cannot_verify_turns_auto_off_and_refuses_ngram(tmp_path, family):
    kind, fields = HYBRIDS.get(family, (family, {}))
    folder = (save_tiny_model if fields else save_tiny_seq2seq)(tmp_path, kind, **fields)
    assert load(folder, SETTINGS)[1].settings.speculation is False
    with pytest.raises(UnsupportedModelError, match=r"engine\.speculation is ngram"):
        load(folder, replace(SETTINGS, speculation="ngram"))
