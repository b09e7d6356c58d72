"""Rewrites a float checkpoint in a quantized format, beside a float twin with the same values."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

GROUP = 16
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def words(codes, bits):
    """Packs the last dimension into int32s, the first code lowest."""
    codes = codes.long().unflatten(-1, (-1, 32 // bits))
    return (codes << bits * torch.arange(32 // bits)).sum(-1).to(torch.uint32).view(torch.int32)


def scaled(dtype, high, wide, key="weight_scale"):
    """With a scale for each block. A side of 0 is the whole."""

    def write(matrix):
        rows, columns = high or len(matrix), wide or matrix.shape[1]
        blocks = [[b.abs().max() for b in band.split(columns, 1)] for band in matrix.split(rows)]
        scales = torch.tensor(blocks) / (127 if dtype == torch.int8 else 448)
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        spread = spread[: len(matrix), : matrix.shape[1]]
        codes = ((matrix / spread).round() if dtype == torch.int8 else matrix / spread).to(dtype)
        stored = {"weight": codes, key: scales if high else scales.reshape(())}
        return stored | {"input_scale": torch.ones(())}, codes.float() * spread

    return write


def grouped(layout, bits, symmetric=False, reordered=False):
    def write(matrix):
        (outputs, inputs), top = matrix.shape, 2**bits - 1
        owners = (torch.randperm(inputs) if reordered else torch.arange(inputs)) // GROUP
        peaks = torch.stack(
            [matrix[:, owners == n].abs().amax(1) for n in range(inputs // GROUP)], 1
        )
        scales = (2 * peaks / top).half()
        zeros = top // 2 + 1 + torch.randint(-1, 2, scales.shape) * (not symmetric)
        codes = ((matrix / scales[:, owners]).round() + zeros[:, owners]).clamp(0, top)
        if layout == "awq":
            order = torch.arange(outputs).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
            stored = {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4)}
            stored["scales"] = scales.T
        elif layout.startswith("gptq"):
            stored = {"qweight": words(codes, bits).T, "scales": scales.T, "g_idx": owners.int()}
            stored["qzeros"] = words(zeros.T - int(layout == "gptq"), bits)
        else:
            stored = {"weight_packed": words(codes, bits), "weight_scale": scales}
            stored["weight_shape"] = torch.tensor(matrix.shape)
            stored |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
            stored |= {"weight_g_idx": owners.int()} if reordered else {}
        return stored, (codes - zeros[:, owners]) * scales[:, owners].float()

    return write


def mxfp4(matrices):
    """Of `[..., out, in]`: the blocks, the scales and the values."""
    blocks = matrices.unflatten(-1, (-1, 32))
    powers = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    sizes = (blocks.abs()[..., None] / 2 ** powers[..., None] - FP4).abs().argmin(-1)
    codes = sizes + 8 * (blocks < 0)
    stored = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte(), (powers[..., 0] + 127).byte()
    return *stored, (FP4[sizes] * blocks.sign() * 2**powers).flatten(-2)


def compressed(format, kind, bits, **more):
    weights = {"type": kind, "num_bits": bits} | more
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


FP8, PACKED = torch.float8_e4m3fn, compressed("pack-quantized", "int", 4)
FORMATS = {
    "fp8-tensor": ({"quant_method": "fp8"}, scaled(FP8, 0, 0)),
    "fp8-channel": (compressed("float-quantized", "float", 8), scaled(FP8, 1, 0)),
    "fp8-block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        scaled(FP8, 128, 128, "weight_scale_inv"),
    ),
    "w8a8": (compressed("int-quantized", "int", 8), scaled(torch.int8, 1, 0)),
    "w8a16": (compressed("pack-quantized", "int", 8), grouped("packed", 8, symmetric=True)),
    "w4a16": (PACKED, grouped("packed", 4, symmetric=True)),
    "w4a16-asymmetric": (PACKED, grouped("packed", 4)),
    "w4a16-reordered": (PACKED, grouped("packed", 4, reordered=True)),
    "awq": ({"quant_method": "awq", "bits": 4, "version": "gemm"}, grouped("awq", 4)),
    "gptq": ({"quant_method": "gptq", "bits": 4}, grouped("gptq", 4)),
    "gptq-reordered": ({"quant_method": "gptq", "bits": 4}, grouped("gptq", 4, reordered=True)),
    "gptq-8-v2": (
        {"quant_method": "gptq", "bits": 8, "checkpoint_format": "gptq_v2"},
        grouped("gptq_v2", 8),
    ),
}
# Sizes that every format can pack, and that leave a short last block of 128.
SIZES = {"hidden_size": 160, "intermediate_size": 288, "head_dim": 16}


def save_quantized(source, format, skip="$^"):
    """Returns the two folders. Layers whose names match `skip` stay in floats."""
    torch.manual_seed(0)
    settings, write = FORMATS[format]
    stored, twin = {}, load_file(source / "model.safetensors")
    for name, tensor in twin.items():
        if re.search(r"(_proj|\.w\d)\.weight$", name) and not re.search(skip, name):
            own, twin[name] = write(tensor.float())
            stored |= {name.removesuffix("weight") + key: each for key, each in own.items()}
        else:
            stored[name] = tensor
    folders = [source.with_name(f"{source.name}-{format}{end}") for end in ("", "-twin")]
    for folder, tensors in zip(folders, (stored, twin), strict=True):
        shutil.copytree(source, folder, dirs_exist_ok=True)
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (folders[0] / "config.json").write_text(json.dumps(config))
    return folders
