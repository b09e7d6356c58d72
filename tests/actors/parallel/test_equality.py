"""Two ranks against one, and against transformers. They are started once, for all the models."""

import random
import sys
from concurrent.futures import wait
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from actors.adapters.files import AdapterFiles
from actors.config import EngineSettings, UnsupportedModelError
from actors.engine.plan import ReadBlocks, StepPlan, WriteBlocks
from actors.kv_transfer.loader import Rate
from actors.models.checkpoint import Checkpoint
from actors.parallel import ranks
from actors.parallel.ranks import Leader, RankError
from actors.parallel.runner import load_on_ranks
from actors.protocol import Adapter, Peer, SamplingParams
from actors.worker.lanes import Lanes
from actors.worker.loading import load, resolve
from actors.worker.masks import Masks
from actors.worker.preprocessor import Prepared
from cache.tiers import DISK, HOST
from tests.actors.kv_transfer.test_moves import SHARES, Replica, document, push_down
from tests.actors.models.test_vision import assert_greedy, oracle_of
from tests.actors.parallel import graphed
from tests.actors.worker.test_verification import mostly_right, outputs
from tests.architectures import ARCHITECTURES
from tests.fakes import Alternating, Overlap, make_request, make_scheduler, output_of, run_all, step
from tests.hybrids import HYBRIDS
from tests.multimodal import make_chat, picture, save_tiny_multimodal
from tests.quantized import SIZES, save_quantized
from tests.seq2seq import greedy_answer, save_tiny_seq2seq, seq2seq_request
from tests.tiny import save_tiny_adapter, save_tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")

ONE = EngineSettings(device="cpu", kv_blocks=12, threads=1)
TWO = replace(ONE, tensor_parallel=2)
SCORED = SamplingParams(temperature=0, logprobs=0)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 40},
    "qwen2_moe": EXPERTS | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40},
    "gemma3_text": {"head_dim": 8, "sliding_window": 24, "num_key_value_heads": 1},
    "phi3": {},
    "olmoe": EXPERTS | {"intermediate_size": 40},
}


@pytest.fixture(scope="module")
def leader():
    program = f"import {graphed.__name__} as graphed; graphed.install(); {ranks._PROGRAM}"
    with patch.object(ranks, "_PROGRAM", program):
        leader = Leader(TWO)
    yield leader
    leader.close()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


def both(leader, folder, **settings):
    one, whole = load(folder, replace(ONE, **settings))
    two, split = load_on_ranks(leader, folder, replace(TWO, **settings))
    assert replace(split, settings=None) == replace(whole, settings=None)
    return one, two


def generate(runner, adapters=(None,)):
    """The tokens and logprobs of cold requests, of which some are preempted, and of a warm one."""
    scheduler, overlap, rng, scores = (
        make_scheduler(8, max_adapters=1),
        Overlap(),
        random.Random(0),
        {},
    )

    def recorded(*arguments):
        for output in overlap(*arguments):
            scores.setdefault(output.request_id, []).extend(s.logprob for s in output.logprobs)

    def run(*prompts):
        asked = [
            make_request(
                f"{len(scores)} {n}",
                prompt,
                4,
                model=repr(adapter),
                sampling=SCORED,
                adapter=adapter,
            )
            for n, (prompt, adapter) in enumerate(prompts)
        ]
        assert not any(runner.prepare(each).result() for each in asked if each.adapter)
        return run_all(scheduler, runner, *asked, step=recorded)

    prompts = [(rng.choices(range(257), k=32), adapters[n % len(adapters)]) for n in range(4)]
    requests = run(*prompts)
    assert scheduler.preemptions
    requests += run(prompts[1]) + run(prompts[1])
    assert requests[-1].cached_tokens == 31
    return [(r.tokens, r.adapter, torch.tensor(scores[r.id])) for r in requests]


def assert_same(ours, theirs, tolerance=2e-4):
    for (tokens, _, scores), (their_tokens, _, their_scores) in zip(ours, theirs, strict=True):
        assert tokens == their_tokens
        assert (scores - their_scores).abs().max() < tolerance


