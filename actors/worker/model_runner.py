"""Runs a step's plan on the model."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

import torch

from actors.engine.plan import (
    CopyBlock,
    ReadBlocks,
    RequestResult,
    ShiftBlocks,
    StepFuture,
    StepPlan,
    StepResult,
    WriteBlocks,
)
from actors.kernels.interface import AnyKernels, Chunk, ForwardBatch
from actors.kernels.transfer import CudaStopwatch, Stopwatch
from actors.models.interface import Model
from actors.models.layout import Layout
from actors.models.rope import shift_kv
from actors.protocol import EngineError, EngineRequest, SamplingParams
from actors.worker.batch import PersistentBatch
from actors.worker.forward import Decoder, Fed, ForwardPass
from actors.worker.launched import LaunchedStep
from actors.worker.logprobs import LogprobReader
from actors.worker.masks import with_forced
from actors.worker.preprocessor import RequestPreprocessor
from actors.worker.sampling import Sampler
from actors.worker.verification import verify
from cache.copier import PageCopier
from cache.pages import memory_errors

logger = logging.getLogger("ray.serve")


class ModelRunner:
    """Implements `Runner`, and owns the KV pages. Call it from one thread at a time."""

    preprocessor: RequestPreprocessor  # set once the model is loaded

    def __init__(
        self,
        model: Model,
        kernels: AnyKernels,
        pages: torch.Tensor,
        threads: int,
        graphs: Decoder | None = None,
        layout: Layout | None = None,
    ) -> None:
        self.pages = pages  # as `Layout.allocate` describes
        self.batch, self.copier = PersistentBatch(), PageCopier(pages)
        self._model, self._kernels, self._threads = model, kernels, threads
        self.sampler = Sampler(on_host=pages.is_cpu)
        self.stopwatch: Callable[[], Stopwatch] = CudaStopwatch if pages.is_cuda else Stopwatch
        self._last: LaunchedStep | None = None
        self.forward = ForwardPass(model, kernels, pages, graphs, layout)
        self._spare_pages = self.forward.layout.trial_pages(1, pages.device)
        self._caller: threading.Thread | None = None

    def prepare(self, request: EngineRequest, cached: int = 0) -> Future[EngineError | None]:
        keep = partial(self.batch.prepared.__setitem__, request.id)
        return self.preprocessor.prepare(request, keep, cached)

    @memory_errors()
    def submit(self, plan: StepPlan) -> StepFuture:
        chunks, reads = self.apply(plan)
        if not chunks:
            return StepFuture(lambda: StepResult({}, [row for read in reads for row in read()]))
        earlier = self._last if self._last and not self._last.arrived else None
        try:
            if plan.drafted:
                future = _finished(self._verify(chunks, earlier))
            else:
                step = self._last = self._launch(chunks, earlier)
                future = StepFuture(partial(step.result, ()), step.stopwatch.done)
        except MemoryError:
            raise
        except Exception:
            if earlier:
                earlier.wait()
            future = _finished(self._repeat(chunks))
        forcing = [chunk for chunk in chunks if chunk.masks and chunk.masks.drafts]

        def result() -> StepResult:
            payloads = [row for read in reads for row in read()]
            outcome = future.result()._replace(payloads=payloads)
            return with_forced(outcome, forcing) if forcing else outcome

        return StepFuture(result, future.done)

    @torch.inference_mode()
    def apply(self, plan: StepPlan) -> tuple[list[Chunk], list[Callable[[], list[memoryview]]]]:
        """Do all that precedes the forward pass. Returns its chunks, and what is being read."""
        chunks, reads = self.batch.update(plan), []
        self.forward.forget([*plan.finished, *plan.preempted])
        for operation in plan.kv_operations:
            match operation:
                case CopyBlock(_, source, target):
                    self.pages[:, target] = self.pages[:, source]
                case ShiftBlocks(id) if self._model.rope:
                    layout, table = self._kernels.layout, self.batch.chunks[id].blocks
                    shift_kv(self.pages, layout, table, operation, self._model.rope.turn)
                case ReadBlocks(blocks):
                    reads.append(self.copier.read(blocks))
                case WriteBlocks(blocks, payloads):
                    self.copier.write(blocks, payloads)
        return chunks, reads

    def step(self, chunks: Sequence[Chunk]) -> dict[str, RequestResult]:
        """Compute, sample and wait. It changes only the chunks' own KV, and so can be repeated."""
        return self._launch(chunks).results()

    @torch.inference_mode()
    def logits(self, chunks: Sequence[Chunk], fed: Fed | None = None) -> torch.Tensor:
        """Compute every chunk. Returns float32 `[wanted positions, vocab]`, on the device."""
        self._use_threads()
        return self.forward.logits(chunks, fed)

    def _use_threads(self) -> None:
        if self._caller is not threading.current_thread():  # thread pools are sized per caller
            self._kernels.use_threads(self._threads)
            self._caller = threading.current_thread()

    @memory_errors()
    @torch.inference_mode()
    def _launch(self, chunks: Sequence[Chunk], earlier: LaunchedStep | None = None) -> LaunchedStep:
        stopwatch, fed = self.stopwatch(), earlier.feed(chunks) if earlier else None
        reader = LogprobReader(self.logits(chunks, fed), chunks)
        sampling = reader.sampling
        if earlier and fed and any(chunks[place].masks for place in fed.chunks):
            earlier.wait()  # A grammar needs its token, and the device has this step to go on with.
        if earlier and len(sampling) < len(chunks):
            fed = earlier.feed(sampling)
        drawn = self.sampler.sample(reader.to_sample, sampling, fed)
        return LaunchedStep(chunks, sampling, drawn, reader.scores(drawn), stopwatch)

    @memory_errors()
    @torch.inference_mode()
    def _verify(self, chunks: Sequence[Chunk], earlier: LaunchedStep | None) -> StepResult:
        """Unlike `_launch` it waits for the device, since what it draws says where to go on."""
        stopwatch, fed = self.stopwatch(), earlier.feed(chunks) if earlier else None
        logits = self.logits(chunks, fed)
        if earlier:
            earlier.wait()

        def draw(rows: torch.Tensor, own: Sequence[Chunk]) -> StepResult:
            reader = LogprobReader(rows, own)
            drawn = self.sampler.sample(reader.to_sample, reader.sampling)
            step = LaunchedStep(own, reader.sampling, drawn, reader.scores(drawn), stopwatch)
            return step.result(())

        return verify(logits, chunks, draw)

    def _repeat(self, chunks: Sequence[Chunk]) -> StepResult:
        """A step that failed, without its drafts."""
        began = time.monotonic()
        for chunk in chunks:
            chunk.stop, chunk.draft = chunk.stop - len(chunk.draft), ()
        results = self._isolating_errors(chunks)
        for chunk in chunks:
            (source, target), id = chunk.state_blocks, chunk.request_id
            if target and source == target and not results[id].error:
                results[id] = RequestResult(void=True)
        self.batch.append(results)
        return StepResult(results, seconds=time.monotonic() - began)

    def _isolating_errors(self, chunks: Sequence[Chunk]) -> dict[str, RequestResult]:
        """Halve a step that fails, until the requests that cause it are alone."""
        try:
            return self.step(chunks)
        except MemoryError:
            raise
        except Exception as error:
            self.check_device()
            if len(chunks) == 1:
                logger.exception("Request %s failed.", id := chunks[0].request_id)
                failure = EngineError("request", "failed", type(error).__name__)
                return {id: RequestResult(error=failure)}
        half = len(chunks) // 2
        return self._isolating_errors(chunks[:half]) | self._isolating_errors(chunks[half:])

    @torch.inference_mode()
    def check_device(self) -> None:
        """Raise unless a step that is nobody's still runs."""
        probe = [Chunk("probe", [0], 1, 0, 1, [0], SamplingParams())]
        layout, pages = self.forward.layout, self._spare_pages
        batch = ForwardBatch.pack([*map(layout.furnish, probe)], layout.block_size)
        layout.complete(batch, pages)
        logits = self._model.forward(batch, layout.arrays(pages, self._kernels))
        self.sampler.sample(logits.float(), probe).tolist()


def _finished(result: StepResult) -> StepFuture:
    return StepFuture(lambda: result)
