"""How a batch's attention is divided among GPU programs.

A span is a run of one chunk's tokens. Under one KV head it has a query for each token and each head
of the group, and a program takes a tile of those queries, so that they share every load of KV.
A few decodes would leave most of a GPU idle, so each one's keys are also cut into splits.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from triton import next_power_of_2

from actors.config import UnsupportedModelError
from actors.kernels.interface import ForwardBatch

PREFILL_SPAN = 128  # tokens; a multiple of every tile's queries, so full spans give full tiles
MAX_HEAD_DIM = 512
MAX_REST = 64  # of a latent, past the lanes that hold its value
MIN_TILE = 16  # the shortest side that `tl.dot` takes
MIN_SPLIT = 128  # keys; fewer aren't worth a partial result
FEWEST_SPLITS, MOST_SPLITS = 4, 64  # even a full batch may hold one context far above the rest
BUSY_PROGRAMS = 1024  # several for each multiprocessor of the largest GPUs


class Tile(NamedTuple):
    """What a program holds at once, and how it is compiled."""

    queries: int
    keys: int
    lanes: int  # the head size, padded
    warps: int
    stages: int


def cut_spans(batch: ForwardBatch) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The spans of one token, and the longer ones.

    Each is `[spans, 4]`: the row of the block table, the first row, its position, and the count.
    """
    chunks = np.repeat(np.arange(len(batch.seq_lens)), np.diff(batch.query_start_loc))
    rows = np.flatnonzero(
        (np.arange(len(chunks)) - batch.query_start_loc[chunks]) % PREFILL_SPAN == 0
    )
    counts = np.diff(rows, append=len(chunks))
    spans = np.stack([batch.table_rows[chunks[rows]], rows, batch.positions[rows], counts], axis=1)
    return spans[counts == 1], spans[counts > 1]


def count_splits(programs: int, longest: int) -> int:
    """How many times to launch each of a step's decode `programs`.

    Only shapes decide, so a captured launch suits any lengths: the kernel sizes the splits, and
    those past the end of a short context return at once.
    """
    wanted = min(max(BUSY_PROGRAMS // programs, FEWEST_SPLITS), MOST_SPLITS)
    return min(wanted, -(-longest // MIN_SPLIT))


def choose_tile(span: int, head_dim: int, dtype: torch.dtype) -> Tile:
    """The tile for spans of up to `span` tokens.

    Every choice fits 99 KiB of shared memory, the least that a GPU since Ampere gives a program.
    """
    if head_dim > MAX_HEAD_DIM:
        raise UnsupportedModelError(
            f"the cuda kernels take head sizes up to {MAX_HEAD_DIM}, not {head_dim}: "
            "set engine.kernels to reference"
        )
    lanes = max(MIN_TILE, next_power_of_2(head_dim))
    if lanes > 256:
        wide = dtype == torch.float32
        queries = MIN_TILE if wide or span == 1 else 2 * MIN_TILE
        return Tile(queries, MIN_TILE, lanes, warps=8, stages=1 if wide else 2)
    if dtype == torch.float32:  # exact products can't use tensor cores, and need many registers
        return Tile(MIN_TILE, MIN_TILE, lanes, warps=4, stages=2)
    keys = 64 if lanes <= 128 else 32
    if span == 1:
        return Tile(MIN_TILE, keys, lanes, warps=4, stages=3)
    return Tile(2 * keys, keys, lanes, warps=8, stages=3)