@torch.no_grad()
def as_transformers(outputs, oracles):
    for tokens, adapter, _ in outputs:
        best = oracles[adapter](torch.tensor([tokens[:-1]])).logits[0, 31:].log_softmax(1).max(1)
        yield tokens[:32] + best.indices.tolist(), adapter, best.values


@pytest.mark.parametrize("family", MODELS)
def test_two_ranks_equal_one_and_transformers_cold_warm_preempted_and_with_adapters(
    leader, tmp_path, family
):
    folder = save_tiny_model(tmp_path / "model", family, **MODELS[family])
    oracles = {None: AutoModelForCausalLM.from_pretrained(folder).eval()}
    with_experts = family in ("mixtral", "qwen2_moe", "olmoe")
    targets = r".*\.[qkvo]_proj" if with_experts else "all-linear"
    for n, config in enumerate(
        [{"target_modules": targets}, {"target_modules": ["o_proj"], "r": 2}]
    ):
        oracle = save_tiny_adapter(path := tmp_path / str(n), folder, n, **config)
        oracles[Adapter(str(path), AdapterFiles(path).digest())] = oracle
    adapters = [None, list(oracles)[1], None, list(oracles)[2]]
    one, two = (
        generate(runner, adapters) for runner in both(leader, folder, sliding_windows="keep")
    )
    assert_same(two, one)
    assert_same(two, as_transformers(two, oracles))


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_two_ranks_see_images_as_transformers_does_and_outlive_a_failed_tower(
    leader, tmp_path, family
):
    folder = save_tiny_multimodal(tmp_path, family)
    runner, _ = load_on_ranks(leader, folder, replace(TWO, kv_blocks=32, sliding_windows="keep"))
    chats = [make_chat(family, [5, 6], picture(seed=seed), [7, 8, 9]) for seed in range(3)]
    asked = [chat.request(str(n), 6, sampling=SCORED) for n, chat in enumerate(chats)]
    assert not any(runner.prepare(each).result() for each in asked)
    spoiled = runner.batch.prepared["2"].images[0]
    spoiled.pixels = spoiled.pixels[..., :1]
    *states, failed = run_all(make_scheduler(32, budget=24), runner, *asked, step=Overlap())
    assert failed.finish_reason == "error"
    for chat, state in zip(chats, states, strict=False):
        assert_greedy(oracle_of(folder), chat, state)


@pytest.mark.parametrize(
    "name",
    ["gemma4", "gemma4-moe", "gpt-oss", "llama4", "deepseek-v3", "qwen3.5", "nemotron-h", "lfm2"],
)
def test_two_ranks_equal_transformers_with_windows_latents_and_states(leader, tmp_path, name):
    family, overrides = (ARCHITECTURES | HYBRIDS)[name]
    folder = save_tiny_model(tmp_path, family, **overrides)
    runner, info = load_on_ranks(leader, folder, replace(TWO, kv_blocks=256))
    assert runner._model.shape.heads == 2
    prompts = (random.Random(seed).choices(range(257), k=32) for seed in range(2))
    asked = [make_request(str(n), each, 24, sampling=SCORED) for n, each in enumerate(prompts)]
    oracle = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for done in run_all(make_scheduler(256, budget=20, spec=info.cache), runner, *asked):
        best = oracle(torch.tensor([done.tokens[:-1]])).logits[0, 31:].argmax(1)
        assert output_of(done) == best.tolist()


@pytest.mark.parametrize("format", ["fp8-block", "awq", "gptq"])
def test_a_quantized_checkpoint_on_two_ranks_equals_its_float_twin(leader, tmp_path, format):
    folder, twin = save_quantized(save_tiny_model(tmp_path / "model", **SIZES), format)
    outputs = generate(load_on_ranks(leader, folder, TWO)[0])
    assert_same(
        outputs, as_transformers(outputs, {None: AutoModelForCausalLM.from_pretrained(twin)})
    )


