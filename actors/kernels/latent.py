"""Latent attention in plain torch, in bounded memory and without waiting for the device.

A group is some decodes of similar lengths, or some rows of one chunk. It meets its context one
piece at a time, under a running softmax.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actors.kernels.interface import ForwardBatch
from actors.kernels.kv import decode, split_tiles
from actors.kernels.transfer import send

PIECE_TOKENS = 512
GROUP_DECODES = 16
GROUP_QUERIES = 2048  # rows times heads


def attend_latent(
    queries: Tensor, pages: Tensor, batch: ForwardBatch, scale: float, value_dim: int
) -> Tensor:
    """As `Kernels.attend_latent`, over token-major pages."""
    (_, heads, dim), block_size, device = queries.shape, pages.shape[3], queries.device
    parts = [part[:, 0, 0] for part in split_tiles(pages)]
    result = queries.new_empty(len(queries), heads, value_dim)
    for tables, members in _groups(batch, max(1, GROUP_QUERIES // heads)):
        seen = batch.last_seen[members]
        # Past its end a context repeats its last token, since later slots may hold NaN.
        places = np.minimum(np.arange(seen.max() + 1), seen.max(1, keepdims=True))
        table = batch.block_table[tables[:, None], places // block_size].astype(np.int64)
        rows, last, blocks, offsets = (
            send(torch.from_numpy(each), device)
            for each in (members, seen.repeat(heads, 1), table, places % block_size)
        )
        own = queries[rows].view(len(rows), -1, dim).float() * scale
        peak = own.new_full((*last.shape, 1), -1e30)
        total, mixed = torch.zeros_like(peak), own.new_zeros(*last.shape, value_dim)
        for start in range(0, places.shape[1], PIECE_TOKENS):
            piece = slice(start, start + PIECE_TOKENS)
            latents = decode(
                [part[blocks[:, piece], offsets[:, piece]] for part in parts], own.dtype
            )
            scores = own @ latents.mT
            if (stop := start + latents.shape[1]) > seen.min() + 1:
                hidden = torch.arange(start, stop, device=device) > last[..., None]
                scores.masked_fill_(hidden, -torch.inf)
            before, peak = peak, peak.maximum(scores.amax(2, keepdim=True))
            weights, fade = scores.sub_(peak).exp_(), (before - peak).exp()
            total = total * fade + weights.sum(2, keepdim=True)
            mixed.mul_(fade).baddbmm_(weights, latents[..., :value_dim])
        result[rows] = (mixed / total).view(*rows.shape, heads, value_dim).to(result.dtype)
    return result.flatten(1)


def _groups(
    batch: ForwardBatch, most_rows: int
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Rows of the block table, `[n]`, and the rows of the batch that read each, `[n, rows]`."""
    starts, tables = batch.query_start_loc, batch.table_rows
    decoding = np.diff(starts) == 1
    for chunk in np.flatnonzero(~decoding):
        for start in range(starts[chunk], starts[chunk + 1], most_rows):
            stop = min(start + most_rows, starts[chunk + 1])
            yield tables[[chunk]], np.arange(start, stop)[None]
    octaves = np.log2(batch.seq_lens.clip(64)).astype(int)  # so padding at most doubles the work
    for octave in np.unique(octaves[decoding]):
        alike = np.flatnonzero(decoding & (octaves == octave))
        for chunks in np.array_split(alike, -(-len(alike) // GROUP_DECODES)):
            yield tables[chunks], starts[chunks, None]
