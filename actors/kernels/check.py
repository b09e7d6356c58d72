"""Compare a back end with the reference, so that a miscompiled kernel stops a replica's start."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from actors.config import UnsupportedModelError
from actors.kernels.interface import AnyKernels, Chunk, ForwardBatch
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
    reference = ReferenceKernels(kernels.device, kernels.dtype)
    results = (_exercise(each, shape, heads, stored) for each in (kernels, reference))
    for (name, actual), (_, expected) in zip(*results, strict=True):
        error = relative_error(kernels.tensor(actual), expected)
        rounded = shape.dtype if name == "attend" else kernels.dtype
        _require(kernels, name, error, max(TOLERANCES[kernels.dtype], TOLERANCES[rounded]))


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
        _require(kernels, "linear", error, 2 * TOLERANCES[kernels.dtype])


def _require(kernels: AnyKernels, name: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise UnsupportedModelError(
            f"{type(kernels).__name__}.{name} differs from the reference by {error:.2g} on "
            "this machine; `kernels: reference` is slower, but avoids it"
        )


def _exercise(
    kernels: AnyKernels, shape: PageShape, heads: int, stored: torch.dtype
) -> Iterator[tuple[str, Any]]:
    """Each kernel's name and result: for two prefills, then for a decode beside a chunk."""
    generator = torch.Generator().manual_seed(0)

    def noise(*size: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
        return torch.randn(size, generator=generator).to(dtype)

    def array(*size: int) -> Any:
        return kernels.array(noise(*size))

    kv_heads, block_size, head_dim = shape.kv_heads, shape.block_size, shape.head_dim
    blocks = 2 * -(-LENGTH // block_size)
    one_layer = PageShape(1, kv_heads, block_size, head_dim, shape.dtype)
    layer = allocate_pages(one_layer, blocks, kernels.device)[0]
    layer.view(torch.uint8).fill_(255)  # NaN in every type of float
    pages = kernels.array(layer)
    weight = kernels.pack(noise(VOCAB, HIDDEN, dtype=stored), noise(VOCAB, dtype=stored))
    tokens = list(range(VOCAB - LENGTH, VOCAB))
    for spans in [(0, LENGTH - 1), (0, 5)], [(LENGTH - 1, LENGTH), (5, 12)]:
        chunks = [
            Chunk("check", tokens, LENGTH, start, stop, range(first, blocks, 2), SamplingParams())
            for first, (start, stop) in enumerate(spans)
        ]
        batch = ForwardBatch.pack(chunks, block_size)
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
