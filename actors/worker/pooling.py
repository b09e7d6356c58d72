"""Runs the steps of a model that embeds or reranks."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from actors.engine.plan import RequestResult
from actors.kernels.interface import AnyKernels, Chunk, ForwardBatch
from actors.kernels.transfer import Stopwatch
from actors.models.interface import Model
from actors.models.layout import Layout
from actors.models.pooling.head import Head
from actors.protocol import EngineError, SamplingParams
from actors.worker.forward import Decoder, Fed
from actors.worker.launched import LaunchedStep
from actors.worker.model_runner import ModelRunner
from cache.pages import memory_errors

NOT_FINITE = EngineError("request", "failed", "an overflow; a wider engine.dtype may help")


class PooledStep(LaunchedStep):
    """It draws no token."""

    def __init__(self, chunks: Sequence[Chunk], pooled: Tensor, stopwatch: Stopwatch) -> None:
        self._pooled = pooled.to("cpu", non_blocking=True)
        self._ended = [chunk.request_id for chunk in chunks if chunk.samples]
        super().__init__(chunks, (), torch.empty(0, dtype=torch.int64), dict, stopwatch)

    def results(self) -> dict[str, RequestResult]:
        self.wait()
        results, rows = dict.fromkeys(self._ids, RequestResult()), self._pooled.numpy()
        for id, row, finite in zip(self._ended, rows, np.isfinite(rows).all(1), strict=True):
            good = RequestResult(pooled=row.astype("<f4", copy=False).tobytes())
            results[id] = good if finite else RequestResult(error=NOT_FINITE)
        return results


class PoolingRunner(ModelRunner):
    """The `head` takes the sampler's place. Its input is what the model gives for logits."""

    def __init__(
        self,
        head: Head,
        model: Model,
        kernels: AnyKernels,
        pages: Tensor,
        threads: int,
        graphs: Decoder | None = None,
        layout: Layout | None = None,
    ) -> None:
        super().__init__(model, kernels, pages, threads, graphs, layout)
        self._head = head

    @memory_errors()
    @torch.inference_mode()
    def _launch(self, chunks: Sequence[Chunk], earlier: LaunchedStep | None = None) -> LaunchedStep:
        stopwatch, rows = self.stopwatch(), self.logits(chunks)
        return PooledStep(chunks, self._head(rows) if len(rows) else rows, stopwatch)


class EncoderRunner(PoolingRunner):
    """Implements `Interruptible`. Each chunk is a whole input."""

    def pause_with(self, pause: Callable[[], None]) -> None:
        if self.pages.is_cpu:  # A GPU has been given the whole step before much of it has run.
            self._model.pause = pause  # type: ignore[attr-defined]

    @torch.inference_mode()
    def logits(self, chunks: Sequence[Chunk], fed: Fed | None = None) -> Tensor:
        self._use_threads()
        return self._model.forward(ForwardBatch.of_inputs(chunks), ())

    def check_device(self) -> None:
        self.step([Chunk("probe", [0], 1, 0, 1, (), SamplingParams())])
