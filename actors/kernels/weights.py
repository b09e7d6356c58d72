"""A quantized matrix, in the one form that every checkpoint's format is read into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import torch
from torch import Tensor

Format: TypeAlias = Literal["int8", "fp8", "int4", "fp4"]  # The floats are E4M3 and E2M1.
FORMATS: tuple[Format, ...] = "int8", "fp8", "int4", "fp4"  # as the kernels number them
FP8_MOST = 448.0
_FP4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


@dataclass(frozen=True, slots=True)
class Quantized:
    """A weight is `(code - zero) * scale`. A row's inputs are cut into equal groups."""

    format: Format
    codes: Tensor  # uint8 [out, in]; or [out, in / 2], with the first of two in the low half
    scales: Tensor  # [out, groups], of any floating type
    zeros: Tensor | None = None  # int8, shaped as `scales`. An int4's code is 0 to 15.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (2 if self.format[-1] == "4" else 1)

    @property
    def group(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, codes=change(self.codes), scales=change(self.scales), zeros=zeros)

    def __getitem__(self, rows: Any) -> Self:
        return self.map(lambda tensor: tensor[rows])

    def dequantize(self) -> Tensor:
        """In float32."""
        if self.format[-1] == "8":
            values = self.codes.view(torch.int8 if self.format == "int8" else torch.float8_e4m3fn)
        else:
            values = split_nibbles(self.codes)
        if self.format == "fp4":
            values = torch.tensor(_FP4, device=values.device)[values.int()]
        groups: Tensor = values.float().unflatten(1, (-1, self.group))
        if self.zeros is not None:
            groups -= self.zeros[:, :, None]
        return groups.mul_(self.scales[:, :, None]).flatten(1)


Matrix: TypeAlias = Tensor | Quantized


def split_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def floats_of(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return (matrix.dequantize() if isinstance(matrix, Quantized) else matrix).to(dtype)


def kind_of(matrix: Matrix) -> tuple[object, ...]:
    """Equal for matrices that can be stacked."""
    if isinstance(matrix, Tensor):
        return ()
    return matrix.format, matrix.group, matrix.zeros is None


def stack_rows(matrices: Sequence[Any]) -> Matrix:
    if len(matrices) == 1:
        return matrices[0]  # type: ignore[no-any-return]
    if isinstance(first := matrices[0], Tensor):
        return torch.cat(list(matrices))
    return Quantized(
        first.format,
        torch.cat([each.codes for each in matrices]),
        torch.cat([each.scales for each in matrices]),
        None if first.zeros is None else torch.cat([each.zeros for each in matrices]),
    )


def quantize(matrix: Tensor, format: Format, peaks: Tensor | None = None) -> Quantized:
    """To 8 bits, with a scale for each row. `peaks` are the largest sizes in the whole rows."""
    most, stored = (127.0, torch.int8) if format == "int8" else (FP8_MOST, torch.float8_e4m3fn)
    scales = (row_peaks(matrix) if peaks is None else peaks).clamp(min=1e-30) / most
    codes, rows = matrix.new_empty(matrix.shape, dtype=stored), -(-(1 << 18) // matrix.shape[1])
    rows = rows if matrix.is_cpu else len(matrix)  # A few at a time keep the temporaries small.
    for target, source, scale in zip(
        *(t.split(rows) for t in (codes, matrix, scales)), strict=True
    ):
        scaled = (source / scale).clamp_(-most, most)
        target.copy_(scaled.round_() if format == "int8" else scaled)
    return Quantized(format, codes.view(torch.uint8), scales)


def row_peaks(matrix: Tensor) -> Tensor:
    """Float32 `[rows, 1]`."""
    return torch.maximum(matrix.amax(1, keepdim=True), -matrix.amin(1, keepdim=True)).float()
