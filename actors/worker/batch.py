"""The running requests as a runner keeps them between steps, each as its latest chunk."""

from collections.abc import Mapping, Sequence
from typing import cast

from actors.adapters.lora import LoRASlot
from actors.engine.plan import RequestResult, StepPlan
from actors.kernels.interface import Chunk
from actors.worker.preprocessor import Prepared


class PersistentBatch:
    def __init__(self) -> None:
        self.chunks: dict[str, Chunk] = {}
        self.prepared: dict[str, Prepared] = {}  # which other threads add to

    def update(self, plan: StepPlan) -> list[Chunk]:
        """Apply what the plan changes, and return what it schedules."""
        for id in plan.finished:
            self.prepared.pop(id, None)
        for id in *plan.finished, *plan.preempted:
            self.chunks.pop(id, None)
        for id, tokens, prompt_length, sampling, slot, encoder_tokens, second_segment in plan.new:
            self.chunks[id] = chunk = Chunk(id, tokens, prompt_length, 0, 0, [], sampling)
            chunk.masks, digest, weights, chunk.images = self.prepared.get(id, Prepared())
            chunk.encoder_tokens, chunk.second_segment = encoder_tokens, second_segment
            chunk.lora_slot = None if slot is None else LoRASlot(slot, digest, weights)
        chunks = []
        for id, start, stop, kept, blocks, scored, windows, state_blocks, draft in plan.scheduled:
            chunks.append(chunk := self.chunks[id])
            chunk.start, chunk.stop, chunk.scored, chunk.draft = start, stop, scored, draft
            if blocks:
                cast("list[int]", chunk.blocks)[kept:] = blocks
                chunk.synced = min(chunk.synced, kept)
            if windows:
                _extend_windows(chunk, windows)
            chunk.state_blocks = state_blocks or chunk.state_blocks
            # In place of a token that is still in flight, or of those that another rank drew.
            if (unknown := stop - len(draft) - len(chunk.tokens)) > 0:
                cast("list[int]", chunk.tokens).extend([0] * unknown)
        return chunks

    def append(self, results: Mapping[str, RequestResult]) -> None:
        """Take the tokens of a step that no other has followed yet."""
        for id, result in results.items():
            if result.token is not None:
                chunk = self.chunks[id]
                cast(list[int], chunk.tokens).extend(
                    [*chunk.draft[: result.accepted], result.token]
                )


def _extend_windows(chunk: Chunk, changes: Mapping[int, Sequence[int]]) -> None:
    """What the window has passed stays in the tables, and is never read."""
    for index, blocks in changes.items():
        chunk.window_tables = chunk.window_tables or [[] for _ in blocks]
        for table, block in zip(chunk.window_tables, blocks, strict=True):
            table += [0] * (index + 1 - len(table))
            table[index] = block
