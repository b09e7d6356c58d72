"""The running requests as a runner keeps them between steps, each as its latest chunk."""

from collections.abc import Mapping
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
        for id, tokens, prompt_length, sampling, slot in plan.new:
            self.chunks[id] = chunk = Chunk(id, tokens, prompt_length, 0, 0, [], sampling)
            chunk.matcher, digest, weights = self.prepared.get(id, Prepared())
            chunk.lora_slot = None if slot is None else LoRASlot(slot, digest, weights)
        chunks = [self.chunks[each.id] for each in plan.scheduled]
        for chunk, each in zip(chunks, plan.scheduled, strict=True):
            _, chunk.start, chunk.stop, kept, blocks, chunk.scored, chunk.continues = each
            cast(list[int], chunk.blocks)[kept:] = blocks
            chunk.synced = min(chunk.synced, kept)
        return chunks

    def append(self, results: Mapping[str, RequestResult]) -> None:
        for id, result in results.items():
            if result.token is not None:
                cast(list[int], self.chunks[id].tokens).append(result.token)
