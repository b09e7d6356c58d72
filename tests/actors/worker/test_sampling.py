import itertools
import random
from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

from actors.kernels.interface import Chunk
from actors.protocol import SamplingParams
from actors.worker.forward import Fed
from actors.worker.logprobs import LogprobReader
from actors.worker.sampling import Sampler

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(params=["cpu", "as on a GPU", pytest.param("cuda", marks=NEEDS_GPU)])
def where(request):
    return request.param


@pytest.fixture
def sampler(where):
    return Sampler(on_host=where == "cpu")


@pytest.fixture
def noise(where):
    generator, device = torch.Generator().manual_seed(0), "cuda" if where == "cuda" else "cpu"
    return lambda *size: torch.randn(size, generator=generator).to(device)


@pytest.fixture
def draws(sampler):
    return lambda logits, chunks: sampler.sample(logits.repeat(len(chunks), 1), chunks).tolist()


def chunk(prompt=(1,), output=(), **settings):
    tokens = [*prompt, *output]
    return Chunk(
        "", tokens, len(prompt), len(tokens) - 1, len(tokens), [], SamplingParams(**settings)
    )


def processed(sampler, logits, chunks, fed=None):
    logits = logits.repeat(len(chunks), 1)
    for process in sampler.processors:
        process(logits, chunks, fed)
    return logits


def test_a_mixed_batch_is_filtered_as_transformers_filters_each_row(noise, sampler):
    grid = itertools.product([0.5, 1.7], [0, 5, 1500, 9000], [1.0, 0.3, 0.95], [0.0, 0.05])
    settings = [SamplingParams(temperature=t, top_k=k, top_p=p, min_p=m) for t, k, p, m in grid]
    logits = 2 * noise(len(settings), 10_000)
    weights = sampler.weights(logits.clone(), settings)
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


def test_repetition_penalty_equals_transformers(noise, sampler):
    logits, request = noise(20), chunk([0, 1, 2, 3, 3], [4, 5, 5, 6], repetition_penalty=1.3)
    oracle = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    tokens = torch.tensor([request.tokens], device=logits.device)
    assert_close(processed(sampler, logits, [request]), oracle(tokens, logits[None].clone()))


def test_presence_and_frequency_count_only_the_output_and_bias_adds(noise, sampler):
    logits = noise(5)
    request = chunk([0], [1, 2, 2], presence_penalty=0.5, frequency_penalty=2, logit_bias={3: 7})
    changes = processed(sampler, logits, [chunk(), request]) - logits
    assert_close(changes, logits.new_tensor([[0] * 5, [0, -2.5, -4.5, 7, 0]]))


def test_penalties_kept_between_steps_equal_those_counted_afresh(noise, sampler):
    rng, logits = random.Random(0), noise(12)
    kinds = [{}, {"repetition_penalty": 1.3}, {"presence_penalty": 1, "frequency_penalty": 0.3}]
    requests = [chunk([n, 3], **kinds[n % 3]) for n in range(9)]
    for _ in range(200):
        chunks = rng.sample(requests, rng.randint(1, 5))
        places = [place for place in range(len(chunks)) if rng.random() < 0.7]
        tokens = [rng.randrange(12) for _ in places]
        for place in places:
            chunks[place].tokens.append(0)
        fed = Fed(places, logits.new_tensor(tokens, dtype=torch.int64)) if places else None
        actual = [processed(sampler, logits, chunks, fed) for _ in "ab"]  # A step may be repeated.
        for place, token in zip(places, tokens, strict=True):
            chunks[place].tokens[-1] = token
        expected = processed(Sampler(on_host=True), logits.cpu(), chunks)
        assert all(each.cpu().equal(expected) for each in actual)
        rng.choice(requests).tokens.append(rng.randrange(12))


@pytest.mark.parametrize("vocab", [7, 700, 20_000])
def test_histograms_cut_where_sorting_does_with_ties_and_barred_tokens(noise, vocab):
    grid = itertools.product([0.02, 1], [0, 2, 5, 600], [1.0, 0, 0.5, 0.9])
    settings = [SamplingParams(temperature=t, top_k=k, top_p=p) for t, k, p in grid]
    for logits in (3 * noise(32, vocab)).bfloat16().float(), noise(32, vocab).round():
        logits[::3, 4:] = -torch.inf
        expected = Sampler(on_host=True).weights(logits.to("cpu", copy=True), settings)
        assert (Sampler(on_host=False).weights(logits, settings) > 0).cpu().equal(expected > 0)


def test_seeded_draws_never_change_since_stored_jobs_resume_from_them(noise, draws):
    kinds = [{}, {"top_p": 0.8}, {"top_k": 40, "temperature": 0.7, "repetition_penalty": 1.4}]
    chunks = [
        chunk(range(999), [5] * n, seed=n - 2, choice=n % 2, **kinds[n % 3]) for n in range(6)
    ]
    logits = torch.arange(3000.0).mul(0.37).sin().mul(4).to(noise(1))
    assert draws(logits, chunks) == [2400, 393, 2891, 276, 2399, 1210]


