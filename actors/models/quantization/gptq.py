"""GPTQ in 4 or 8 bits: `[in / 8, out]` words, or `[in / 4, out]`."""

from actors.models.checkpoint import Checkpoint
from actors.models.quantization.parts import (
    Part,
    Read,
    from_unsigned,
    group_size,
    input_order,
    unpack,
)


def read(checkpoint: Checkpoint, part: Part) -> Read:
    name, (outputs, inputs), rows = part.name, part.shape, part.rows
    settings = checkpoint.quantization
    bits = 8 if checkpoint.shape(f"{name}.qweight")[0] == inputs // 4 else 4
    checkpoint.check_shape(f"{name}.qweight", inputs * bits // 32, outputs)
    size = group_size(checkpoint, inputs, checkpoint.shape(f"{name}.scales")[0])
    order, (touched, groups) = (
        input_order(checkpoint, f"{name}.g_idx", part, size),
        part.groups(size),
    )
    codes = unpack(checkpoint, f"{name}.qweight", bits, rows, part.columns, packed_first=True)
    zeros = unpack(checkpoint, f"{name}.qzeros", bits, touched, rows)
    if "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format")):
        zeros = (zeros + 1) & ((1 << bits) - 1)  # The first version stores one less.
    scales = checkpoint.raw(f"{name}.scales", [touched, rows])
    codes = codes if order is None else codes[:, order]
    return Read(from_unsigned(codes, bits, scales[groups].T, zeros[groups].T), order)
