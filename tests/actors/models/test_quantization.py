"""A quantized checkpoint gives the logits that transformers gives on its dequantized twin."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from actors.config import EngineSettings, UnsupportedModelError
from actors.kernels.check import relative_error
from actors.kernels.weights import floats_of, quantize
from actors.models.checkpoint import Checkpoint
from actors.models.quantization import read_matrix
from actors.models.quantization.parts import Part
from actors.models.shard import Shard
from actors.worker.loading import load
from tests.actors.models.test_logits import BACKENDS, EXPERTS, PROMPTS, start, worst_error
from tests.architectures import ARCHITECTURES
from tests.quantized import FORMATS, SIZES, compressed, mxfp4, save_quantized
from tests.tiny import save_tiny_model

MODELS = {
    "qwen2": ("qwen2", {}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 48, "num_experts": 4}),
    "mixtral": ("mixtral", {"num_local_experts": 3}),
    # These run transformers' modules.
    "phi3": ("phi3", {}),
    "olmoe": ("olmoe", {"num_experts": 3, "num_experts_per_tok": 2, "head_dim": 40}),
    "deepseek": (
        "deepseek_v3",
        ARCHITECTURES["deepseek-v3"][1] | {"head_dim": 8, "moe_intermediate_size": 32},
    ),
    "nemotron-h": ARCHITECTURES["nemotron-h"],
}
CASES = [("qwen2", format) for format in FORMATS]
CASES += [("qwen3-moe", "fp8-block"), ("mixtral", "awq"), ("phi3", "gptq"), ("olmoe", "w4a16")]
CASES += [("deepseek", "fp8-block"), ("nemotron-h", "fp8-channel")]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def save(name):
        family, overrides = MODELS[name]
        return save_tiny_model(tmp_path_factory.mktemp(name), family, **SIZES | overrides)

    return save


def logits_of(folder):
    oracle = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    with torch.no_grad():
        return [oracle(torch.tensor([prompt])).logits[0] for prompt in PROMPTS]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("model", "format"), CASES)
def test_each_format_equals_its_twin(source, model, format, backend):
    folder, twin = save_quantized(source(model), format)
    runner, info = start(folder, backend)
    for batched in False, True:
        assert worst_error(runner, info, logits_of(twin), [1, 1, 5, 40], batched) < 1e-4


def test_a_multimodal_checkpoints_text_model_gets_its_scales(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text = sizes | {"vocab_size": 257, "head_dim": 8, "max_position_embeddings": 128}
    vision = sizes | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(source := tmp_path / "model")
    folder, twin = save_quantized(source, "fp8-channel", skip="vision")
    assert worst_error(*start(folder, "reference"), logits_of(twin), [1, 30], True) < 1e-4


@pytest.mark.parametrize(("count", "size", "widths"), [(1536, 8, {192}), (640, 3, {128, 256})])
def test_ranks_get_equal_parts_or_else_whole_groups(count, size, widths):
    parts = [Shard(rank, size).features(count) for rank in range(size)]
    assert ([n for part in parts for n in part], set(map(len, parts))) == ([*range(count)], widths)


def test_a_layer_that_was_left_in_floats_stays_so_beside_its_neighbours(source):
    folder, twin = save_quantized(source("qwen2"), "awq", skip=r"k_proj|layers\.1\.mlp")
    assert worst_error(*start(folder, "cpu"), logits_of(twin), [1, 30], True) < 1e-4


@pytest.mark.parametrize("format", FORMATS)
def test_any_part_is_read_as_it_stands_in_the_whole_and_stays_small(source, format):
    folder, twin = save_quantized(source("qwen2"), format)
    name, checkpoint = "model.layers.1.mlp.down_proj", Checkpoint(folder)
    whole = load_file(twin / "model.safetensors")[f"{name}.weight"]
    for rows, columns in (range(3, 150), range(288)), (range(129, 160), range(100, 260)):
        part = Part(name, (160, 288), rows, columns)
        if "reordered" in format and columns.start:
            with pytest.raises(UnsupportedModelError, match="desc_act"):
                read_matrix(checkpoint, part)
            continue
        matrix, order = read_matrix(checkpoint, part)
        expected = whole[rows][:, columns if order is None else order]
        assert matrix.dequantize().equal(expected)
        assert matrix.codes.nbytes <= expected.numel()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", ["qwen3-moe", "phi3"])
@pytest.mark.parametrize(("format", "most"), [("int8", 0.1), ("fp8", 0.4)])
def test_a_float_checkpoint_is_quantized_as_it_loads(source, model, format, most, backend):
    plain, expected = start(source(model), backend)[1], logits_of(source(model))
    runner, info = load(
        source(model), EngineSettings(**vars(plain.settings) | {"quantization": format})
    )
    assert 1e-3 < worst_error(runner, info, expected, [100], True) < most
    assert info.fingerprint != plain.fingerprint


def test_weights_saved_with_scales_but_not_compressed_are_read_as_floats(tmp_path):
    settings, name = compressed("dense", "int", 8), "model.layers.0.mlp.up_proj"
    (folder := save_tiny_model(tmp_path)).joinpath("config.json").write_text(
        AutoConfig.for_model("llama", quantization_config=settings).to_json_string()
    )
    tensors = {f"{name}.weight": torch.randn(4, 8), f"{name}.weight_scale": torch.rand(4, 1)}
    save_file(tensors, folder / "model.safetensors")
    matrix, _ = read_matrix(Checkpoint(folder), Part(name, (4, 8), range(4), range(8)))
    assert matrix.equal(tensors[f"{name}.weight"])


def test_a_quantized_checkpoint_is_not_quantized_again(source):
    with pytest.raises(UnsupportedModelError, match=r"engine\.quantization"):
        load(save_quantized(source("qwen2"), "awq")[0], EngineSettings(quantization="int8"))


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_quantizing_keeps_zeros_and_is_near_for_the_rest(format):
    matrix = torch.randn(600, 900, generator=torch.Generator().manual_seed(0)).bfloat16()
    matrix[3] = 0
    back = floats_of(quantize(matrix, format), torch.float32)
    assert not back[3].any()
    assert relative_error(back, matrix) < {"int8": 1 / 250, "fp8": 1 / 16}[format]


@pytest.mark.parametrize("backend", BACKENDS)
def test_gpt_oss_in_mxfp4_equals_its_twin(tmp_path, backend):
    overrides = ARCHITECTURES["gpt-oss"][1] | {"hidden_size": 64, "intermediate_size": 96}
    folder = save_tiny_model(tmp_path, "gpt_oss", **overrides)
    twin = dict(stored := load_file(file := folder / "model.safetensors"))
    for key in [key for key in stored if stored[key].ndim == 3]:
        stored[f"{key}_blocks"], stored[f"{key}_scales"], values = mxfp4(stored.pop(key).mT)
        twin[key] = values.mT.contiguous()
    save_file(twin, file)
    expected = logits_of(folder)
    save_file({name: each.contiguous() for name, each in stored.items()}, file)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    assert worst_error(*start(folder, backend), expected, [1, 30], True) < 1e-4