@pytest.mark.parametrize("family", ["llama", "olmoe"])
def test_weights_that_are_quantized_as_they_load_are_the_same_on_two_ranks(
    leader, tmp_path, family
):
    folder = save_tiny_model(tmp_path, family, **MODELS[family])
    assert_same(*map(generate, both(leader, folder, quantization="int8")))


@pytest.mark.parametrize(
    ("family", "fields", "settings"),
    [
        ("llama", {"num_key_value_heads": 4}, {}),
        ("llama", {"num_key_value_heads": 1}, {}),
        ("llama", {"head_dim": 16}, {"kv_dtype": "int8", "kernels": "reference"}),
        ("phi3", {}, {}),  # Its attention isn't split.
    ],
)
def test_blocks_pass_between_sizes_in_both_directions(leader, tmp_path, family, fields, settings):
    runners = both(leader, save_tiny_model(tmp_path, family, **fields), **settings)
    assert runners[0].copier.block_bytes == runners[1].copier.block_bytes
    for first, (source, target) in enumerate([runners, runners[::-1]]):
        scheduler, prompt = make_scheduler(12), range(first, first + 50)
        (cold,) = run_all(scheduler, source, make_request("cold", prompt, 9, sampling=SCORED))
        read = StepPlan(kv_operations=[ReadBlocks(range(12))])
        payloads = source.submit(read).result().payloads
        target.submit(StepPlan(kv_operations=[WriteBlocks(range(12), payloads)]))
        assert target.submit(read).result().payloads == payloads
        (warm,) = run_all(scheduler, target, make_request("warm", prompt, 9, sampling=SCORED))
        assert (warm.cached_tokens, warm.tokens) == (48, cold.tokens)


@pytest.mark.anyio
async def test_tiers_peers_and_a_prefill_replica_serve_two_ranks(
    leader, llama, tmp_path, monkeypatch
):
    def on_ranks(folder, settings):
        return load_on_ranks(leader, folder, replace(settings, tensor_parallel=2))

    monkeypatch.setattr(Rate, "beats", lambda *_: True)  # A tiny model computes too fast to lose.
    one, two = Replica(llama, "cpu", None), Replica(llama, "cpu", tmp_path, 2, 20, load=on_ranks)
    try:
        for replica, other in (one, two), (two, one):
            replica.peer = other.offloader
            await replica.offloader.set_shares(SHARES)
        cold = await push_down(two)
        assert await two.tiers(document(0)) == [HOST] * 2 + [DISK] * 4
        assert await two.run(document(0)) == (cold, 96)
        assert await one.run(document(0), peer=Peer("two", 6)) == (cold, 96)
        cold, _ = await one.run(document(2))
        assert await two.run(document(2), peer=Peer("one", 6, prefilled=True)) == (cold, 96)
    finally:
        one.stop()
        two.stop()


def test_draws_grammars_and_reused_chunks_are_the_same_on_two_ranks(leader, llama, monkeypatch):
    monkeypatch.setattr("actors.worker.masks.wait", lambda masks, _: wait(masks))

    def outputs(runner, advance):
        scheduler, shared, requests = make_scheduler(12, budget=8), list(range(100, 148)), []
        runner.batch.prepared["b"] = Prepared(Masks(Alternating(), "acme", Lanes()))
        for name, prompt in ("a", [*shared, 1]), ("b", [*range(21), *shared, 1, 2]):
            sampling = SamplingParams(seed=1, frequency_penalty=0.5)
            asked = make_request(name, prompt, 20, cache_reuse=16, sampling=sampling)
            requests += run_all(scheduler, runner, asked, step=advance)
        assert requests[1].cached_tokens == 48
        return list(map(output_of, requests))

    one, two = both(leader, llama)
    assert outputs(two, Overlap()) == outputs(one, step)


