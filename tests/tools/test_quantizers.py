"""Our readers against what the real quantizers write. `make test-tools` installs them."""

import copy
import importlib
import json
import os
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from actors.config import EngineSettings, UnsupportedModelError
from actors.models.checkpoint import Checkpoint
from actors.models.preflight import check_model
from actors.models.quantization import read_matrix
from actors.models.quantization.parts import Part
from tests.actors.models.test_logits import start, worst_error
from tests.actors.models.test_quantization import logits_of
from tests.tiny import save_tiny_model

FOLDER = os.environ.get("WARMFRONT_QUANTIZERS")
pytestmark = pytest.mark.skipif(
    not FOLDER, reason="WARMFRONT_QUANTIZERS names no folder with them: run `make test-tools`"
)
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}


@pytest.fixture(scope="module", autouse=True)
def quantizers():
    """The packers are imported without their packages' fronts, which need an old transformers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, FOLDER])
        for name in "awq", "awq.modules.linear", "auto_gptq", "auto_gptq.nn_modules":
            (package := ModuleType(name)).__path__ = [str(Path(FOLDER, *name.split(".")))]
            patch.setitem(sys.modules, name, package)
        yield


class Expert(nn.Module):
    """As llmcompressor lays one out for quantizing."""

    def __init__(self, gate_up, down):
        super().__init__()
        matrices = zip(
            ("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True
        )
        for name, matrix in matrices:
            self.add_module(name, linear_of(matrix))


def linear_of(matrix):
    linear = nn.Linear(*matrix.shape[::-1], bias=False)
    linear.weight.data = matrix.detach().clone()
    return linear


def calibrate(linear, reordered):
    """Sets the scales from each group's least and greatest weights."""
    from compressed_tensors.quantization.utils import calculate_qparams

    args, matrix = linear.quantization_scheme.weights, linear.weight.data
    if reordered:
        linear.weight_g_idx.data = (torch.randperm(matrix.shape[1]) // args.group_size).int()
        matrix = matrix[:, linear.weight_g_idx.argsort()]
    high, wide = (*linear.weight_scale.shape, 1)[:2]
    groups = matrix.view(high, len(matrix) // high, wide, -1)
    found = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), args)
    for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
        if hasattr(linear, name):
            getattr(linear, name).data = values.view_as(getattr(linear, name))
    if hasattr(linear, "input_scale"):
        linear.input_scale.data.fill_(0.05)


