"""Starts the next decode step before this one's tokens have reached the host.

The guess is that the same requests go on. Their tokens are fed from the device, so it is busy while
the host reports, commits and plans. Only the forward pass runs early: penalties and grammars still
see every token. A row that turns out unwanted wrote only to a block that its request then held.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from actors.kernels.interface import Chunk, ForwardBatch
from actors.kernels.transfer import send_index


class Decoder(Protocol):
    def covers(self, chunks: Sequence[Chunk]) -> bool: ...

    def forward(self, batch: ForwardBatch, tokens: Tensor | None = None) -> Tensor:
        """`tokens` are on the device, and replace the batch's."""


class Lookahead:
    def __init__(self, decoder: Decoder, block_size: int) -> None:
        self._decoder, self._size = decoder, block_size
        self._guesses: dict[str, tuple[int, Chunk]] = {}  # by request, with their rows
        self._logits = torch.empty(0)

    def launch(self, chunks: Sequence[Chunk], tokens: Tensor) -> None:
        """Follow a step that only decodes. After any other, decodes do better to join a prefill."""
        if not self._decoder.covers(chunks):
            return
        rows = [row for row, chunk in enumerate(chunks) if self._may_follow(chunk)]
        if guesses := [_following(chunks[row]) for row in rows]:
            fed = tokens if len(rows) == len(chunks) else tokens[send_index(rows, tokens.device)]
            self._logits = self._decoder.forward(ForwardBatch.pack(guesses, self._size), fed)
            self._guesses = {guess.request_id: (row, guess) for row, guess in enumerate(guesses)}

    def logits(self, chunks: Sequence[Chunk], compute: Callable[[list[Chunk]], Tensor]) -> Tensor:
        """What `compute` would give for all the chunks. It gets those that weren't guessed."""
        rows, known = list(map(self._row, chunks)), self._logits
        guessed, self._guesses = len(self._guesses), {}
        if rows == list(range(guessed)):
            return known
        rest = [chunk for chunk, row in zip(chunks, rows, strict=True) if row is None]
        if len(rest) == len(chunks):
            return compute(rest)
        order, fresh = list[int](), guessed
        for chunk, row in zip(chunks, rows, strict=True):
            order += range(fresh, fresh := fresh + len(chunk.wanted)) if row is None else [row]
        both = torch.cat([known, compute(rest)]) if rest else known
        return both[send_index(order, both.device)]

    def _may_follow(self, chunk: Chunk) -> bool:
        return chunk.continues and chunk.stop < len(chunk.blocks) * self._size

    def _row(self, chunk: Chunk) -> int | None:
        row, guess = self._guesses.get(chunk.request_id, (None, None))
        # A request that was preempted in between has another table.
        return (
            row if guess and guess.blocks is chunk.blocks and guess.start == chunk.start else None
        )


def _following(chunk: Chunk) -> Chunk:
    stop = chunk.stop + 1
    return Chunk(chunk.request_id, range(stop), 0, chunk.stop, stop, chunk.blocks, chunk.sampling)
