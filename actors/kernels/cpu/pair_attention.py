"""Attention's two products in bfloat16, for blocks of `SIDE` tokens.

The pages aren't laid out as `pairs` wants, so a panel at a time is copied into that form. That
takes less than widening it would. `attention` documents the arguments.
"""

from typing import Any

import numpy as np

from actors.kernels.cpu.avx512_bf16 import DEPTH, LINE, SIDE, STEP
from actors.kernels.cpu.compiler import kernel
from actors.kernels.cpu.kv import as_floats
from actors.kernels.cpu.pairs import interleave, multiply_panel, prepare, split_step
from actors.kernels.cpu.tile import fetch, pointer


@kernel
def scratch_for(rows: int, span: int, head_dim: int) -> Any:
    """The left operand, the right, a result, and zeros. All start lines of the cache."""
    left, right = rows * (max(span, head_dim) + DEPTH), span * head_dim
    memory = np.empty(left + right + 2 * rows * head_dim + 2 * DEPTH + head_dim + LINE, np.int16)
    memory = memory[-np.int64(memory.ctypes.data) // 2 % LINE :]
    zeros = memory[left + right + 2 * rows * head_dim :]
    zeros[:] = 0
    return memory, memory[left:], memory[left + right :], zeros


@kernel
def _left_operand(x: Any, rows: int, depth: int, memory: Any) -> Any:
    stride = (-(-depth // DEPTH) + 1) * DEPTH
    for row in range(rows):
        for at in range(0, depth, DEPTH):
            source, target = pointer(x[0], row * x[1] + at), pointer(memory, row * stride + at)
            split_step(source, depth - at, target, 1)
    return pointer(memory, 0), stride


@kernel
def score(scores: Any, queries: Any, rows: int, keys: Any, head_dim: int, scratch: Any) -> None:
    """It also prepares for `mix`, and fetches the values."""
    (pages, at, count), steps, right = keys, head_dim // DEPTH, scratch[1]
    a, zeros = _left_operand(queries, rows, head_dim, scratch[0]), pointer(scratch[3], 0)
    for block in range(count + count % 2):
        page = pointer(pages, at[min(block, count - 1)])
        near, far = pointer(pages, at[block + 2]), pointer(pages, at[count + block])
        panel = pointer(right, block // 2 * steps * STEP + block % 2 * STEP // 2)
        for pair in range(head_dim // 2):
            fetch(pointer(near, pair * LINE))
            fetch(pointer(far, pair * LINE))
            even = pointer(page, pair * 2 * SIDE)
            target = pointer(panel, pair // SIDE * STEP + pair % SIDE * DEPTH)
            interleave(even, pointer(even, SIDE), target)
    prepare(rows)
    for block in range(0, count, 2):
        panel, y = pointer(right, block // 2 * steps * STEP), pointer(scores[0], block * SIDE)
        multiply_panel(a, rows, steps, 1, panel, as_floats(zeros), (y, scores[1]), (zeros, 0))


@kernel
def mix(
    sums: Any,
    weights: Any,
    rows: int,
    values: Any,
    head_dim: int,
    first: int,
    used: int,
    scratch: Any,
) -> None:
    """Only the values `first:used` are read, as the others may hold NaN."""
    (pages, at, _), steps, right = values, -(-used // DEPTH), scratch[1]
    a, zeros = _left_operand(weights, rows, used, scratch[0]), pointer(scratch[3], 0)
    result = as_floats(pointer(scratch[2], 0))
    for token in range(0, steps * DEPTH, 2):
        even = odd = zeros
        if first <= token < used:
            even = pointer(pages, at[token // SIDE] + token % SIDE * head_dim)
            odd = pointer(even, head_dim) if token + 1 < used else zeros
        row = pointer(right, token // DEPTH * STEP + token % DEPTH // 2 * DEPTH)
        for column in range(0, head_dim, 2 * SIDE):
            target = pointer(row, column // (2 * SIDE) * steps * STEP)
            interleave(pointer(even, column), pointer(odd, column), target)
            second = column + SIDE
            interleave(pointer(even, second), pointer(odd, second), pointer(target, STEP // 2))
    for column in range(0, head_dim, 2 * SIDE):
        panel, y = pointer(right, column // (2 * SIDE) * steps * STEP), pointer(result, column)
        multiply_panel(a, rows, steps, 1, panel, as_floats(zeros), (y, head_dim), (zeros, 0))
    for row in range(rows):
        own, added = pointer(sums[0], row * sums[1]), pointer(result, row * head_dim)
        for i in range(head_dim):
            own[i] += added[i]