def compress(folder, family, preset, overrides):
    """Returns the library's checkpoint, and a twin with the weights that it reads back."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library

    sizes = SIZES | ({"num_experts": 3, "num_experts_per_tok": 2} if "moe" in family else {})
    sizes |= {"moe_intermediate_size": 256} if "moe" in family else {}
    twin = save_tiny_model(folder / "twin", family, **sizes)
    model = AutoModelForCausalLM.from_pretrained(twin).requires_grad_(False)
    for layer in model.model.layers:
        if fused := getattr(layer.mlp, "experts", None):
            layer.mlp.experts = nn.ModuleList(map(Expert, fused.gate_up_proj, fused.down_proj))
    scheme = copy.deepcopy(library.preset_name_to_scheme(preset, ["Linear"]))
    scheme.weights = library.QuantizationArgs(**scheme.weights.model_dump() | overrides)
    config = library.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    library.apply_quantization_config(model, config)
    names = [name for name, each in model.named_modules() if hasattr(each, "weight_scale")]
    assert len(names) >= 8
    torch.manual_seed(0)
    for name in names:
        calibrate(model.get_submodule(name), overrides.get("actorder") == "group")

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder / "theirs", save_original_format=False)
    compressor.update_config(folder / "theirs")
    compressor.decompress_model(model)
    floats = load_file(twin / "model.safetensors")
    for name in names:
        weight = model.get_submodule(name).weight.data.float().contiguous()
        assert 0 < (weight - floats[f"{name}.weight"]).abs().max() < 0.1
        floats[f"{name}.weight"] = weight
    save_file(floats, twin / "model.safetensors", {"format": "pt"})
    return folder / "theirs", twin


@pytest.mark.parametrize(
    ("family", "preset", "overrides"),
    [
        ("qwen2", "FP8", {}),
        ("qwen2", "FP8_DYNAMIC", {}),
        ("qwen2", "FP8_BLOCK", {}),
        ("qwen2", "MXFP8A16", {}),
        ("qwen2", "W8A8", {}),
        ("qwen2", "W8A8", {"symmetric": False}),
        ("qwen2", "W4A8", {}),
        ("qwen2", "W4A16", {}),
        ("qwen2", "W4A16", {"strategy": "channel", "group_size": None}),
        ("qwen2", "W4A16", {"actorder": "weight"}),
        ("qwen2", "W4A16", {"actorder": "group"}),
        ("qwen2", "W4A16_ASYM", {}),
        ("qwen2", "W4A16_ASYM", {"actorder": "group", "group_size": 32}),
        ("qwen2", "W8A16", {}),
        ("qwen2", "W8A16", {"symmetric": False}),
        ("qwen3_moe", "FP8_BLOCK", {}),
        ("qwen3_moe", "W4A16", {}),
        ("phi3", "W4A16_ASYM", {}),
    ],
    ids=str,
)
def test_what_compressed_tensors_wrote_equals_what_it_reads(tmp_path, family, preset, overrides):
    theirs, twin = compress(tmp_path, family, preset, overrides)
    check_model(theirs, EngineSettings())
    assert worst_error(*start(theirs, "reference"), logits_of(twin), [1, 40], True) < 1e-4


@pytest.mark.parametrize(
    ("family", "preset", "overrides", "cause"),
    [
        ("qwen2", "MXFP4A16", {}, "float4 in the format mxfp4-pack-quantized"),
        ("qwen2", "W4A16", {"strategy": "tensor", "group_size": None}, "for each tensor"),
        ("qwen3_moe", "W4A16", {"actorder": "group"}, "can't go with experts"),
    ],
    ids=str,
)
def test_what_we_cannot_read_is_refused_by_its_config(tmp_path, family, preset, overrides, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        check_model(compress(tmp_path, family, preset, overrides)[0], EngineSettings())


def assert_reads_as(expected, folder, settings, tensors, expert=None):
    """The whole matrix, and a rank's part of it."""
    config = json.loads((save_tiny_model(folder) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    outputs, inputs = shape = tuple(expected.shape)
    half = range(inputs) if settings.get("desc_act") else range(inputs // 2, inputs)
    for rows, columns in (range(outputs), range(inputs)), (range(12, 50), half):
        part = Part("layer", shape, rows, columns, expert)
        matrix, order = read_matrix(Checkpoint(folder), part)
        assert matrix.dequantize().equal(expected[rows][:, columns if order is None else order])


def on_a_grid(bits, owners):
    """A `[64, inputs]` layer that these scales and zeros quantize exactly, even in float16."""
    shape = 64, int(owners.max()) + 1
    scales, zeros = 2.0 ** torch.randint(-9, -3, shape), torch.randint(1, 2**bits, shape).float()
    codes = torch.randint(2**bits, (64, len(owners)))
    return linear_of((codes - zeros[:, owners]) * scales[:, owners]), scales, zeros


@pytest.mark.parametrize("group", [32, 128, 256])
def test_what_autoawq_packed_is_read_back(tmp_path, group):
    packer = importlib.import_module("awq.modules.linear.gemm").WQLinear_GEMM
    linear, scales, zeros = on_a_grid(4, torch.arange(256) // group)
    packed = packer.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    assert_reads_as(linear.weight.data, tmp_path, settings, packed.state_dict(prefix="layer."))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("inputs", "group", "reordered"),
    [(256, 32, False), (256, 32, True), (256, 256, False), (320, 128, False), (192, 128, False)],
)
def test_what_autogptq_packed_is_read_back(tmp_path, bits, inputs, group, reordered):
    packer = pytest.importorskip("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    owners = (torch.randperm(inputs) if reordered else torch.arange(inputs)) // group
    linear, scales, zeros = on_a_grid(bits, owners)
    (packed := packer(bits, group, inputs, 64, False)).pack(linear, scales, zeros, owners.int())
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": reordered}
    assert_reads_as(linear.weight.data, tmp_path, settings, packed.state_dict(prefix="layer."))


def test_mxfp4_is_read_as_transformers_converts_it(tmp_path):
    blocks = torch.randint(256, (3, 64, 4, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 64, 4), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[1].T
    tensors = {"layer_blocks": blocks, "layer_scales": scales}
    assert_reads_as(expected, tmp_path, {"quant_method": "mxfp4"}, tensors, expert=(1, 3))
