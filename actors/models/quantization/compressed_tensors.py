"""compressed-tensors' `pack-quantized`: W4A16 and W8A16. Its other formats are `scaled`."""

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
    name, (outputs, inputs), rows = f"{part.name}.weight", part.shape, part.rows
    bits = 8 if checkpoint.shape(f"{name}_packed")[-1] == -(-inputs // 4) else 4
    checkpoint.check_shape(f"{name}_packed", outputs, -(-inputs * bits // 32))
    size = group_size(checkpoint, inputs, checkpoint.shape(f"{name}_scale")[-1])
    order, (touched, groups) = (
        input_order(checkpoint, f"{name}_g_idx", part, size),
        part.groups(size),
    )
    codes, zeros = unpack(checkpoint, f"{name}_packed", bits, rows, part.columns), None
    if f"{name}_zero_point" in checkpoint:
        zeros = unpack(checkpoint, f"{name}_zero_point", bits, touched, rows, packed_first=True)
        zeros = zeros.T[:, groups]
    scales = checkpoint.raw(f"{name}_scale", [rows, touched])[:, groups]
    return Read(
        from_unsigned(codes if order is None else codes[:, order], bits, scales, zeros), order
    )
