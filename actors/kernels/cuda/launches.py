"""Launches the kernels whose grids take some planning: attention and matrix products."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from actors.kernels.cuda import attention, matmul
from actors.kernels.cuda.tiles import (
    MIN_SPLIT,
    MIN_TILE,
    MOST_SPLITS,
    PREFILL_SPAN,
    choose_tile,
    count_splits,
)
from actors.kernels.interface import Variant
from actors.kernels.reference import TorchStep, TorchWeight
from actors.kernels.weights import FORMATS, Quantized

NO_WINDOW = 2**31 - 1


@dataclass(frozen=True, slots=True)
class CudaStep(TorchStep):
    """Adds the two results of `cut_spans`."""

    decodes: Tensor
    prefills: Tensor
    longest: int  # no context has more tokens
    visible: Tensor | None = None


def attend(
    queries: Tensor,
    pages: Tensor,
    step: TorchStep,
    scale: float,
    window: int | None,
    variant: Variant,
    value_dim: int,
) -> Tensor:
    assert isinstance(step, CudaStep)
    (rows, heads, head_dim), (_, halves, kv_heads, block_size, _) = queries.shape, pages.shape
    group, (chunk, softcap, sinks, bias) = heads // kv_heads, variant
    result = queries.new_empty(rows, heads, value_dim)
    # Decodes get a launch of their own: they would leave a prefill's tile nearly empty.
    for spans, span in (step.decodes, 1), (step.prefills, PREFILL_SPAN):
        if not len(spans):
            continue
        tile = choose_tile(span, value_dim, queries.dtype)
        tiles, rest = cdiv(span * group, tile.queries), head_dim - tile.lanes
        splits, target, log_sums = 1, result, None
        if span == 1:
            splits = count_splits(len(spans) * tiles * kv_heads, step.longest)
            log_sums = queries.new_empty(len(spans), heads, splits, dtype=torch.float32)
            target = log_sums.new_empty(*log_sums.shape, value_dim)
        launch(
            attention.attend[len(spans) * tiles, kv_heads, splits],
            (
                queries,
                pages[0],
                target,
                log_sums,
                spans,
                step.block_table,
                step.visible,
                sinks,
                bias,
            ),
            table_width=step.block_table.shape[1],
            window=min(window or NO_WINDOW, NO_WINDOW),
            chunk=min(chunk, NO_WINDOW) if chunk else None,
            distances=None if bias is None else bias.shape[1],
            scale=scale * math.log2(math.e),
            softcap=softcap * math.log2(math.e) if softcap else None,
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_DIM=head_dim,
            VALUE_DIM=value_dim,
            LATENT=halves == 1,
            BLOCK_SIZE=block_size,
            STRIDE=pages.stride(0),
            TILES=tiles,
            QUERIES=tile.queries,
            KEYS=tile.keys,
            LANES=tile.lanes,
            REST=max(MIN_TILE, next_power_of_2(rest)) if rest > 0 else 0,
            MIN_SPLIT=MIN_SPLIT,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if span == 1:
            launch(
                attention.merge[len(spans), heads],
                (target, log_sums, result, spans),
                splits=splits,
                HEADS=heads,
                HEAD_DIM=value_dim,
                MAX_SPLITS=MOST_SPLITS,
                LANES=tile.lanes,
                num_warps=tile.warps,
            )
    return result.flatten(1)


def multiply(x: Tensor, weight: TorchWeight, ends: Tensor | None) -> Tensor:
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
    launch(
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


def launch(kernel: Any, arrays: tuple[Tensor | None, ...], **options: float | None) -> None:
    # The kernels take only the pages' stride, so any other view would be misread.
    if not all(array is None or array.is_contiguous() for array in arrays):
        raise ValueError("the cuda kernels need contiguous arrays")
    with torch.cuda.device_of(arrays[0]):  # Triton uses the thread's device, not the arrays'
        kernel(*arrays, **options, enable_fp_fusion=True)  # off by default from Triton 3.10