def test_a_stop_token_is_barred_until_min_tokens_even_with_a_bias(noise, draws):
    settings = {"min_tokens": 2, "early_bans": (3, 99), "logit_bias": {3: 100}}
    chunks = [chunk(output=[1] * count, **settings) for count in range(3)]
    assert [token == 3 for token in draws(noise(1, 9), chunks)] == [False, False, True]


def test_a_processor_can_rule_tokens_out(noise, sampler):
    def allow_two(logits, *_):
        logits[:, 2:] = -torch.inf

    chunks = [chunk(seed=seed, temperature=1e300) for seed in range(50)]
    sampler.processors.append(allow_two)
    assert set(sampler.sample(noise(50, 99), chunks).tolist()) == {0, 1}


@pytest.mark.parametrize(
    "vary",
    [lambda i: chunk(seed=i), lambda i: chunk(choice=i), lambda i: chunk(output=[0] * i)],
    ids=["seed", "choice", "position"],
)
def test_draws_follow_the_distribution(noise, draws, vary):
    logits, count = noise(11), 4000
    seen = torch.tensor(draws(logits, [vary(i) for i in range(count)])).bincount(minlength=11)
    expected = logits.softmax(0).cpu() * count
    assert ((seen - expected) ** 2 / expected).sum() < 29.6  # chi-squared: 10 degrees, p = 0.001


def test_a_request_draws_the_same_alone_and_batched(noise, draws, sampler):
    kinds = [{}, {"temperature": 0}, {"top_p": 0.9}, {"top_k": 400}, {"min_p": 0.1}]
    chunks = [chunk(seed=seed, **kind) for seed in range(8) for kind in kinds]
    logits = noise(len(chunks), 1000)
    alone = [draws(row, [each])[0] for row, each in zip(logits, chunks, strict=True)]
    assert sampler.sample(logits, chunks).tolist() == alone


def test_a_draw_depends_on_neither_the_prompt_nor_the_request_id(noise, draws):
    first = chunk([1], [2, 3], seed=5)
    second = replace(chunk([7, 8, 9], [4, 4], seed=5), request_id="resumed")
    assert len(set(draws(noise(5000), [first, second]))) == 1


def test_rounding_noise_in_the_logits_leaves_draws_alone(noise, draws):
    logits, chunks = noise(50_000), [chunk(seed=seed) for seed in range(100)]
    assert draws(logits, chunks) == draws(logits + 1e-4 * noise(50_000), chunks)


def test_negative_and_huge_seeds_are_distinct(noise, draws):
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
def test_the_narrowest_settings_give_the_best_token(noise, sampler, settings):
    logits = 10 * noise(8, 300)
    best = logits.argmax(1).tolist()
    assert (
        sampler.sample(logits, [chunk(seed=seed, **settings) for seed in range(8)]).tolist() == best
    )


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
def test_extreme_settings_draw_sensibly_and_disturb_no_neighbour(noise, draws, settings, allowed):
    logits = noise(1).new_tensor([1, 0, -1, 0.5])
    neighbours = [chunk(seed=seed) for seed in range(20)]
    extreme = [chunk([0, 1, 2], seed=seed, **settings) for seed in range(200)]
    tokens = draws(logits, neighbours + extreme)
    assert tokens[:20] == draws(logits, neighbours)
    assert set(tokens[20:]) == allowed


def test_a_bias_is_read_once_for_all_its_choices_and_steps(noise, sampler):
    class Counted(dict):
        reads = 0

        def values(self):
            self.reads += 1
            return super().values()

    bias = Counted({3: 100})
    chunks = [chunk(logit_bias=bias), chunk(logit_bias={4: 100}), chunk(logit_bias=bias)]
    assert [sampler.sample(noise(3, 9), chunks).tolist() for _ in range(2)] == [[3, 4, 3]] * 2
    assert bias.reads == 1


def test_a_cpu_samples_and_scores_a_few_rows_at_a_time_with_the_same_result(monkeypatch):
    def outcome():
        reader = LogprobReader(logits.clone(), chunks)
        drawn = Sampler(on_host=True).sample(reader.to_sample, chunks)
        return drawn.tolist(), reader.scores(drawn)()

    def record(name):
        real = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda x, **more: rows.append(len(x)) or real(x, **more)
        )

    chunks = [chunk(seed=n, top_p=0.9, temperature=n % 3, logprobs=n or None) for n in range(7)]
    logits, rows = torch.randn(7, 99), []
    expected = outcome()
    monkeypatch.setattr("actors.worker.logits_processors.HOST_SLICE", 2 * 99)
    record("log_softmax")
    record("exp_")
    assert outcome() == expected
    assert max(rows) == 2
