import itertools
from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

from actors.kernels.interface import Chunk
from actors.protocol import SamplingParams
from actors.worker.sampling import PROCESSORS, sample, token_weights

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def noise(request):
    generator = torch.Generator().manual_seed(0)
    return lambda *size: torch.randn(size, generator=generator).to(request.param)


def chunk(prompt=(1,), output=(), **settings):
    tokens = [*prompt, *output]
    return Chunk(
        "", tokens, len(prompt), len(tokens) - 1, len(tokens), [], SamplingParams(**settings)
    )


def processed(logits, request):
    logits = logits.clone()
    for process in PROCESSORS:
        process(logits, request)
    return logits


def draws(logits, chunks):
    return sample(logits.repeat(len(chunks), 1), chunks).tolist()


def test_a_mixed_batch_is_filtered_as_transformers_filters_each_row(noise):
    grid = itertools.product([0.5, 1.7], [0, 5, 1500, 9000], [1.0, 0.3, 0.95], [0.0, 0.05])
    settings = [SamplingParams(temperature=t, top_k=k, top_p=p, min_p=m) for t, k, p, m in grid]
    logits = 2 * noise(len(settings), 10_000)
    weights = token_weights(logits.clone(), settings)
    for row, actual, each in zip(logits.double().split(1), weights, settings, strict=True):
        for warper in (
            transformers.TemperatureLogitsWarper(each.temperature),
            transformers.TopKLogitsWarper(each.top_k or 10_000),
            transformers.TopPLogitsWarper(each.top_p),
            transformers.MinPLogitsWarper(each.min_p),
        ):
            row = warper(None, row)
        assert (actual > 0).equal(row[0].isfinite()), each
        assert_close(actual / actual.sum(), row[0].softmax(0).float())


def test_repetition_penalty_equals_transformers(noise):
    logits, request = noise(20), chunk([0, 1, 2, 3, 3], [4, 5, 5, 6], repetition_penalty=1.3)
    oracle = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    tokens = torch.tensor([request.tokens], device=logits.device)
    assert_close(processed(logits, request), oracle(tokens, logits[None].clone())[0])


def test_presence_and_frequency_count_only_the_output_and_bias_adds(noise):
    logits = noise(5)
    request = chunk([0], [1, 2, 2], presence_penalty=0.5, frequency_penalty=2, logit_bias={3: 7})
    assert_close(processed(logits, request) - logits, logits.new_tensor([0, -2.5, -4.5, 7, 0]))


def test_a_processor_can_rule_tokens_out(noise):
    def allow_two(logits, _):
        logits[2:] = -torch.inf

    chunks = [chunk(seed=seed, temperature=1e300) for seed in range(50)]
    assert set(sample(noise(50, 99), chunks, [allow_two]).tolist()) == {0, 1}


@pytest.mark.parametrize(
    "vary",
    [lambda i: chunk(seed=i), lambda i: chunk(choice=i), lambda i: chunk(output=[0] * i)],
    ids=["seed", "choice", "position"],
)
def test_draws_follow_the_distribution(noise, vary):
    logits, count = noise(11), 4000
    seen = torch.tensor(draws(logits, [vary(i) for i in range(count)])).bincount(minlength=11)
    expected = logits.softmax(0).cpu() * count
    assert ((seen - expected) ** 2 / expected).sum() < 29.6  # chi-squared: 10 degrees, p = 0.001


def test_a_request_draws_the_same_alone_and_batched(noise):
    kinds = [{}, {"temperature": 0}, {"top_p": 0.9}, {"top_k": 400}, {"min_p": 0.1}]
    chunks = [chunk(seed=seed, **kind) for seed in range(8) for kind in kinds]
    logits = noise(len(chunks), 1000)
    alone = [draws(row, [each])[0] for row, each in zip(logits, chunks, strict=True)]
    assert sample(logits, chunks).tolist() == alone


def test_a_draw_depends_on_neither_the_prompt_nor_the_request_id(noise):
    first = chunk([1], [2, 3], seed=5)
    second = replace(chunk([7, 8, 9], [4, 4], seed=5), request_id="resumed")
    assert len(set(draws(noise(5000), [first, second]))) == 1


def test_rounding_noise_in_the_logits_leaves_draws_alone(noise):
    logits, chunks = noise(50_000), [chunk(seed=seed) for seed in range(100)]
    assert draws(logits, chunks) == draws(logits + 1e-4 * noise(50_000), chunks)


def test_negative_and_huge_seeds_are_distinct(noise):
    seeds = [0, 1, -1, 2**64, 2**64 + 1, -(2**64), 10**5000]
    assert len(set(draws(noise(50_000), [chunk(seed=seed) for seed in seeds]))) == len(seeds)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1e-40},
        {"temperature": 1e-9},
        {"top_k": 1},
        {"top_p": 1e-9},
        {"top_p": 0},
        {"min_p": 1},
    ],
    ids=str,
)
def test_the_narrowest_settings_give_the_best_token(noise, settings):
    logits = 10 * noise(8, 300)
    best = logits.argmax(1).tolist()
    assert sample(logits, [chunk(seed=seed, **settings) for seed in range(8)]).tolist() == best


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ({"top_k": 10**30}, {0, 1, 2, 3}),
        ({"temperature": 1e300, "top_p": 0.999}, {0, 1, 2, 3}),
        ({"repetition_penalty": 1e-30}, {0}),
        ({"repetition_penalty": 1e-320, "temperature": 1e-9}, {0}),
        ({"repetition_penalty": 1e300}, {0, 1, 3}),
        ({"logit_bias": {2: 100}}, {2}),
        ({"logit_bias": {0: -100, 3: -100}}, {1, 2}),
    ],
    ids=str,
)
def test_extreme_settings_draw_sensibly_and_disturb_no_neighbour(noise, settings, allowed):
    logits = noise(1).new_tensor([1, 0, -1, 0.5])
    neighbours = [chunk(seed=seed) for seed in range(20)]
    extreme = [chunk([0, 1, 2], seed=seed, **settings) for seed in range(200)]
    tokens = draws(logits, neighbours + extreme)
    assert tokens[:20] == draws(logits, neighbours)
    assert set(tokens[20:]) == allowed
