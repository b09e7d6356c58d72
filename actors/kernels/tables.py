"""Keeps each running request's block table on the device, so that a step sends only the changes."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from actors.kernels.interface import Chunk, ForwardBatch, Resident
from actors.kernels.transfer import send


class BlockTables:
    """Given a `shape`, of requests by blocks, the tensor never moves. Otherwise it grows."""

    def __init__(
        self, block_size: int, device: torch.device, shape: tuple[int, int] | None = None
    ) -> None:
        self._block_size, self._device, self._grows = block_size, device, shape is None
        self._allocate(*shape or (0, 0))

    def pack(self, chunks: Sequence[Chunk]) -> ForwardBatch:
        """Raises each chunk's `synced`. A step that doesn't fit carries its own tables instead."""
        size, ids = self._block_size, {chunk.request_id for chunk in chunks}
        (rows, width), needed = self._mirror.shape, -(-max([c.stop for c in chunks]) // size)
        fits = len(ids) <= rows and needed <= width
        if len(ids) < len(chunks) or not (fits or self._grows):
            return ForwardBatch.pack(chunks, size)
        if not fits:
            self._allocate(max(rows, 2 * len(ids)), max(width, 2 * needed))
        if len(new := ids.difference(self._rows)) > len(self._free):
            self.forget(self._rows.keys() - ids)  # They are sent whole when they next run.
        for id in new:
            self._rows[id], self._held[id] = self._free.pop(), 0
        for chunk in chunks:
            if chunk.synced > self._held[chunk.request_id]:  # It was raised for another row.
                chunk.synced = self._held[chunk.request_id]
        if changed := [chunk for chunk in chunks if chunk.synced * size < chunk.stop]:
            self._update(changed)
        own = np.array([self._rows[chunk.request_id] for chunk in chunks], np.int64)
        return ForwardBatch.pack(chunks, size, Resident(self.tensor, self._mirror, own))

    def forget(self, request_ids: Iterable[str]) -> None:
        for id in request_ids:
            if self._held.pop(id, None) is not None:
                self._free.append(self._rows.pop(id))

    def _allocate(self, rows: int, width: int) -> None:
        self.tensor = torch.zeros(rows, width, dtype=torch.int32, device=self._device)
        self._mirror = np.zeros((rows, width), np.int32)
        self._rows, self._free = dict[str, int](), list(range(rows))
        self._held = dict[str, int]()  # how many blocks each request's row has

    def _update(self, chunks: Sequence[Chunk]) -> None:
        """Queued behind the steps that are under way, which so still read what they should."""
        cells, blocks = list[int](), list[int]()
        stops = [-(-chunk.stop // self._block_size) for chunk in chunks]
        for chunk, stop in zip(chunks, stops, strict=True):
            first = self._rows[chunk.request_id] * self._mirror.shape[1]
            cells += range(first + chunk.synced, first + stop)
            blocks += chunk.blocks[chunk.synced : stop]
        changes = np.array([cells, blocks], np.int64)
        self._mirror.put(*changes)
        sent = send(torch.from_numpy(changes), self._device)
        self.tensor.view(-1).index_copy_(0, sent[0], sent[1].int())
        for chunk, stop in zip(chunks, stops, strict=True):  # last, since a failed step is repeated
            chunk.synced = self._held[chunk.request_id] = stop
