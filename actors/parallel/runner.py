"""A runner on each rank. Rank 0 tells the others of each plan and of each forward pass.

Sampling comes after the last collective and is rank 0's alone. So a step that fails there can be
repeated, in halves or with fewer tokens, as with one rank. A failure anywhere else is the end.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, distributed

from actors.adapters.lora import Weights
from actors.config import EngineSettings, ModelInfo
from actors.engine.plan import StepPlan, WriteBlocks
from actors.kernels.interface import Chunk
from actors.kernels.transfer import send
from actors.models.checkpoint import Checkpoint
from actors.parallel.copier import ShardedCopier
from actors.parallel.ranks import Leader, Rank
from actors.worker.forward import Fed
from actors.worker.loading import Parts, describe, load_parts
from actors.worker.model_runner import ModelRunner
from actors.worker.preprocessor import Prepared


def load_on_ranks(
    leader: Leader, folder: Path, settings: EngineSettings
) -> tuple[ModelRunner, ModelInfo]:
    """As `load`. It takes the place of any model that the ranks had."""
    checkpoint = Checkpoint(folder)
    with leader.together():
        leader.share(("load", folder, settings))
        parts = load_parts(checkpoint, settings, leader.shard)
    return describe(LeadingRunner(parts, leader), checkpoint, parts)


class RankRunner(ModelRunner):
    def __init__(self, parts: Parts, rank: Rank) -> None:
        model, kernels, pages, graphs, settings, layout = parts
        super().__init__(model, kernels, pages, settings.threads_per_rank, graphs, layout)
        self._rank = rank
        heads = model.kv_heads[1] if layout.is_plain else rank.shard.size
        self.copier = ShardedCopier(pages, rank.shard, heads)
        self.forward.adapters.own_part = self._own_part

    def _own_part(self, whole: Weights) -> Weights:
        """Only rank 0 has read the adapter, and so all ranks certainly have the same one."""
        own, device, dtype = {}, self._kernels.device, self._kernels.dtype
        for name, rank in self._rank.share({n: len(up) for n, (_, up) in whole.items()}).items():
            part = self._model.linears[name]
            shapes = (part.shape[1], rank), (rank, part.shape[0])
            empty = (torch.empty(shape, dtype=dtype, device=device) for shape in shapes)
            down, up = (send(matrix, device) for matrix in whole.get(name, empty))
            distributed.broadcast(down, 0)
            distributed.broadcast(up, 0)
            rows, columns = (slice(each.start, each.stop) for each in (part.rows, part.columns))
            own[name] = down[columns].clone(), up[:, rows].clone()
        return own


class LeadingRunner(RankRunner):
    _rank: Leader

    def apply(self, plan: StepPlan) -> tuple[list[Chunk], list[Callable[[], list[memoryview]]]]:
        operations = [
            each._replace(payloads=()) if isinstance(each, WriteBlocks) else each
            for each in plan.kv_operations
        ]
        with self._rank.together():
            prepared = {n.id: _outline(self.batch.prepared.get(n.id, Prepared())) for n in plan.new}
            self._rank.share(("follow_plan", replace(plan, kv_operations=operations), prepared))
            return super().apply(plan)

    def logits(self, chunks: Sequence[Chunk], fed: Fed | None = None) -> Tensor:
        if encode := getattr(self._model, "encode_images", None):  # alone, so that it may fail
            encode(chunks)
        with self._rank.together():
            tokens = {chunk.request_id: chunk.tokens[chunk.start : chunk.stop] for chunk in chunks}
            drafts = any(chunk.draft for chunk in chunks)
            self._rank.share(("follow_step", tokens, fed.chunks if fed else (), drafts))
            if fed:  # from device to device, so that no host waits for the step before
                distributed.broadcast(fed.tokens, 0)
            return super().logits(chunks, fed)

    def check_device(self) -> None:
        with self._rank.together():
            self._rank.share(("check_device",))
            super().check_device()


def _outline(prepared: Prepared) -> Prepared:
    return Prepared(digest=prepared.digest, images=[each.outline() for each in prepared.images])


class FollowingRunner(RankRunner):
    def follow_plan(self, plan: StepPlan, prepared: dict[str, Prepared]) -> None:
        self.batch.prepared = prepared
        self.apply(plan)

    def follow_step(
        self, tokens: Mapping[str, list[int]], places: Sequence[int], drafts: bool
    ) -> None:
        chunks, fed = [self.batch.chunks[id] for id in tokens], None
        for chunk in chunks:
            if chunk.draft and not drafts:  # The step failed, and is repeated without them.
                chunk.stop, chunk.draft = chunk.stop - len(chunk.draft), ()
            cast("list[int]", chunk.tokens)[chunk.start : chunk.stop] = tokens[chunk.request_id]
        if places:
            fed = Fed(places, torch.empty(len(places), dtype=torch.int64, device=self.pages.device))
            distributed.broadcast(fed.tokens, 0)
        self.logits(chunks, fed)
