"""The CUDA back end: Triton kernels around torch's matrix products.

With `TRITON_INTERPRET=1` set before Triton is imported, the same kernels run slowly on the CPU.
"""

import math
import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import __version__, cdiv, next_power_of_2

from actors.config import UnsupportedModelError
from actors.kernels.cuda import attention, matmul, rowwise
from actors.kernels.cuda.tiles import (
    MIN_SPLIT,
    MOST_SPLITS,
    PREFILL_SPAN,
    choose_tile,
    count_splits,
    cut_spans,
)
from actors.kernels.interface import ForwardBatch
from actors.kernels.kv import head_size
from actors.kernels.reference import ReferenceKernels, TorchStep, TorchWeight
from actors.kernels.weights import FORMATS, Quantized, quantize

ROW_TILE = 1024  # elements that a program takes from a row which can be split
NO_WINDOW = 2**31 - 1


@dataclass(frozen=True, slots=True)
class CudaStep(TorchStep):
    """Adds the two results of `cut_spans`."""

    decodes: Tensor
    prefills: Tensor
    longest: int  # no context has more tokens


class CudaKernels(ReferenceKernels):
    """Implements `Kernels`, which documents the methods.

    No method waits for the device. Kernels compile on first use for the model's shape, never for
    a batch's: a warm-up needs one chunk of a single token and one of several.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        _check_support(device, dtype)
        super().__init__(device, dtype)
        recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
        self.multiplies_fp8 = recent and dtype == torch.bfloat16

    def prepare(self, batch: ForwardBatch) -> CudaStep:
        # One transfer for all. Triton compiles again for a pointer that isn't a multiple of 16
        # bytes, so every array starts at an even element.
        arrays = batch.tokens, batch.slot_mapping, *cut_spans(batch)
        padded = [np.resize(array, array.size + array.size % 2) for array in arrays]
        parts = self.array(torch.from_numpy(np.concatenate(padded))).split(list(map(len, padded)))
        tokens, slots, decodes, prefills = (
            part[: array.size].view(array.shape) for part, array in zip(parts, arrays, strict=True)
        )
        tables, longest = self._tables(batch), int(batch.seq_lens.max())
        return CudaStep(batch, batch.feed(tokens), slots, tables, decodes, prefills, longest)

    def linear(self, x: Tensor, weight: TorchWeight) -> Tensor:
        matrix, bias = weight
        if not isinstance(matrix, Quantized):
            return super().linear(x, weight)
        by_row = matrix.format == "fp8" and matrix.scales.shape[1] == 1
        if not (self.multiplies_fp8 and by_row and not any(size % 16 for size in matrix.shape)):
            return _matmul(x, weight, None)
        rows = quantize(x, "fp8")  # each by itself, so that no row depends on its batch
        left, right = (each.codes.view(torch.float8_e4m3fn) for each in (rows, matrix))
        scales = rows.scales, matrix.scales.float().view(1, -1)
        return torch._scaled_mm(left, right.T, *scales, bias, out_dtype=x.dtype)

    def grouped_linear(self, x: Tensor, experts: TorchWeight, ends: Tensor) -> Tensor:
        return _matmul(x, experts, ends)

    def add_norm(self, residual: Tensor, x: Tensor | None, gain: Tensor, eps: float) -> Tensor:
        rows, width = residual.shape
        result = torch.empty_like(residual)
        lanes = next_power_of_2(width)
        _launch(
            rowwise.add_norm[(rows,)],
            (residual, x, gain, result),
            eps=float(eps),
            WIDTH=width,
            LANES=lanes,
            num_warps=_warps(lanes),
        )
        return result

    def norm_heads(self, qkv: Tensor, gains: Tensor, eps: float) -> None:
        heads, head_dim = gains.shape
        tile_heads, lanes = _head_tile(heads, head_dim)
        _launch(
            rowwise.norm_heads[len(qkv), cdiv(heads, tile_heads)],
            (qkv, gains),
            eps=float(eps),
            WIDTH=qkv.shape[1],
            NORMED_HEADS=heads,
            HEAD_DIM=head_dim,
            TILE_HEADS=tile_heads,
            LANES=lanes,
            num_warps=_warps(tile_heads * lanes),
        )

    def swiglu(self, gate_up: Tensor) -> Tensor:
        rows, width = len(gate_up), gate_up.shape[1] // 2
        result = gate_up.new_empty(rows, width)
        _launch(
            rowwise.swiglu[rows, cdiv(width, ROW_TILE)],
            (gate_up, result),
            WIDTH=width,
            LANES=ROW_TILE,
        )
        return result

    def rope_store(
        self, qkv: Tensor, rotation: Tensor | None, pages: Tensor, step: TorchStep
    ) -> Tensor:
        (kv_heads, block_size), head_dim = pages.shape[2:4], head_size(pages.shape, pages.itemsize)
        rows, all_heads = len(qkv), qkv.shape[1] // head_dim
        queries = qkv.new_empty(rows, all_heads - 2 * kv_heads, head_dim)
        tile_heads, lanes = _head_tile(all_heads, head_dim)
        _launch(
            rowwise.rope_store[rows, cdiv(all_heads, tile_heads)],
            (qkv, rotation, queries, pages, step.slot_mapping),
            HEADS=queries.shape[1],
            KV_HEADS=kv_heads,
            HEAD_DIM=head_dim,
            BLOCK_SIZE=block_size,
            TILE_HEADS=tile_heads,
            LANES=lanes,
        )
        return queries

    def attend(
        self, queries: Tensor, pages: Tensor, step: TorchStep, scale: float, window: int | None
    ) -> Tensor:
        assert isinstance(step, CudaStep)
        _, _, kv_heads, block_size, _ = pages.shape
        (_, heads, head_dim), table_width = queries.shape, step.block_table.shape[1]
        group = heads // kv_heads
        result = torch.empty_like(queries)
        # Decodes get a launch of their own: they would leave a prefill's tile nearly empty.
        for spans, span in (step.decodes, 1), (step.prefills, PREFILL_SPAN):
            if not len(spans):
                continue
            tile = choose_tile(span, head_dim, queries.dtype)
            tiles = cdiv(span * group, tile.queries)
            splits, target, log_sums = 1, result, None
            if span == 1:
                splits = count_splits(len(spans) * tiles * kv_heads, step.longest)
                log_sums = queries.new_empty(len(spans), heads, splits, dtype=torch.float32)
                target = log_sums.new_empty(*log_sums.shape, head_dim)
            _launch(
                attention.attend[len(spans) * tiles, kv_heads, splits],
                (queries, pages, target, log_sums, spans, step.block_table),
                table_width=table_width,
                window=min(window or NO_WINDOW, NO_WINDOW),
                scale=scale * math.log2(math.e),
                KV_HEADS=kv_heads,
                GROUP=group,
                HEAD_DIM=head_dim,
                BLOCK_SIZE=block_size,
                TILES=tiles,
                QUERIES=tile.queries,
                KEYS=tile.keys,
                LANES=tile.lanes,
                MIN_SPLIT=MIN_SPLIT,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
            if span == 1:
                _launch(
                    attention.merge[len(spans), heads],
                    (target, log_sums, result, spans),
                    splits=splits,
                    HEADS=heads,
                    HEAD_DIM=head_dim,
                    MAX_SPLITS=MOST_SPLITS,
                    LANES=tile.lanes,
                )
        return result.flatten(1)


def _matmul(x: Tensor, weight: TorchWeight, ends: Tensor | None) -> Tensor:
    (matrix, bias), (rows, inputs), experts = weight, x.shape, 1 if ends is None else len(ends)
    stored: tuple[Any, ...] = matrix, None, None
    group, format, outputs = inputs, -1, matrix.shape[0] // experts
    if isinstance(matrix, Quantized):
        stored = matrix.codes, matrix.scales, matrix.zeros
        group, format = matrix.group, FORMATS.index(matrix.format)
    # With few rows, narrow tiles give enough programs to keep the memory busy.
    high, wide, deep = (16, 32, 128) if rows <= 16 * experts else (64, 128, 64)
    if x.dtype == torch.float32:  # Exact products can't use tensor cores, and need many registers.
        high, wide, deep = 16, 32, 32
    if group < inputs and group % 32 == 0:
        deep = math.gcd(deep, group)
    result = x.new_empty(rows, outputs)
    _launch(
        matmul.matmul[cdiv(rows, high) + min(rows, experts) - 1, cdiv(outputs, wide)],
        (x, *stored, bias, ends, result),
        rows=rows,
        OUT=outputs,
        IN=inputs,
        GROUP=group,
        FORMAT=format,
        EXPERTS=experts,
        EXPERT_LANES=next_power_of_2(experts),
        M=high,
        N=wide,
        K=deep,
        num_stages=3,
    )
    return result


def _launch(kernel: Any, arrays: tuple[Tensor | None, ...], **options: float) -> None:
    # The kernels take no strides, so a view would be read, or written, at the wrong addresses.
    if not all(array is None or array.is_contiguous() for array in arrays):
        raise ValueError("the cuda kernels need contiguous arrays")
    with torch.cuda.device_of(arrays[0]):  # Triton uses the thread's device, not the arrays'
        kernel(*arrays, **options, enable_fp_fusion=True)  # off by default from Triton 3.10


def _head_tile(heads: int, head_dim: int) -> tuple[int, int]:
    """How many of a row's heads one program takes, and the padded head size."""
    lanes = next_power_of_2(head_dim)
    return min(next_power_of_2(heads), cdiv(ROW_TILE, lanes)), lanes


def _warps(elements: int) -> int:
    """Few enough that no two warps hold the same element, which would race when it is updated."""
    return min(max(elements // 256, 1), 8)


@cache
def _mend_interpreter() -> None:
    """Triton 3.6's takes `int` of an array for a loop's bound, which NumPy refuses from 2.4."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def mended(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    if __version__.startswith("3.6."):
        interpreter._patch_lang_tensor = mended


def _check_support(device: torch.device, dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise UnsupportedModelError(f"the cuda kernels can't compute in {dtype}")
    if os.environ.get("TRITON_INTERPRET") == "1":
        if dtype == torch.bfloat16:
            raise UnsupportedModelError("TRITON_INTERPRET=1 gives wrong results in bfloat16")
        _mend_interpreter()
    elif device.type != "cuda":
        raise UnsupportedModelError(f"the cuda kernels need a CUDA device, not {device}")
    elif not torch.cuda.is_available():
        raise UnsupportedModelError("the cuda kernels need a CUDA device, and torch finds none")
    elif torch.cuda.get_device_capability(device) < (8, 0):
        raise UnsupportedModelError(
            "the cuda kernels need compute capability 8.0 or later: set engine.kernels to reference"
        )
