"""Builds layers from one rank's part of a checkpoint."""

import ctypes
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from actors.config import UnsupportedModelError
from actors.kernels.check import check_product
from actors.kernels.interface import AnyKernels
from actors.kernels.weights import (
    Format,
    Matrix,
    Quantized,
    kind_of,
    quantize,
    row_peaks,
    stack_rows,
)
from actors.models.checkpoint import Checkpoint
from actors.models.layers.experts import Experts
from actors.models.layers.linear import Linear, Product
from actors.models.quantization import is_stored, read_matrix
from actors.models.quantization.parts import Part, Read
from actors.models.shard import Shard

# How checkpoints name an expert's matrices, and the one or two tensors that hold all experts'.
_EACH = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
_ALL = ("experts.gate_up_proj", "experts.down_proj"), ("input_linear", "output_linear")
# Or glibc would keep the temporaries' memory, which lies between small things that stay.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: None)


class LayerLoader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: AnyKernels,
        shard: Shard | None = None,
        quantization: Format | None = None,
        max_model_len: int = 0,
        headless: bool = False,
    ) -> None:
        """With `quantization`, float matrices are quantized as they are read."""
        self.checkpoint, self.kernels, self.shard = checkpoint, kernels, shard or Shard()
        self.quantization = quantization
        self.headless = headless  # The model gives its last states in the place of logits.
        self.max_model_len = max_model_len or checkpoint.context_length or 0
        self.adaptable: dict[str, Part] = {}
        self._checked: set[tuple[object, ...]] = set()

    def part(
        self,
        name: str,
        outputs: int,
        inputs: int,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Part:
        return Part(name, (outputs, inputs), rows or range(outputs), columns or range(inputs))

    def linear(
        self, *parts: Part, biased: bool = False, adaptable: bool = True, exact: bool = False
    ) -> Linear:
        """An `exact` one, such as a router, is quantized only if the checkpoint's is."""
        reads, first = [self.read(part, exact=exact) for part in parts], parts[0]
        split = len(first.columns) < first.shape[1]
        biases = [self._bias(part) if biased else None for part in parts]
        orders = {() if order is None else tuple(order.tolist()) for _, order in reads}
        if len(orders) == len({kind_of(matrix) for matrix, _ in reads}) == 1:
            reads = [Read(stack_rows([matrix for matrix, _ in reads]), reads[0].order)]
            biases = [torch.cat([b for b in biases if b is not None]) if biased else None]
        products = [
            Product(
                self.pack(matrix, bias), None if order is None else order.to(self.kernels.device)
            )
            for (matrix, order), bias in zip(reads, biases, strict=True)
        ]
        stops = accumulate(len(part.rows) for part in parts)
        columns = {p.name: slice(n - len(p.rows), n) for p, n in zip(parts, stops, strict=True)}
        self.adaptable |= {part.name: part for part in parts if adaptable}
        return Linear(
            self.kernels, products, columns if adaptable else {}, self.shard if split else None
        )

    def has_experts(self, block: str) -> bool:
        names = [f"experts.0.{down}" for *_, down in _EACH] + [down for _, down in _ALL]
        return any(self._has(f"{block}.{name}") for name in names)

    def experts(
        self,
        block: str,
        shape: tuple[int, int, int],
        activation: Callable[[Any], Any] | None = None,
        *,
        biased: bool = False,
        transposed: bool = False,
        interleaved: bool = False,
        gated: bool = True,
    ) -> Experts:
        """`shape` is their count, the hidden size and their width. Flags are for stacked ones."""
        count, hidden, wide = shape
        own, packed = self.shard.features(wide), (list[Any](), list[Any]())
        each = next((names for names in _EACH if self._has(f"{block}.experts.0.{names[2]}")), None)
        stacked = next((names for names in _ALL if self._has(f"{block}.{names[1]}")), _ALL[0])
        if not gated:
            stacked = "experts.up_proj", stacked[1]
        up, widths = f"{block}.{stacked[0]}", wide * (1 + gated)
        if not each and up in self.checkpoint and hidden != widths:
            transposed = self.checkpoint.shape(up)[1] == hidden  # which the module may not be
        halves = [own, range(wide + own.start, wide + own.stop)][: 1 + gated]
        halves = [range(2 * own.start, 2 * own.stop)] if interleaved else halves
        for number in range(count):
            if each:
                *ups, down = (f"{block}.experts.{number}.{name}" for name in each)
                parts = [self.part(name, wide, hidden, own) for name in ups[not gated :]]
            else:
                down = f"{block}.{stacked[1]}"
                parts = [self.part(up, widths, hidden, rows) for rows in halves]
            parts.append(self.part(down, hidden, wide, columns=own))
            if not each:
                parts = [p._replace(expert=(number, count), transposed=transposed) for p in parts]
            for weights, group in zip(packed, (parts[:-1], parts[-1:]), strict=True):
                weights.append(self._expert(group, biased))
        kernels, numbers = self.kernels, torch.arange(count, device=self.kernels.device)
        for weights in packed:
            if len({kind for kind, _ in weights}) > 1:
                raise UnsupportedModelError(f"the experts of {block} are in different formats")
        gate_up, down = (kernels.pack_experts([each for _, each in weights]) for weights in packed)
        return Experts(kernels, self.shard, numbers, gate_up, down, activation or kernels.swiglu)

    def read(self, part: Part, *, exact: bool = False) -> Read:
        matrix, order = read_matrix(self.checkpoint, part)
        if isinstance(matrix, Tensor) and self.quantization and not exact:
            peaks = row_peaks(matrix)
            if (
                len(part.columns) < part.shape[1]
            ):  # so that any number of ranks has the same weights
                peaks = self.shard.largest(peaks.to(self.kernels.device)).to(matrix.device)
            matrix = quantize(matrix, self.quantization, peaks)
        return Read(matrix, order)

    def pack(self, matrix: Matrix, bias: Tensor | None = None, *, grouped: bool = False) -> Any:
        kind = *kind_of(matrix), grouped
        if (grouped or isinstance(matrix, Quantized)) and kind not in self._checked:
            self._checked.add(kind)
            check_product(self.kernels, matrix[:64], grouped=grouped)
        _trim_heap(0)
        return self.kernels.pack(matrix, bias)

    def _expert(self, parts: Sequence[Part], biased: bool) -> tuple[object, Any]:
        reads = [self.read(part) for part in parts]
        if any(order is not None for _, order in reads):
            problem = "experts with activation ordering (desc_act) are not supported"
            raise UnsupportedModelError(f"{parts[0].name}: {problem}")
        if len({kind_of(matrix) for matrix, _ in reads}) > 1:
            raise UnsupportedModelError(f"{parts[0].name} and its partner are in different formats")
        matrix = stack_rows([matrix for matrix, _ in reads])
        bias = torch.cat(list(map(self._bias, parts))) if biased else None
        kind = kind_of(matrix) if isinstance(matrix, Quantized) else matrix.dtype
        return kind, self.pack(matrix, bias, grouped=True)

    def _bias(self, part: Part) -> Tensor:
        """Of ranks whose results are summed, the first adds it."""
        return part.bias(self.checkpoint) * (part.columns.start == 0)

    def _has(self, name: str) -> bool:
        return name in self.checkpoint or is_stored(self.checkpoint, name)
