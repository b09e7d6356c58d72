"""AWQ's GEMM format: `[in, out / 8]` words, each with eight outputs in a shuffled order."""

from actors.models.checkpoint import Checkpoint
from actors.models.quantization.parts import Part, Read, from_unsigned, group_size, unpack

_PLACES = 0, 4, 1, 5, 2, 6, 3, 7  # of each output in its word


def read(checkpoint: Checkpoint, part: Part) -> Read:
    name, (outputs, inputs), rows = part.name, part.shape, part.rows
    checkpoint.check_shape(f"{name}.qweight", inputs, outputs // 8)
    touched, groups = part.groups(
        group_size(checkpoint, inputs, checkpoint.shape(f"{name}.scales")[0])
    )
    codes = unpack(checkpoint, f"{name}.qweight", 4, part.columns, rows, order=_PLACES)
    zeros = unpack(checkpoint, f"{name}.qzeros", 4, touched, rows, order=_PLACES)
    scales = checkpoint.raw(f"{name}.scales", [touched, rows])
    return Read(from_unsigned(codes.T, 4, scales[groups].T, zeros[groups].T))
