"""Models with recurrent layers against transformers, however the tokens are split and batched."""

import random
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from actors.adapters.files import AdapterFiles
from actors.adapters.lora import LoRASlot, read_weights
from actors.config import EngineSettings, UnsupportedModelError
from actors.kernels.check import relative_error
from actors.kernels.interface import Chunk
from actors.kernels.weights import quantize
from actors.models.layers.grafts import can_shrink
from actors.models.recurrent import Recurrence, recurrence
from actors.models.recurrent.mixer import is_mixer
from actors.protocol import SamplingParams
from actors.worker.loading import load
from tests.actors.models.test_logits import CUDA
from tests.hybrids import HYBRIDS
from tests.tiny import DEFAULTS, save_tiny_adapter, save_tiny_model

PROMPTS = [random.Random(length).choices(range(257), k=length) for length in (70, 21, 12, 1)]
WHOLE, CHUNKED = [100], [1, 1, 2, 3, 19]
BLOCKS = 160


def logits_of(model):
    with torch.no_grad():
        return [model(torch.tensor([prompt]), use_cache=False).logits[0] for prompt in PROMPTS]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model's folder, and transformers' logits at every position of every prompt."""

    @cache
    def save(name, **more):
        family, overrides = HYBRIDS[name]
        folder = save_tiny_model(tmp_path_factory.mktemp(name), family, **overrides, **more)
        return folder, logits_of(
            AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
        )

    return save


def start(folder, kernels="cpu", dtype="float32", **more):
    device = "cuda" if kernels == "cuda" else "cpu"
    fixed = {"threads": 1, "kv_blocks": BLOCKS, "max_model_len": 128}
    return load(
        folder, EngineSettings(device=device, kernels=kernels, dtype=dtype, **fixed, **more)
    )


def replay(runner, info, sizes, slots=(None,) * 4):
    """Each prompt's logits, computed together in chunks of `sizes`, over blocks that hold NaN.

    About half the chunks leave their state where they found it, and the others move it.
    """
    rng, count = random.Random(0), info.cache.state_blocks
    runner.pages.fill_(255)
    free = rng.sample(range(BLOCKS), BLOCKS)
    tables = [[free.pop() for _ in prompt[:: info.settings.block_size]] for prompt in PROMPTS]
    places = [[[free.pop() for _ in range(count)] for _ in "ab"] for _ in PROMPTS]
    done, rows = [0] * len(PROMPTS), [[] for _ in PROMPTS]
    while waiting := [i for i, prompt in enumerate(PROMPTS) if done[i] < len(prompt)]:
        chunks, order = [], rng.sample(waiting, len(waiting))
        for i in order:
            first, source = done[i], places[i][0] if done[i] else ()
            done[i] = stop = min(len(PROMPTS[i]), first + rng.choice(sizes))
            chunk = Chunk(str(i), [*PROMPTS[i], 0], 1, first, stop, tables[i], SamplingParams())
            rng.shuffle(places[i])
            chunk.state_blocks, chunk.scored = (source, places[i][0]), range(first, stop)
            chunk.lora_slot = slots[i]
            chunks.append(chunk)
        parts = runner.logits(chunks).cpu().split([len(chunk.scored) for chunk in chunks])
        for i, part in zip(order, parts, strict=True):
            rows[i].append(part)
    return [torch.cat(each) for each in rows]


def worst(actual, expected):
    """Unlike Python's, torch's max keeps a NaN."""
    return torch.tensor([*map(relative_error, actual, expected)]).max().item()


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        *((name, "cpu") for name in HYBRIDS),
        ("qwen3_5", "reference"),
        ("falcon_h1", "reference"),
        *(pytest.param(name, "cuda", marks=CUDA.marks) for name in HYBRIDS),
    ],
)
def test_logits_equal_transformers_whole_and_chunked(saved, name, kernels):
    folder, expected = saved(name)
    runner, info = start(folder, kernels)
    for sizes in WHOLE, CHUNKED:
        assert worst(replay(runner, info, sizes), expected) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5", "bamba"])
def test_the_tiny_models_remember_far_past_their_convolution(saved, name):
    model = AutoModelForCausalLM.from_pretrained(saved(name)[0])
    mixer = next(filter(is_mixer, model.modules()))
    hidden = torch.randn(1, 60, model.config.hidden_size)
    with torch.no_grad():
        assert relative_error(mixer(hidden[:, 30:])[0, -1], mixer(hidden)[0, -1]) > 0.01


def test_a_step_too_large_for_one_call_of_a_mixer_is_split(saved, monkeypatch):
    monkeypatch.setattr(recurrence, "MOST_ROWS", 6)
    monkeypatch.setattr(recurrence, "MOST_DECODES", 2)
    folder, expected = saved("bamba")
    assert worst(replay(*start(folder), [1, 1, 1, 19]), expected) < 1e-4


def test_a_single_token_keeps_to_the_limit_of_the_time_step(saved):
    folder, expected = saved("bamba", time_step_limit=(0.9, 1.1))
    assert worst(expected, saved("bamba")[1]) > 0.01
    assert worst(replay(*start(folder), CHUNKED), expected) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5", "bamba", "lfm2"])
def test_float16_is_near_float32(saved, name):
    folder, expected = saved(name)
    assert worst(replay(*start(folder, "reference", "float16"), CHUNKED), expected) < 0.05


@pytest.mark.parametrize("name", ["qwen3_5", "falcon_h1"])
def test_a_mixers_projections_are_quantized_as_it_loads(saved, name):
    folder, plain = saved(name)
    twin = AutoModelForCausalLM.from_pretrained(folder)
    for path, module in twin.named_modules():
        if type(module) is torch.nn.Linear and can_shrink(path, module):
            module.weight.data = quantize(module.weight.data, "int8").dequantize()
    assert worst(expected := logits_of(twin), plain) > 1e-3
    assert worst(replay(*start(folder, quantization="int8"), CHUNKED), expected) < 1e-4


@pytest.mark.parametrize("quantization", ["auto", "int8"])
def test_each_row_gets_its_own_adapter_inside_a_mixer(saved, tmp_path, quantization):
    folder, plain = saved("qwen3_5")
    runner, info = start(folder, quantization=quantization)
    slots, logits = [None], [plain]
    for slot in range(2):
        logits.append(logits_of(save_tiny_adapter(path := tmp_path / str(slot), folder, slot)))
        weights = read_weights(AdapterFiles(path), "float32")
        assert any("linear_attn" in name for name in weights)
        slots.append(LoRASlot(slot, str(slot), weights))
    if quantization == "int8":  # PEFT doesn't have our rounding.
        logits = [replay(runner, info, WHOLE, [slot] * 4) for slot in slots]
    assert worst(logits[1], logits[0]) > 0.1
    owners = 1, 0, 2, 1
    mixed = replay(runner, info, CHUNKED, [slots[owner] for owner in owners])
    assert worst(mixed, [logits[owner][i] for i, owner in enumerate(owners)]) < 1e-4


def on_meta(family, dtype=torch.float32, **fields):
    with torch.device("meta"):
        config = AutoConfig.for_model(family, **DEFAULTS | fields)
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def test_states_are_sized_without_weights_and_in_float32():
    family, fields = HYBRIDS["qwen3_5"]
    convolution, matrices = (2 * 2 * 8 + 4 * 6) * 4, 4 * 8 * 6
    sizes = Recurrence(on_meta(family, torch.bfloat16, **fields)).state_bytes
    assert sizes == [4 * convolution, 4 * matrices] * 2
    assert Recurrence(on_meta("gpt2")).state_bytes == []


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("jamba", "JambaMambaMixer can't continue from its state"),
        ("minimax", "MiniMaxLightningAttention is of a kind that isn't supported"),
        ("recurrent_gemma", "RecurrentGemmaRecurrentBlock keeps its state to itself"),
    ],
)
def test_another_kind_of_recurrent_layer_is_refused_by_name_without_weights(family, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        Recurrence(on_meta(family))
