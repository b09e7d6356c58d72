"""A Llama's layers in one compiled call, with the same kernels and so the same results.

From Python, a step is hundreds of short calls, each of which waits for the GIL afterwards. Here
it is a sequence of phases, each cut into tasks that the threads claim. No thread is counted on to
arrive, so it ends however many of them run.

Nor is one counted on to finish a short step's product. Each multiplies into a draft of its own,
and one that has waited too long for a partner does that piece too. The first to finish copies its
draft out. The other's inputs may have changed under it, but its draft is thrown away.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import prange

from actors.kernels.cpu.attention import NO_WINDOW, InPairs, Scoring, Tasks, attend
from actors.kernels.cpu.compiler import kernel, parallel_kernel
from actors.kernels.cpu.linear import PackedWeight, aligned, copy_part, multiply
from actors.kernels.cpu.pairs import split
from actors.kernels.cpu.rowwise import (
    Floats,
    Indices,
    Pages,
    add_norm,
    first_block,
    norm_heads,
    rope_store,
    swiglu,
)
from actors.kernels.cpu.teamwork import NEVER, borrowed, claim, increment, like, nanoseconds
from actors.kernels.cpu.tile import pointer
from actors.kernels.interface import Layer

NORM, QKV, STORE, ATTEND, SPLIT, OUT, MLP_NORM, GATE_UP, SWIGLU, DOWN = range(PHASES := 10)
LONG_STEP_ROWS = 48  # From here, finer tasks even out the threads for more than they cost.


CpuLayer = Layer[Floats, PackedWeight]


class Stack:
    """Every layer, up to the last one's attention: from there only some rows matter."""

    def __init__(self, layers: Sequence[CpuLayer], scale: float, eps: float) -> None:
        self._layers, self._numbers = layers, (scale, eps)
        first = layers[0]
        self._weights = _weights_of(first)
        self._gains = np.empty((0, 0), np.float32) if first.head_gains is None else first.head_gains
        self._addresses = np.zeros((len(layers), PHASES, 2), np.int64)
        for own, layer in zip(self._addresses, layers, strict=True):
            own[NORM, 0], own[MLP_NORM, 0] = (
                layer.attention_gain.ctypes.data,
                layer.mlp_gain.ctypes.data,
            )
            own[STORE, 0] = 0 if layer.head_gains is None else layer.head_gains.ctypes.data
            own[ATTEND, 0] = layer.window or NO_WINDOW
            for phase, weight in zip((QKV, OUT, GATE_UP, DOWN), _weights_of(layer), strict=True):
                own[phase] = weight.panels.ctypes.data, weight.bias.ctypes.data
        self._pages: Sequence[Pages] = ()

    @staticmethod
    def suits(layers: Sequence[CpuLayer]) -> bool:
        """Whether the weights have one type, and no padding."""
        weights = [each for layer in layers for each in _weights_of(layer)]
        return all((w.dtype, w.outputs) == (weights[0].dtype, len(w.bias)) for w in weights)

    def run(
        self,
        residual: Floats,
        rotation: Floats,
        pages: Sequence[Pages],
        slots: Indices,
        tasks: Tasks,
        in_pairs: InPairs,
        threads: int,
    ) -> Floats:
        """Returns the last attention's result. `residual` is updated in place."""
        if pages is not self._pages:
            self._pages, self._addresses[:, STORE, 1] = pages, [each.ctypes.data for each in pages]
        rows, hidden = residual.shape
        qkv, out, gate_up, down = (weight.panels for weight in self._weights)
        mixed, wide = self._weights[1].inputs, self._weights[3].inputs
        widths = hidden, self._weights[0].outputs, mixed, mixed, 2 * wide, wide
        normed, *others = (aligned((rows, width)) for width in widths)
        arrays = residual, np.zeros_like(residual), normed, *others, rotation, self._gains
        operands = map(self._weights[0].operand_for, (normed, others[2], others[4]))
        pieces = threads * (4 if rows >= LONG_STEP_ROWS and threads > 1 else 1)
        drafts = aligned((threads, rows * max(widths) * (pieces == threads > 1)))
        boards = np.zeros((PHASES * len(self._layers) - (DOWN - ATTEND), 2 * pieces + 1), np.int64)
        kv = *first_block(pages[0]), slots, *tasks
        given = *arrays, qkv, out, gate_up, down, *operands, drafts, *kv, self._addresses, boards
        if threads == 1:
            _work(given, *self._numbers, in_pairs, 0, 1)
        else:
            _work_together(given, *self._numbers, in_pairs, threads)
        return others[2]


