"""Grammars' masks, computed on their tenants' threads. A step waits for them only so long.

A request whose mask is late gets no token from that step. It sits out until the mask is there,
and then computes its last position again.
"""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Protocol

from actors.kernels.interface import Chunk
from actors.worker.lanes import Lanes

# That a step waits: if its rows are all one tenant's grammars, and if it holds others up.
ALONE_SECONDS, SHARED_SECONDS = 0.1, 0.015


class Matcher(Protocol):
    error: str

    def allowed(self, output: Sequence[int]) -> bytes: ...


class Masks:
    """One request's."""

    def __init__(self, matcher: Matcher, tenant: str, lanes: Lanes) -> None:
        self.matcher, self.tenant, self._lanes = matcher, tenant, lanes
        self.late: Future[bytes] | None = None  # the mask that its last step went without
        self._position, self._mask = -1, Future[bytes]()

    def ask(self, chunk: Chunk) -> Future[bytes] | None:
        """None for a step that was planned on a token which a late mask kept from being drawn."""
        if chunk.stop != self._position:
            if self.late:
                return None
            work = partial(self._allowed, chunk.tokens[chunk.prompt_length :])
            self._position, self._mask = chunk.stop, self._lanes.submit(self.tenant, work)
        return self._mask

    def _allowed(self, output: Sequence[int]) -> bytes:
        try:
            return self.matcher.allowed(output)
        except BaseException as error:  # A panic in Rust is no `Exception`, and would end the loop.
            raise RuntimeError("the grammar's mask failed") from error


def ready_masks(chunks: Sequence[Chunk]) -> dict[int, bytes]:
    """By row, for chunks that sample. Any other row that has a grammar is marked as late."""
    asked = {row: mask for row, c in enumerate(chunks) if c.masks and (mask := c.masks.ask(c))}
    if not asked:
        return {}
    alone = len({chunk.masks and chunk.masks.tenant for chunk in chunks}) == 1
    done = wait(asked.values(), ALONE_SECONDS if alone else SHARED_SECONDS).done
    for row, mask in asked.items():
        chunks[row].masks.late = None if mask in done else mask
    return {row: mask.result() for row, mask in asked.items() if mask in done}
