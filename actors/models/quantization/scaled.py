"""A `weight` in FP8 or int8, with a scale for all of it, for each row, or for each block or group.

Scales of activations are not read: those stay floats, or are scaled row by row as they come.
"""

import torch

from actors.config import UnsupportedModelError
from actors.kernels.weights import Format, Quantized
from actors.models.checkpoint import Checkpoint
from actors.models.quantization.parts import Part, Read, group_size
from actors.models.schemes import block_size

_FORMATS: dict[torch.dtype, Format] = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}


def read(checkpoint: Checkpoint, part: Part) -> Read:
    name, (outputs, inputs) = f"{part.name}.weight", part.shape
    checkpoint.check_shape(name, outputs, inputs)
    codes = checkpoint.raw(name, [part.rows, part.columns])
    if codes.element_size() > 1 and checkpoint.quantization.get("format") == "dense":
        return Read(part.floats(checkpoint))  # saved with its scales, but not compressed
    if codes.dtype not in _FORMATS:
        raise UnsupportedModelError(f"{name} is quantized to {codes.dtype}")
    # Despite its name, the first is multiplied too.
    key = f"{name}_scale_inv" if f"{name}_scale_inv" in checkpoint else f"{name}_scale"
    high, wide = (*checkpoint.shape(key), 1, 1)[:2]
    block = block_size(checkpoint.quantization)
    height = 1 if high == outputs else outputs if high == 1 else block[0]
    width = group_size(checkpoint, inputs, wide) if high == outputs or wide == 1 else block[1]
    if (-(-outputs // height), -(-inputs // width)) != (high, wide):
        raise UnsupportedModelError(f"the shape of {key} fits neither rows, groups nor blocks")
    touched, groups = part.groups(width)
    rows = torch.arange(part.rows.start, part.rows.stop)[:, None] // height

    def spread(name: str) -> torch.Tensor:
        return checkpoint.raw(name).reshape(high, wide)[rows, groups + touched.start]

    scales, zeros = spread(key), None
    if scales.element_size() == 1:  # powers of two, as E8M0
        scales = torch.exp2(scales.view(torch.uint8) - 127.0)
    if codes.dtype == torch.int8 and f"{name}_zero_point" in checkpoint:
        zeros = spread(f"{name}_zero_point").to(torch.int8)
    return Read(Quantized(_FORMATS[codes.dtype], codes.view(torch.uint8), scales, zeros))
