"""Verifies a step's drafts, a position at a time, from the logits of its one forward pass.

Each position is sampled as a step without drafts would sample it, and the next only if the draw
equals the draft. So penalties and grammars see nothing but accepted tokens, and never roll back.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from actors.engine.plan import RequestResult, StepResult
from actors.kernels.interface import Chunk
from actors.worker.logits_processors import take_rows
from actors.worker.masks import in_time, patience

logger = logging.getLogger("ray.serve")

# From the chunks' wanted logits. It waits, and adds each drawn token to its chunk's.
Draw = Callable[[Tensor, Sequence[Chunk]], StepResult]


def verify(logits: Tensor, chunks: Sequence[Chunk], draw: Draw) -> StepResult:
    """If it raises, no chunk has more tokens than it had."""
    rows, draft_rows, row = list[int](), dict[str, int](), 0
    for chunk in chunks:
        first, row = row, row + len(chunk.wanted)
        rows += range(first, row - len(chunk.draft))
        draft_rows[chunk.request_id] = row - len(chunk.draft)
    plain = [replace(c, stop=c.stop - len(c.draft), draft=()) if c.draft else c for c in chunks]
    drawn = draw(take_rows(logits, rows), plain)
    results, deadline, depth = dict(drawn.results), time.monotonic() + patience(chunks), 0
    while True:
        right = [chunk for chunk in chunks if _is_right(chunk, depth, results[chunk.request_id])]
        if not (chunks := in_time(right, deadline - time.monotonic())):
            break
        try:
            own = take_rows(logits, [draft_rows[chunk.request_id] + depth for chunk in chunks])
            drawn = draw(own, [replace(c, stop=len(c.tokens), draft=()) for c in chunks])
        except Exception:  # What was drawn stands. The next step meets the error, and isolates it.
            logger.debug("Verifying drafts failed.", exc_info=True)
            break
        depth += 1
        for id, new in drawn.results.items():
            logprobs = [*results[id].logprobs, *new.logprobs]
            results[id] = new._replace(logprobs=logprobs or (), accepted=depth)
    return StepResult(results, seconds=drawn.seconds)


def _is_right(chunk: Chunk, depth: int, result: RequestResult) -> bool:
    sound = not (result.error or result.late_mask)
    return sound and depth < len(chunk.draft) and chunk.draft[depth] == result.token
