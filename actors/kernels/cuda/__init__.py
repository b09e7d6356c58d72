"""The CUDA back end: Triton kernels around torch's matrix products.

With `TRITON_INTERPRET=1` set before Triton is imported, the same kernels run slowly on the CPU.
"""

import os
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import __version__, cdiv, next_power_of_2

from actors.config import UnsupportedModelError
from actors.kernels.cuda import rowwise
from actors.kernels.cuda.launches import CudaStep, attend, launch, multiply
from actors.kernels.cuda.tiles import MAX_HEAD_DIM, MAX_REST, cut_spans
from actors.kernels.interface import PLAIN, ForwardBatch, Variant
from actors.kernels.kv import head_size
from actors.kernels.reference import ReferenceKernels, TorchStep, TorchWeight
from actors.kernels.weights import Quantized, quantize

ROW_TILE = 1024  # elements that a program takes from a row which can be split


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
        arrays: tuple[NDArray[np.int64], ...] = batch.tokens, batch.slot_mapping, *cut_spans(batch)
        arrays += () if batch.visible is None else (batch.visible,)
        padded = [np.resize(array, array.size + array.size % 2) for array in arrays]
        parts = self.array(torch.from_numpy(np.concatenate(padded))).split(list(map(len, padded)))
        tokens, slots, decodes, prefills, *visible = (
            part[: array.size].view(array.shape) for part, array in zip(parts, arrays, strict=True)
        )
        tables, longest = self._tables(batch), int(batch.seq_lens.max())
        return CudaStep(
            batch, batch.feed(tokens), slots, tables, decodes, prefills, longest, *visible
        )

    def linear(self, x: Tensor, weight: TorchWeight) -> Tensor:
        matrix, bias = weight
        if not isinstance(matrix, Quantized):
            return super().linear(x, weight)
        by_row = matrix.format == "fp8" and matrix.scales.shape[1] == 1
        if not (self.multiplies_fp8 and by_row and not any(size % 16 for size in matrix.shape)):
            return multiply(x, weight, None)
        rows = quantize(x, "fp8")  # each by itself, so that no row depends on its batch
        left, right = (each.codes.view(torch.float8_e4m3fn) for each in (rows, matrix))
        scales = rows.scales, matrix.scales.float().view(1, -1)
        return torch._scaled_mm(left, right.T, *scales, bias, out_dtype=x.dtype)

    def grouped_linear(self, x: Tensor, experts: TorchWeight, ends: Tensor) -> Tensor:
        return multiply(x, experts, ends)

    def add_norm(self, residual: Tensor, x: Tensor | None, gain: Tensor, eps: float) -> Tensor:
        rows, width = residual.shape
        result = torch.empty_like(residual)
        lanes = next_power_of_2(width)
        launch(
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
        launch(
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
        launch(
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
        launch(
            rowwise.rope_store[rows, cdiv(all_heads, tile_heads)],
            (qkv, rotation, queries, pages[0], step.slot_mapping),
            HEADS=queries.shape[1],
            KV_HEADS=kv_heads,
            HEAD_DIM=head_dim,
            BLOCK_SIZE=block_size,
            STRIDE=pages.stride(0),
            TILE_HEADS=tile_heads,
            LANES=lanes,
        )
        return queries

    def store_latent(self, latents: Tensor, pages: Tensor, step: TorchStep) -> None:
        rows, dim = latents.shape
        launch(
            rowwise.store_latent[(rows,)],
            (latents, pages[0], step.slot_mapping),
            DIM=dim,
            BLOCK_SIZE=pages.shape[3],
            STRIDE=pages.stride(0),
            LANES=next_power_of_2(dim),
        )

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        step: TorchStep,
        scale: float,
        window: int | None,
        variant: Variant = PLAIN,
    ) -> Tensor:
        return attend(queries, pages, step, scale, window, variant, queries.shape[2])

    def attend_latent(
        self, queries: Tensor, pages: Tensor, step: TorchStep, scale: float, value_dim: int
    ) -> Tensor:
        if value_dim > MAX_HEAD_DIM or queries.shape[2] - value_dim > MAX_REST:
            return super().attend_latent(queries, pages, step, scale, value_dim)
        return attend(queries, pages, step, scale, None, PLAIN, value_dim)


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
