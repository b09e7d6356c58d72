"""Logits over paged KV against transformers' own, however the tokens are split and batched."""

import random
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from actors.config import EngineSettings
from actors.kernels.check import relative_error
from actors.kernels.interface import Chunk
from actors.protocol import SamplingParams
from actors.worker.loading import load
from tests.architectures import ARCHITECTURES, LATENT, WINDOWED
from tests.tiny import save_tiny_model

# The largest difference, as a share of the largest logit of transformers in float32.
TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
CUDA = pytest.param("cuda", marks=NEEDS_GPU)
BACKENDS = ["reference", "cpu", CUDA]


def rope(kind, **fields):
    parameters = {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **fields}
    return {"rope_parameters": parameters, "max_position_embeddings": 128}


SHORT = {"original_max_position_embeddings": 32}
SECOND_LAYER_SLIDES = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
GRANITE |= {"attention_multiplier": 0.2, "tie_word_embeddings": True}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
MODELS = {
    "llama": ("llama", {}),
    "ignored-window": ("llama", {"sliding_window": 9}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied-bfloat16": ("llama", {"tie_word_embeddings": True, "dtype": "bfloat16"}),
    "one-kv-head-float16": ("llama", {"num_key_value_heads": 1, "dtype": "float16"}),
    "ungrouped-wide-heads": ("llama", {"num_key_value_heads": 4, "head_dim": 64}),
    "linear-rope": ("llama", rope("linear")),
    "llama3-rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "yarn-rope": ("qwen2", rope("yarn", **SHORT)),
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", SECOND_LAYER_SLIDES),
    "qwen3": ("qwen3", {"attention_bias": True, **SECOND_LAYER_SLIDES}),
    "granite": ("granite", GRANITE),
    "granite-moe": ("granitemoe", {"num_local_experts": 5, "dtype": "bfloat16"} | GRANITE),
    "mixtral": ("mixtral", {"num_local_experts": 3, "sliding_window": 9}),
    "qwen2-moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 24}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": True}),
    # These run transformers' modules.
    "gelu-llama": ("llama", {"hidden_act": "gelu"}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt-neox": ("gpt_neox", {}),
    "opt": ("opt", {"ffn_dim": 37, "word_embed_proj_dim": 48}),
    "phi3-window": ("phi3", {"sliding_window": 9}),
    "glm4-moe": (
        "glm4_moe",
        {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20},
    ),
    "olmoe": ("olmoe", {"num_experts": 5, "num_experts_per_tok": 2}),
    "shared-granite": ("granitemoeshared", {"shared_intermediate_size": 24} | GRANITE),
    "narrow-values": (
        "mimo_v2_flash",
        WINDOWED | {"v_head_dim": 8, "mlp_layer_types": ["dense"] * 2},
    ),
    "dense-latent": ("deepseek_v2", LATENT | {"first_k_dense_replace": 2, "q_lora_rank": 24}),
    "freed-windows": ("qwen2", SECOND_LAYER_SLIDES),
}
KEEP = {"sliding_windows": "keep"}
PROMPTS = [random.Random(length).choices(range(257), k=length) for length in (70, 33, 16, 1)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model's folder, and transformers' logits at every position of every prompt."""

    @cache
    def save(name):
        family, overrides = (MODELS | ARCHITECTURES)[name]
        folder = save_tiny_model(tmp_path_factory.mktemp(name), family, **overrides)
        oracle = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
        with torch.no_grad():
            return folder, [oracle(torch.tensor([prompt])).logits[0] for prompt in PROMPTS]

    return save


def start(folder, backend, dtype="float32", block_size=16, **settings):
    blocks = 8 * sum(-(-len(prompt) // block_size) for prompt in PROMPTS)
    device = "cuda" if backend == "cuda" else "cpu"
    return load(
        folder,
        EngineSettings(
            device=device,
            kernels=backend,
            dtype=dtype,
            threads=1,
            block_size=block_size,
            kv_blocks=blocks,
            **settings,
        ),
    )


def worst_error(runner, info, expected, sizes, batched):
    """Feed the prompts in chunks of random `sizes`, through scattered blocks that hold NaN."""
    rng = random.Random(0)
    runner.pages.view(torch.uint8).fill_(255)
    spec, size = info.cache, info.settings.block_size
    unused, *free = rng.sample(range(info.settings.kv_blocks), info.settings.kv_blocks)
    tables, *windows = (
        [[free.pop() for _ in prompt[::size]] for prompt in PROMPTS]
        for _ in range(1 + spec.window_groups)
    )
    states = [[free.pop() for _ in range(spec.state_blocks)] for _ in PROMPTS]
    done, errors = [0] * len(PROMPTS), []
    while waiting := [i for i, prompt in enumerate(PROMPTS) if done[i] < len(prompt)]:
        chunks, wanted = [], []
        for i in rng.sample(waiting, len(waiting) if batched else 1):
            stop = min(len(PROMPTS[i]), done[i] + rng.choice(sizes))
            tokens = PROMPTS[i][:stop] if rng.random() < 0.7 else PROMPTS[i]
            chunks.append(Chunk(str(i), tokens, 1, done[i], stop, tables[i], SamplingParams()))
            passed = max(0, done[i] // size - spec.window_blocks)
            chunks[-1].window_tables = [[unused] * passed + each[i][passed:] for each in windows]
            chunks[-1].state_blocks = states[i], states[i]
            wanted += [expected[i][stop - 1]] if chunks[-1].samples else []
            done[i] = stop
        logits = runner.logits(chunks)
        assert logits.shape == (len(wanted), info.vocab_size)
        errors += map(relative_error, logits, wanted)
    return torch.tensor(errors).max().item()  # unlike Python's, torch's max keeps a NaN


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers_whole_chunked_and_batched(saved, name, backend):
    folder, expected = saved(name)
    runner, info = start(folder, backend, **KEEP if name in ("qwen2", "qwen3") else {})
    assert bool(info.cache.window_groups) == (name in ("freed-windows", "phi3-window"))
    for sizes in [100], [1, 1, 2, 5, 19]:
        for batched in False, True:
            assert worst_error(runner, info, expected, sizes, batched) < TOLERANCES["float32"]


@pytest.mark.parametrize("backend", ["cpu", CUDA])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_equals_transformers_past_its_windows(saved, name, backend):
    folder, expected = saved(name)
    runner, info = start(folder, backend)
    for sizes in [100], [1, 1, 2, 5, 19]:
        assert worst_error(runner, info, expected, sizes, True) < TOLERANCES["float32"]


@pytest.mark.parametrize(
    ("name", "caches"),
    [
        ("gemma4", [(2, 16, 24, False), (2, 16, 24, False), (2, 32, None, False)]),
        ("gemma4-moe", [(2, 16, 24, False), (1, 512, None, False)]),
        ("llama4", [(2, 16, 24, False), (2, 16, 24, False), (2, 16, None, False)]),
        ("deepseek-v3", [(1, 32 + 8, None, True)] * 2),
    ],
)
def test_shared_kv_is_stored_once_and_a_latent_is_not_expanded(saved, name, caches):
    assert start(saved(name)[0], "reference")[0]._model.caches == caches


def test_max_model_len_fixes_longropes_factors_and_so_the_fingerprint(tmp_path):
    overrides = ARCHITECTURES["phi3"][1] | {"original_max_position_embeddings": 70}
    folder = save_tiny_model(tmp_path, "phi3", **overrides)
    oracle = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    fingerprints = set()
    for length in 70, 71:  # Transformers chooses by the whole sequence's length.
        padded = [prompt + [0] * (length - len(prompt)) for prompt in PROMPTS]
        runner, info = start(folder, "reference", max_model_len=length)
        expected = oracle(torch.tensor(padded)).logits
        assert worst_error(runner, info, expected, [1, 19], True) < TOLERANCES["float32"]
        fingerprints.add(info.fingerprint)
    assert len(fingerprints) == 2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("block_size", [1, 3, 24, 128])
def test_any_block_size_gives_the_same_logits(saved, block_size, backend):
    folder, expected = saved("qwen3")
    runner, info = start(folder, backend, block_size=block_size, **KEEP)
    assert worst_error(runner, info, expected, [1, 4, 30], True) < TOLERANCES["float32"]


@pytest.mark.parametrize("backend", ["reference", CUDA])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "gemma2", "dense-latent"])
def test_sixteen_bit_arithmetic_stays_close(saved, name, dtype, backend):
    folder, expected = saved(name)
    runner, info = start(folder, backend, dtype, **KEEP)
    assert worst_error(runner, info, expected, [1, 4, 30], True) < TOLERANCES[dtype]


def test_sharded_weights_load_like_whole_ones(saved, tmp_path):
    folder, expected = saved("biases")
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    runner, info = start(tmp_path, "reference")
    assert worst_error(runner, info, expected, [100], True) < TOLERANCES["float32"]
