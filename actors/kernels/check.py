"""Compare a back end with the reference, so that a miscompiled kernel stops a replica's start."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actors.config import UnsupportedModelError
from actors.kernels.interface import AnyKernels, Chunk, ForwardBatch, Variant
from actors.kernels.reference import ReferenceKernels
from actors.kernels.weights import Matrix, floats_of
from actors.protocol import SamplingParams
from cache.pages import PageShape, allocate_pages

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# Two back ends may round a number to neighbouring codes of 8-bit KV.
TOLERANCES |= {torch.int8: 5e-2, torch.uint8: 0.15}
HIDDEN, VOCAB, LENGTH = 48, 70, 37


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of the largest expected value. NaN if either has one."""
    actual, expected = actual.float(), expected.to(actual.device).float()
    return float((actual - expected).abs().max() / expected.abs().max().clamp(min=1e-30))


def check_kernels(kernels: AnyKernels, shape: PageShape, heads: int, stored: torch.dtype) -> None:
    """Run every kernel at the model's attention shape, with weights of the `stored` type."""
    _compare(kernels, shape, partial(_exercise, shape=shape, heads=heads, stored=stored))


def check_variants(kernels: AnyKernels, shape: PageShape, heads: int) -> None:
    """Attention with all its options, over strided pages. A GPU compiles these separately."""
    _compare(kernels, shape, partial(_attend_variously, shape=shape, heads=heads, latent=False))


def check_latent(kernels: AnyKernels, shape: PageShape, heads: int) -> None:
    """For latents of `shape.head_dim`."""
    _compare(kernels, shape, partial(_attend_variously, shape=shape, heads=heads, latent=True))


def _compare(
    kernels: AnyKernels,
    shape: PageShape,
    exercise: Callable[[AnyKernels], Iterator[tuple[str, Any]]],
) -> None:
    reference = ReferenceKernels(kernels.device, kernels.dtype)
    for (name, actual), (_, expected) in zip(exercise(kernels), exercise(reference), strict=True):
        error = relative_error(kernels.tensor(actual), expected)
        rounded = shape.dtype if name.startswith("attend") else kernels.precision
        _require(kernels, name, error, max(TOLERANCES[kernels.precision], TOLERANCES[rounded]))


def check_product(kernels: AnyKernels, matrix: Matrix, *, grouped: bool) -> None:
    """With some of a model's own weights, for a lone row and for many."""
    weight, generator = kernels.pack(matrix), torch.Generator().manual_seed(0)
    floats = floats_of(matrix, torch.float32).cpu()
    for rows in 1, 40:
        x = torch.randn(rows, matrix.shape[1], generator=generator).to(kernels.dtype)
        if grouped:
            ends = kernels.array(torch.tensor([0, rows // 2, rows]))
            y = kernels.grouped_linear(kernels.array(x), kernels.pack_experts([weight] * 3), ends)
        else:
            y = kernels.linear(kernels.array(x), weight)
        error = relative_error(kernels.tensor(y), x.float() @ floats.T)
        _require(kernels, "linear", error, 2 * TOLERANCES[kernels.precision])


def _require(kernels: AnyKernels, name: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise UnsupportedModelError(
            f"{type(kernels).__name__}.{name} differs from the reference by {error:.2g} on "
            "this machine; `kernels: reference` is slower, but avoids it"
        )


def _poisoned(shape: PageShape, device: torch.device) -> Tensor:
    """One layer's pages for `_batches`."""
    layer = allocate_pages(replace(shape, layers=1), 2 * -(-LENGTH // shape.block_size), device)[0]
    layer.view(torch.uint8).fill_(255)  # NaN in every type of float
    return layer


def _batches(block_size: int) -> Iterator[ForwardBatch]:
    """Two prefills, and then a decode beside a chunk."""
    tokens = list(range(VOCAB - LENGTH, VOCAB))
    for spans in [(0, LENGTH - 1), (0, 5)], [(LENGTH - 1, LENGTH), (5, 12)]:
        chunks = [
            Chunk("check", tokens, LENGTH, *span, range(first, 2 * LENGTH, 2), SamplingParams())
            for first, span in enumerate(spans)
        ]
        yield ForwardBatch.pack(chunks, block_size)


def _attend_variously(
    kernels: AnyKernels, shape: PageShape, heads: int, latent: bool
) -> Iterator[tuple[str, Any]]:
    generator, dim = torch.Generator().manual_seed(0), shape.head_dim

    def array(*size: int, dtype: torch.dtype = kernels.dtype) -> Any:
        return kernels.array(torch.randn(size, generator=generator).to(dtype))

    # The layer has half of each block.
    layer = _poisoned(replace(shape, kv_heads=2 * shape.kv_heads), kernels.device)[:, 1]
    pages = kernels.pages(layer[:, None, :1] if latent else layer.unflatten(1, (2, -1)))
    sinks, bias = array(heads, dtype=torch.float32), array(heads, 7, dtype=torch.float32)
    for batch in _batches(shape.block_size):
        rows = len(batch.tokens)
        if latent:
            step, value_dim = kernels.prepare(batch), dim - dim // 9  # DeepSeek's proportions
            kernels.store_latent(array(rows, dim), pages, step)
            queries = array(rows, heads, dim)
            yield "attend_latent", kernels.attend_latent(queries, pages, step, dim**-0.5, value_dim)
        else:
            ends = batch.seq_lens.repeat(np.diff(batch.query_start_loc)) - 1
            step = kernels.prepare(replace(batch, visible=np.minimum(batch.positions | 3, ends)))
            qkv = array(rows, (heads + 2 * shape.kv_heads) * dim)
            queries, variant = (
                kernels.rope_store(qkv, None, pages, step),
                Variant(20, 2, sinks, bias),
            )
            yield "attend", kernels.attend(queries, pages, step, dim**-0.5, 9, variant)


def _exercise(
    kernels: AnyKernels, shape: PageShape, heads: int, stored: torch.dtype
) -> Iterator[tuple[str, Any]]:
    """Each kernel's name and result."""
    generator = torch.Generator().manual_seed(0)

    def noise(*size: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
        return torch.randn(size, generator=generator).to(dtype)

    def array(*size: int) -> Any:
        return kernels.array(noise(*size))

    kv_heads, head_dim = shape.kv_heads, shape.head_dim
    pages = kernels.array(_poisoned(shape, kernels.device))
    weight = kernels.pack(noise(VOCAB, HIDDEN, dtype=stored), noise(VOCAB, dtype=stored))
    for batch in _batches(shape.block_size):
        step, rows = kernels.prepare(batch), len(batch.tokens)
        yield "embed", kernels.embed(weight, step)
        yield "linear", kernels.linear(array(rows, HIDDEN), weight)
        for x in None, array(rows, HIDDEN):
            yield "add_norm", kernels.add_norm(array(rows, HIDDEN), x, array(HIDDEN), 1e-5)
        yield "swiglu", kernels.swiglu(array(rows, 2 * HIDDEN))
        qkv = array(rows, (heads + 2 * kv_heads) * head_dim)
        kernels.norm_heads(qkv, array(heads + kv_heads, head_dim), 1e-5)
        yield "norm_heads", qkv
        angles = noise(rows, head_dim // 2, dtype=torch.float32)
        rotation = kernels.array(torch.cat([angles.cos(), angles.sin()], dim=1))
        queries = kernels.rope_store(qkv, None if head_dim % 2 else rotation, pages, step)
        yield "rope_store", queries
        for window in None, 9:
            yield "attend", kernels.attend(queries, pages, step, head_dim**-0.5, window)