def _weights_of(layer: CpuLayer) -> list[PackedWeight]:
    return [layer.qkv, layer.out, layer.gate_up, layer.down]


@kernel
def _work(
    given: Any, scale: float, eps: float, in_pairs: InPairs, thread: int, threads: int
) -> None:
    given = borrowed(given)
    residual, x, normed, qkv, queries, mixed, gate_up, gated, rotation, head_gains = given[:10]
    normed_in, mixed_in, gated_in, drafts = given[14:18]
    pages, stride, slots, bounds, tokens, tables, addresses, boards = given[18:]
    rows, pieces, heads = len(x), boards.shape[1] // 2, (len(x), -1, rotation.shape[1])
    took = NEVER
    for number in range(len(boards)):
        layer, phase = divmod(number, PHASES)
        at, own_pages = addresses[layer, phase], like(pages, addresses[layer, STORE, 1])
        board, first = pointer(boards, number * boards.shape[1]), thread * pieces // threads
        drafted = drafts.size > 0 and phase in (QKV, OUT, GATE_UP, DOWN)
        while True:
            piece = claim(board, pieces, first, took // 2 if drafted else NEVER)
            if piece < 0:
                break
            own = slice(rows * piece // pieces, rows * (piece + 1) // pieces)
            if phase in (NORM, MLP_NORM):
                add_norm(residual[own], x[own], like(x[0], at[0]), eps, normed[own])
                split(normed[own], normed_in[own])
            elif phase == STORE:
                norm_heads(qkv[own], like(head_gains, at[0]), eps)
                turned = queries.reshape(heads)[own]
                rope_store(qkv[own], rotation[own], own_pages, stride, slots[own], turned)
            elif phase == ATTEND:
                tasks, result = Tasks(bounds, tokens, tables), mixed.reshape(heads)
                scoring = Scoring(scale, at[0], np.int64(NO_WINDOW), 0.0, x[0][:0], x[:0])  # type: ignore[arg-type]
                asking = queries.reshape(heads)
                attend(asking, own_pages, stride, tasks, scoring, result, in_pairs, piece, pieces)
            elif phase == SPLIT:
                split(mixed[own], mixed_in[own])
            elif phase == SWIGLU:
                swiglu(gate_up[own], gated[own])
                split(gated[own], gated_in[own])
            else:
                source, panels, target = normed_in, given[10], qkv
                if phase == OUT:
                    source, panels, target = mixed_in, given[11], x
                elif phase == GATE_UP:
                    source, panels, target = normed_in, given[12], gate_up
                elif phase == DOWN:
                    source, panels, target = gated_in, given[13], x
                y = like(target, np.int64(drafts[thread].ctypes.data)) if drafted else target
                began = nanoseconds()
                multiply(source, like(panels, at[0]), like(target[0], at[1]), y, piece, pieces)
                took = nanoseconds() - began
                if increment(pointer(board, pieces + piece)):
                    continue
                if drafted:
                    copy_part(y, target, piece, pieces)
            increment(pointer(board, 2 * pieces))


@parallel_kernel
def _work_together(given: Any, scale: float, eps: float, in_pairs: InPairs, threads: int) -> None:
    for thread in prange(threads):
        _work(given, scale, eps, in_pairs, np.int64(thread), threads)  # type: ignore[arg-type]
