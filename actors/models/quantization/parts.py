"""What the formats share: cutting a part out of packed codes and out of groups' scales."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from actors.config import UnsupportedModelError
from actors.kernels.weights import Matrix, Quantized, join_nibbles, split_nibbles
from actors.models.checkpoint import Checkpoint
from actors.models.schemes import code_and_group


class Part(NamedTuple):
    """Some outputs and inputs of a stored matrix."""

    name: str  # of its module
    shape: tuple[int, int]  # of the whole: (out, in)
    rows: range
    columns: range
    expert: tuple[int, int] | None = None  # its number, of how many that one tensor holds
    transposed: bool = False  # if it is stored in floats

    def floats(self, checkpoint: Checkpoint) -> Tensor:
        name = self.name if self.name in checkpoint else f"{self.name}.weight"
        step = -1 if self.transposed else 1
        matrix = self.read(checkpoint, name, self.shape[::step], (self.rows, self.columns)[::step])
        return matrix.T if self.transposed else matrix

    def bias(self, checkpoint: Checkpoint) -> Tensor:
        name = f"{self.name}_bias" if self.expert else f"{self.name}.bias"
        return self.read(checkpoint, name, self.shape[:1], [self.rows])

    def read(
        self, checkpoint: Checkpoint, name: str, shape: Sequence[int], part: Sequence[range]
    ) -> Tensor:
        if not self.expert:
            return checkpoint.read(name, *shape, part=part)
        number, count = self.expert
        return checkpoint.read(name, count, *shape, part=[range(number, number + 1), *part])[0]

    def raw(self, checkpoint: Checkpoint, name: str, *part: range) -> Tensor:
        if not self.expert:
            return checkpoint.raw(name, part)
        return checkpoint.raw(name, [range(self.expert[0], self.expert[0] + 1), *part])[0]

    def groups(self, size: int) -> tuple[range, Tensor]:
        """The stored groups that its columns touch, and which of them each of its own groups is.

        Its own are smaller if it cuts one, or if the last is short, so that all are equal.
        """
        start, stop = self.columns.start, self.columns.stop
        touched = range(start // size, -(-stop // size))
        own = stop - start if len(touched) == 1 else math.gcd(size, start, stop)
        return touched, torch.arange(start, stop, own) // size - touched.start


class Read(NamedTuple):
    matrix: Matrix
    order: Tensor | None = None  # of the inputs, if the matrix has them in another


def unpack(
    checkpoint: Checkpoint,
    name: str,
    bits: int,
    plain: range,
    packed: range,
    *,
    packed_first: bool = False,
    order: Sequence[int] = (),
) -> Tensor:
    """uint8 `[plain, packed]`, from int32s that hold several codes each, the first lowest."""
    per_word = 32 // bits
    words = range(packed.start // per_word, -(-packed.stop // per_word))
    stored = (
        checkpoint.raw(name, [words, plain]).T
        if packed_first
        else checkpoint.raw(name, [plain, words])
    )
    codes = stored.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    codes = (split_nibbles(codes) if bits == 4 else codes).view(len(plain), -1, per_word)
    codes = codes[:, :, order] if order else codes
    return codes.flatten(1).narrow(1, packed.start % per_word, len(packed))


def from_unsigned(codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None) -> Quantized:
    """Without `zeros`, they are in the middle of the codes' range."""
    scales = scales.contiguous()
    if bits == 8:
        shifted = None if zeros is None else (zeros ^ 128).view(torch.int8).contiguous()
        return Quantized("int8", (codes ^ 128).contiguous(), scales, shifted)
    if codes.shape[1] % 2:
        raise UnsupportedModelError("a layer with an odd number of inputs can't be in 4 bits")
    zeros = torch.full_like(scales, 8, dtype=torch.int8) if zeros is None else zeros.to(torch.int8)
    return Quantized("int4", join_nibbles(codes).contiguous(), scales, zeros.contiguous())


def group_size(checkpoint: Checkpoint, inputs: int, groups: int) -> int:
    """The last group may be short. A layer's own size can differ from the one that is stated."""
    stated = code_and_group(checkpoint.quantization)[1]
    if stated and -(-inputs // stated) == groups:
        return stated
    return inputs // groups if inputs % groups == 0 else 1 << (inputs // groups).bit_length()


def input_order(checkpoint: Checkpoint, name: str, part: Part, size: int) -> Tensor | None:
    """With activation ordering, a group's inputs lie anywhere. This order puts them together."""
    if name not in checkpoint:
        return None
    groups, plain = checkpoint.raw(name).long(), torch.arange(part.shape[1]) // size
    if groups.equal(plain):
        return None
    if len(part.columns) < part.shape[1]:
        problem = "its groups are scattered by activation ordering (desc_act)"
        raise UnsupportedModelError(f"{part.name} can't be split for tensor_parallel: {problem}")
    if not groups[order := groups.argsort(stable=True)].equal(plain):
        raise UnsupportedModelError(f"the groups in {name} are of different sizes")
    return order
