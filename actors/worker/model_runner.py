"""Runs a step's plan on the model."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

import torch

from actors.engine.kv_cache_manager import FullAttention, KVCacheGroup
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
from actors.kernels.transfer import receive
from actors.models.interface import Model
from actors.models.rope import shift_kv
from actors.protocol import EngineError, EngineRequest, SamplingParams
from actors.worker.batch import PersistentBatch
from actors.worker.forward import ForwardPass
from actors.worker.logprobs import LogprobReader
from actors.worker.lookahead import Decoder, Lookahead
from actors.worker.preprocessor import RequestPreprocessor
from actors.worker.sampling import sample
from cache.copier import PageCopier
from cache.pages import memory_errors

logger = logging.getLogger("ray.serve")

TOO_COMPLEX = EngineError("request", "grammar", "it is too complex to enforce on this output")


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
    ) -> None:
        self.pages = pages  # as `cache.pages.allocate_pages` describes
        self.kv_cache_groups = [KVCacheGroup(range(len(pages)), FullAttention(pages.shape[-2]))]
        self.batch, self.copier = PersistentBatch(), PageCopier(pages)
        self._model, self._kernels, self._graphs, self._threads = model, kernels, graphs, threads
        self._ahead = Lookahead(graphs, pages.shape[-2]) if graphs else None
        self.forward = ForwardPass(model, kernels, pages, graphs)
        self._spare_block = [kernels.array(torch.zeros_like(layer[:1])) for layer in pages]
        self._caller: threading.Thread | None = None

    def prepare(self, request: EngineRequest) -> Future[EngineError | None]:
        keep = partial(self.batch.prepared.__setitem__, request.id)
        return self.preprocessor.prepare(request, keep)

    @memory_errors()
    def submit(self, plan: StepPlan) -> StepFuture:
        chunks, reads = self.apply(plan)
        results = self._isolating_errors(chunks) if chunks else {}
        self.batch.append(results)
        return StepFuture(lambda: StepResult(results, [row for read in reads for row in read()]))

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

    @memory_errors()
    @torch.inference_mode()
    def step(self, chunks: Sequence[Chunk]) -> dict[str, RequestResult]:
        """Compute and sample. It changes only the chunks' own KV, and so can be repeated."""
        reader = LogprobReader(self.logits(chunks), chunks)
        sampling = [chunk for chunk in chunks if chunk.samples]
        arrival = receive(drawn := sample(reader.to_sample, sampling))
        # Logprobs are read after the tokens, and so would wait for the step that was started early.
        if self._ahead and all(chunk.sampling.logprobs is None for chunk in chunks):
            self._ahead.launch(chunks, drawn)
        logprobs = reader.scores(tokens := arrival())
        results, left = {}, iter(tokens)
        for chunk in chunks:
            token, id = next(left) if chunk.samples else None, chunk.request_id
            error = TOO_COMPLEX if chunk.matcher and chunk.matcher.error else None
            results[id] = RequestResult(token, logprobs.get(id, ()), error)
        return results

    @torch.inference_mode()
    def logits(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        """Compute every chunk. Returns float32 `[wanted positions, vocab]`, on the device."""
        if self._caller is not threading.current_thread():  # thread pools are sized per caller
            self._kernels.use_threads(self._threads)
            self._caller = threading.current_thread()
        return (
            self._ahead.logits(chunks, self.forward.logits)
            if self._ahead
            else self.forward.logits(chunks)
        )

    def _isolating_errors(self, chunks: Sequence[Chunk]) -> dict[str, RequestResult]:
        """Halve a step that fails, until the requests that cause it are alone."""
        try:
            return self.step(chunks)
        except MemoryError:
            raise
        except Exception as error:
            self._check_device()
            if len(chunks) == 1:
                logger.exception("Request %s failed.", id := chunks[0].request_id)
                failure = EngineError("request", "failed", type(error).__name__)
                return {id: RequestResult(error=failure)}
        half = len(chunks) // 2
        return self._isolating_errors(chunks[:half]) | self._isolating_errors(chunks[half:])

    @torch.inference_mode()
    def _check_device(self) -> None:
        """Raise unless a step that is nobody's still runs."""
        probe = [Chunk("probe", [0], 1, 0, 1, [0], SamplingParams())]
        logits = self._model.forward(ForwardBatch.pack(probe, 1), self._spare_block)
        sample(logits.float(), probe).tolist()
