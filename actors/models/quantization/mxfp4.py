"""gpt-oss's experts: blocks of 32 E2M1 floats, each with a power of two for its scale."""

import torch

from actors.kernels.weights import Quantized
from actors.models.checkpoint import Checkpoint
from actors.models.quantization.parts import Part, Read

BLOCK = 32


def read(checkpoint: Checkpoint, part: Part) -> Read:
    name, (outputs, inputs), columns = part.name, part.shape, part.columns
    experts = part.expert[1:] if part.expert else ()
    checkpoint.check_shape(f"{name}_blocks", *experts, outputs, inputs // BLOCK, BLOCK // 2)
    touched, groups = part.groups(BLOCK)
    codes = part.raw(checkpoint, f"{name}_blocks", part.rows, touched).flatten(1)
    codes = codes.narrow(1, columns.start % BLOCK // 2, len(columns) // 2).contiguous()
    powers = part.raw(checkpoint, f"{name}_scales", part.rows, touched)[:, groups]
    return Read(Quantized("fp4", codes, torch.exp2(powers - 127.0).bfloat16()))
