"""Grammars' masks, computed on their tenants' threads. A step waits for them only so long.

A request whose mask is late gets no token from that step. It sits out until the mask is there,
and then computes its last position again.
"""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Protocol

from actors.engine.plan import StepResult
from actors.kernels.interface import Chunk
from actors.worker.lanes import Lanes

# That a step waits: if its rows are all one tenant's grammars, and if it holds others up.
ALONE_SECONDS, SHARED_SECONDS = 0.1, 0.015
FORCED_SECONDS = 0.002  # that it waits to hear what the grammars force next


class Matcher(Protocol):
    error: str

    def allowed(self, output: Sequence[int]) -> bytes: ...

    def forced(self) -> Sequence[int]: ...


class Masks:
    """One request's."""

    def __init__(self, matcher: Matcher, tenant: str, lanes: Lanes, drafts: bool = False) -> None:
        self.matcher, self.tenant, self._lanes = matcher, tenant, lanes
        self.drafts = drafts  # whether to find what is `forced` from each mask's position on
        self.forced: Sequence[int] = ()
        self.late: Future[bytes] | None = None  # the mask that its last step went without
        self._position, self._mask = -1, Future[bytes]()

    def ask(self, chunk: Chunk) -> Future[bytes] | None:
        """None for a step that was planned on a token which a late mask kept from being drawn."""
        if len(chunk.tokens) != self._position:
            if self.late:
                return None
            work = partial(self._allowed, chunk.tokens[chunk.prompt_length :])
            self._position, self._mask = len(chunk.tokens), self._lanes.submit(self.tenant, work)
        return self._mask

    def _allowed(self, output: Sequence[int]) -> bytes:
        try:
            mask = self.matcher.allowed(output)
            self.forced = self.matcher.forced() if self.drafts else ()
        except BaseException as error:  # A panic in Rust is no `Exception`, and would end the loop.
            raise RuntimeError("the grammar's mask failed") from error
        return mask


def patience(chunks: Sequence[Chunk]) -> float:
    alone = len({chunk.masks and chunk.masks.tenant for chunk in chunks}) == 1
    return ALONE_SECONDS if alone else SHARED_SECONDS


def in_time(chunks: Sequence[Chunk], seconds: float) -> list[Chunk]:
    """Those whose next token can be drawn by then. The rest aren't late: no step needs it yet."""
    asked = {c.request_id: mask for c in chunks if c.masks and (mask := c.masks.ask(c))}
    done = wait(asked.values(), max(0, seconds)).done if asked else set()
    return [
        chunk
        for chunk in chunks
        if not chunk.masks
        or (asked.get(chunk.request_id) in done and not chunk.masks.matcher.error)
    ]


def with_forced(step: StepResult, chunks: Sequence[Chunk]) -> StepResult:
    """Start on the masks that follow a step's tokens, and add what those force to its results."""
    results, drew = dict(step.results), []
    for chunk in chunks:
        own = results[chunk.request_id]
        if own.token is not None and not (own.error or own.late_mask):
            drew.append(chunk)
    for chunk in in_time(drew, FORCED_SECONDS):
        results[chunk.request_id] = results[chunk.request_id]._replace(forced=chunk.masks.forced)
    return step._replace(results=results)


def ready_masks(chunks: Sequence[Chunk]) -> dict[int, bytes]:
    """By row, for chunks that sample. Any other row that has a grammar is marked as late."""
    asked = {row: mask for row, c in enumerate(chunks) if c.masks and (mask := c.masks.ask(c))}
    if not asked:
        return {}
    done = wait(asked.values(), patience(chunks)).done
    for row, mask in asked.items():
        chunks[row].masks.late = None if mask in done else mask
    return {row: mask.result() for row, mask in asked.items() if mask in done}
