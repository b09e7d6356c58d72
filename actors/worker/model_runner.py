"""Runs a step's plan on the model."""

import threading
from collections.abc import Sequence

import torch

from actors.adapters.lora import DeviceAdapters
from actors.engine.plan import Chunk, StepPlan, StepResult
from actors.kernels.interface import AnyKernels, ForwardBatch
from actors.kernels.transfer import receive
from actors.models.interface import Model
from actors.worker.logprobs import LogprobReader
from actors.worker.lookahead import Decoder, Lookahead
from actors.worker.sampling import sample
from actors.worker.shifting import shift_kv
from cache.pages import memory_errors


class ModelRunner:
    """Implements `Runner`, and owns the KV pages. Call it from one thread at a time.

    Token ids and block numbers are trusted to be in range.
    """

    def __init__(
        self,
        model: Model,
        kernels: AnyKernels,
        pages: torch.Tensor,
        threads: int,
        graphs: Decoder | None = None,
    ) -> None:
        self.pages = pages  # as `cache.pages.allocate_pages` describes
        self._model = model
        self._graphs = graphs
        self._ahead = Lookahead(graphs, pages.shape[-2]) if graphs else None
        self._kernels = kernels
        self._layers = [kernels.array(layer) for layer in pages]
        self._adapters = DeviceAdapters(kernels.device)
        self._threads = threads
        self._caller: threading.Thread | None = None

    @torch.inference_mode()
    def logits(self, plan: StepPlan) -> torch.Tensor:
        """Compute every chunk. Returns float32 `[wanted positions, vocab]`, on the device."""
        if self._caller is not threading.current_thread():  # thread pools are sized per caller
            self._kernels.use_threads(self._threads)
            self._caller = threading.current_thread()
        if self._ahead:
            return self._ahead.logits(plan.chunks, self._compute)
        return self._compute(plan.chunks)

    @memory_errors()
    @torch.inference_mode()
    def run(self, plan: StepPlan) -> StepResult:
        if not plan.chunks:
            return StepResult()
        scorer = LogprobReader(self.logits(plan), plan.chunks)
        drawn = sample(scorer.to_sample, [chunk for chunk in plan.chunks if chunk.samples])
        arrival = receive(drawn)
        # Scores are read after the tokens, and so would wait for the step that was started early.
        if self._ahead and all(chunk.sampling.logprobs is None for chunk in plan.chunks):
            self._ahead.launch(plan.chunks, drawn)
        tokens = arrival()
        return StepResult(tokens, scorer.scores(tokens))

    def _compute(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        size = self.pages.shape[-2]
        for chunk in chunks:
            if chunk.copied is not None:
                self.pages[:, chunk.blocks[chunk.start // size]] = self.pages[:, chunk.copied]
            if chunk.shift and self._model.rope:
                layout, turn = self._kernels.layout, self._model.rope.turn
                shift_kv(self.pages, layout, chunk, chunk.shift, turn)
        batch = ForwardBatch.pack(chunks, size)
        if self._graphs and self._graphs.covers(chunks):
            return self._graphs.forward(batch)
        lora = self._adapters.for_step(chunks, batch)
        return self._model.forward(batch, self._layers, lora).float()