def test_graphs_with_stacked_adapters_hold_the_collectives(leader, tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path / "graphed")
    oracle = save_tiny_adapter(path := tmp_path / "adapter", folder)
    adapter = Adapter(str(path), AdapterFiles(path).digest())
    oracles = {None: AutoModelForCausalLM.from_pretrained(folder), adapter: oracle}
    monkeypatch.setattr("actors.worker.loading._load", graphed.load)
    sizes = {"block_size": 4, "kv_blocks": 40, "max_running": 2, "max_step_tokens": 16}
    runner, _ = load_on_ranks(leader, folder, replace(TWO, max_model_len=64, **sizes))
    monkeypatch.setattr(runner._model, "forward", None)  # so that no step is eager
    scheduler = make_scheduler(40, block_size=4, budget=16, slots=2)
    asked = [
        make_request(
            str(n), range(n, n + 32), 4 + 4 * n, block_size=4, sampling=SCORED, adapter=each
        )
        for n, each in enumerate([None, adapter])
    ]
    assert runner.prepare(asked[1]).result() is None
    outputs = [(r.tokens, r.adapter, 0) for r in run_all(scheduler, runner, *asked, step=Overlap())]
    assert [each[0] for each in outputs] == [each[0] for each in as_transformers(outputs, oracles)]


@pytest.mark.parametrize("error", [ValueError, MemoryError])
def test_a_step_that_fails_in_sampling_ends_only_the_request_at_fault(leader, llama, error):
    runner, _ = load_on_ranks(leader, llama, TWO)
    asked = [make_request(str(n), [n] * 9, 12) for n in range(4)]
    expected = list(map(output_of, run_all(make_scheduler(12), runner, *asked)))

    def fail(logits, chunks, fed):
        if any(c.request_id == "2" and c.stop == 12 for c in chunks):
            runner.sampler.processors = usual if error is MemoryError else [*usual, fail]
            raise error

    usual = runner.sampler.processors
    runner.sampler.processors = [*usual, fail]
    if error is ValueError:
        expected[2] = expected[2][:3]
    requests = run_all(make_scheduler(12), runner, *asked, step=Overlap())
    assert list(map(output_of, requests)) == expected


def test_the_ranks_take_the_cache_that_all_have_room_for(leader, llama, monkeypatch):
    monkeypatch.setattr("actors.worker.loading.kv_blocks", lambda *_: 99)  # on rank 0 alone
    runner, info = load_on_ranks(leader, llama, TWO)
    assert info.settings.kv_blocks == runner.pages.shape[1] == 12


def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(llama):
    with pytest.raises(UnsupportedModelError, match=r"tensor_parallel is 3.* 1, 2, 4$"):
        resolve(replace(ONE, tensor_parallel=3), Checkpoint(llama))


def test_an_encoder_decoders_kv_is_split_by_heads(leader, tmp_path):
    one, info = load(save_tiny_seq2seq(tmp_path), ONE)
    two, split = load_on_ranks(leader, tmp_path, TWO)
    assert split.fingerprint == info.fingerprint
    assert 2 * split.settings.kv_cache == info.settings.kv_cache
    tokens = list(range(3, 24))
    for runner in one, two:
        asked = seq2seq_request("a", tokens, info, 20)
        (done,) = run_all(make_scheduler(12), runner, asked, step=Overlap())
        assert output_of(done) == greedy_answer(tmp_path, tokens, 20)


def test_drafts_change_no_token_even_if_a_step_is_repeated(leader, llama, monkeypatch):
    two, calls = load_on_ranks(leader, llama, TWO)[0], iter(range(1, 10**6))
    expected, _ = outputs(two, False, step)

    def fail(logits, chunks, fed):
        if next(calls) % 11 == 0 and len(chunks) > 1:
            raise RuntimeError

    two.sampler.processors.append(fail)
    mostly_right(monkeypatch, expected)
    assert outputs(two, "ngram", Overlap())[0] == expected


def test_running_out_of_memory_between_collectives_ends_the_ranks(leader, llama, monkeypatch):
    """It is the last test here, since it does."""
    runner, _ = load_on_ranks(leader, llama, TWO)
    monkeypatch.setattr(runner._kernels, "swiglu", lambda _: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RankError, match=r"rank 0 failed.*memory"):
        run_all(make_scheduler(12), runner, make_request("a", range(9)))
    assert leader.processes[0].wait(60)
    with pytest.raises(RankError):
        runner.submit(StepPlan())
