"""Replays small steps as CUDA graphs: launching their kernels takes longer than running them.

A step that only decodes is one graph. In any other, attention's launches depend on the chunks'
lengths, so it runs eagerly between graphs of all the rest. Both kinds are captured twice, with
adapters and without, so that the base model's steps don't pay for them.
"""

import logging
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from actors.adapters.lora import NO_ADAPTER, Lora, LoRASlot
from actors.adapters.stacked import MOST_RANKS, StackedAdapters, StackedLora
from actors.config import EngineSettings, UnsupportedModelError
from actors.kernels.check import TOLERANCES, relative_error
from actors.kernels.cuda.static import StaticInputs
from actors.kernels.interface import Chunk, ForwardBatch
from actors.kernels.kv import fill_with_noise
from actors.kernels.tables import BlockTables
from actors.models.llama import Llama
from actors.protocol import SamplingParams

logger = logging.getLogger("ray.serve")

Work: TypeAlias = Callable[[], object]
Capture: TypeAlias = Callable[[Work], Work]  # may run the work; returns what repeats it
AnyLlama: TypeAlias = Llama[Any, Any, Any]

MOST_ROWS = 512  # a larger step runs for so long that its launches are hidden
DECODE_SIZES = (1, 2, 4, 8, *range(16, MOST_ROWS, 16))
PIECEWISE_SIZES = (16, 32, *range(64, MOST_ROWS, 64))  # fewer, as each is a graph for every layer
CHECKED_LENGTH = 600  # tokens: several splits of attention


def buckets(sizes: tuple[int, ...], most: int) -> list[int]:
    """The token counts that get graphs, ascending. A step is padded up to the next one."""
    most = min(most, MOST_ROWS)
    return [size for size in sizes if size < most] + [most]


class CudaCapture:
    """Implements `Capture`. Its graphs share one memory pool, so only one may run at a time."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # Also restores the caller's stream, which torch doesn't after a capture that failed.
        with torch.cuda.stream(self._stream):
            work()  # Triton can't load a kernel, nor cuBLAS set itself up, during a capture.
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                work()
        return graph.replay


class Buckets(ABC):
    """One kind of graph, at each size. With `adapters`, for the steps that have some."""

    steps: str  # what it is for

    def __init__(
        self,
        model: AnyLlama,
        pages: Tensor,
        tables: Tensor,
        adapters: StackedAdapters | None,
        sizes: list[int],
        capture: Capture,
    ) -> None:
        self.sizes, self.adapters, self._model, self._layers = sizes, adapters, model, list(pages)
        self._inputs = {size: StaticInputs(size, tables, pages.shape[-2]) for size in sizes}
        self._slots = torch.full((sizes[-1],), NO_ADAPTER, device=pages.device)
        self._allocate(sizes[-1], pages.new_empty(0, dtype=model.kernels.dtype))
        # The largest goes first, so that the others fit in the memory that it has used.
        self._replays = {size: list(map(capture, self._pieces(size))) for size in reversed(sizes)}

    def suits(self, batch: ForwardBatch) -> bool:
        return len(batch.tokens) <= self.sizes[-1]

    def forward(self, batch: ForwardBatch, lora: Lora | None) -> Tensor:
        rows = len(batch.tokens)
        size = self.sizes[bisect_left(self.sizes, rows)]
        self._inputs[size].fill(batch)
        if isinstance(lora, StackedLora):
            self._slots[:rows] = lora.slots  # What padding rows compute is never read.
        return self._run(self._replays[size], batch, lora)

    def _lora(self, size: int) -> Lora | None:
        return StackedLora(self.adapters, self._slots[:size]) if self.adapters else None

    @abstractmethod
    def _allocate(self, rows: int, like: Tensor) -> None:
        """Make what the graphs write. It can't be in their pool, which they all reuse."""

    @abstractmethod
    def _pieces(self, size: int) -> list[Work]:
        """The work of each graph for a step of `size` rows."""

    @abstractmethod
    def _run(self, pieces: list[Work], batch: ForwardBatch, lora: Lora | None) -> Tensor:
        """Replay them over inputs that are filled in, and return new float32 logits."""


class DecodeGraphs(Buckets):
    steps = "decodes"

    def suits(self, batch: ForwardBatch) -> bool:
        decodes = len(batch.tokens) == len(batch.seq_lens)
        rows = np.arange(len(batch.tokens))
        return decodes and super().suits(batch) and np.array_equal(batch.outputs, rows)

    def _allocate(self, rows: int, like: Tensor) -> None:
        self._logits = like.new_empty(rows, self._model.vocab_size)

    def _pieces(self, size: int) -> list[Work]:
        return [partial(self._decode, size)]

    def _decode(self, size: int) -> None:
        inputs, lora = self._inputs[size], self._lora(size)
        logits = self._model.run(inputs.step, inputs.positions, self._layers, None, lora)
        self._logits[:size] = logits

    def _run(self, pieces: list[Work], batch: ForwardBatch, lora: Lora | None) -> Tensor:
        pieces[0]()
        return self._logits[: len(batch.tokens)].to(torch.float32, copy=True)


class PiecewiseGraphs(Buckets):
    steps = "mixed steps"

    def _allocate(self, rows: int, like: Tensor) -> None:
        _, heads, _, head_dim = self._model.shape
        self._residual = like.new_zeros(rows, self._model.hidden_size)
        self._rotation = like.new_zeros(rows, head_dim, dtype=torch.float32)
        self._queries = like.new_zeros(rows, heads, head_dim)
        self._attended = like.new_zeros(rows, heads * head_dim)

    def _pieces(self, size: int) -> list[Work]:
        return [partial(self._up_to_attention, size, index) for index in range(len(self._layers))]

    def _up_to_attention(self, size: int, index: int) -> None:
        inputs, residual, rotation = (
            self._inputs[size],
            self._residual[:size],
            self._rotation[:size],
        )
        if not index:
            residual[:], rotation[:] = self._model.embed(inputs.step, inputs.positions)
        x = self._attended[:size] if index else None
        self._queries[:size] = self._model.queries(
            index, residual, x, rotation, self._layers[index], inputs.step, self._lora(size)
        )

    def _run(self, pieces: list[Work], batch: ForwardBatch, lora: Lora | None) -> Tensor:
        model, rows = self._model, len(batch.tokens)
        step = model.kernels.prepare(batch)
        queries, attended = self._queries[:rows], self._attended[:rows]
        for index, piece in enumerate(pieces):
            piece()
            attended.copy_(model.attend(index, queries, self._layers[index], step))
        return model.logits(self._residual[:rows], attended, batch.outputs, lora).float()


class Graphs:
    """Implements `Decoder`. They are tied to these `pages` and to the cuda kernels."""

    def __init__(self, model: AnyLlama, pages: Tensor, settings: EngineSettings) -> None:
        block_size, slots, rank = pages.shape[-2], settings.max_adapters, settings.max_adapter_rank
        # The check at start may cut a step into more chunks than `max_running`.
        rows = max(settings.max_running, min(settings.max_step_tokens, MOST_ROWS))
        shape = rows, -(-settings.max_model_len // block_size)
        self.tables = BlockTables(block_size, pages.device, shape)
        stacks, like = slots * rank <= MOST_RANKS, pages.new_empty(0, dtype=model.kernels.dtype)
        self.adapters = StackedAdapters(_own_shapes(model), slots, rank, like) if stacks else None
        self.kinds: list[Buckets] = []  # the fastest first

    def replay(self, batch: ForwardBatch, lora: Lora | None) -> Tensor | None:
        for kind in self.kinds if batch.resident else ():
            if bool(kind.adapters) == bool(lora) and kind.suits(batch):
                return kind.forward(batch, lora)
        return None


@torch.inference_mode()
def capture_graphs(
    model: AnyLlama, pages: Tensor, settings: EngineSettings, capture: Capture | None = None
) -> Graphs | None:
    """The kinds that agree with eager steps, or None. `pages` must hold nothing yet."""
    length = min(CHECKED_LENGTH, settings.max_model_len, pages.shape[1] * pages.shape[-2])
    used, tokens = pages[:, : -(-length // pages.shape[-2])], settings.max_step_tokens
    try:
        graphs = Graphs(model, pages, settings)
    except torch.OutOfMemoryError as error:
        _check_in_step(settings, error)
        logger.warning("CUDA graphs are off: there is no memory for the adapters' slots.")
        return None
    kinds = (
        (DecodeGraphs, buckets(DECODE_SIZES, min(settings.max_running, tokens))),
        (PiecewiseGraphs, buckets(PIECEWISE_SIZES, tokens)),
    )
    variants = [None, graphs.adapters] if graphs.adapters else [None]
    for (build, sizes), adapters in product(kinds, variants):
        try:
            own = capture or CudaCapture()  # A pool can't be used again once its graphs are gone.
            kind = build(model, pages, graphs.tables.tensor, adapters, sizes, own)
            adapter = random_adapter(model, model.kernels.dtype) if adapters else None
            for size in sizes:
                fill_with_noise(used)  # so that attention matters, and unstored KV is missed
                chunks = _checked_step(model, size, length, build is DecodeGraphs, adapter)
                _check(kind, graphs.tables, model, pages, chunks)
            graphs.kinds.append(kind)
        except Exception as error:  # Whatever the driver objects to, eager steps don't need it.
            _check_in_step(settings, error)
            steps = build.steps + (" with adapters" if adapters else "")
            logger.warning(
                "CUDA graphs are off for %s, which will be slower.", steps, exc_info=True
            )
        finally:
            used.zero_()
    return graphs if graphs.kinds else None


class _MismatchError(RuntimeError):
    """All ranks have the same logits, and so find this at the same point."""


def _check_in_step(settings: EngineSettings, error: Exception) -> None:
    """A rank that went on without some graphs would leave the others waiting at a collective."""
    if settings.tensor_parallel > 1 and not isinstance(error, _MismatchError):
        problem = f"CUDA graphs can't be captured ({error})"
        raise UnsupportedModelError(f"{problem}: set cuda_graphs to false") from error


def _own_shapes(model: AnyLlama) -> dict[str, tuple[int, int]]:
    return {name: (len(part.rows), len(part.columns)) for name, part in model.linears.items()}


def random_adapter(model: AnyLlama, dtype: torch.dtype) -> LoRASlot:
    noise = partial(torch.randn, dtype=dtype, generator=torch.Generator().manual_seed(0))
    weights = {
        name: (noise(inputs, 1) / inputs**0.5, noise(1, outputs) / 10)
        for name, (outputs, inputs) in _own_shapes(model).items()
    }
    return LoRASlot(0, "check", weights)


def _checked_step(
    model: AnyLlama, size: int, length: int, decodes: bool, adapter: LoRASlot | None
) -> list[Chunk]:
    """`size` of the last positions of one sequence, side by side. The last chunk is one token."""
    if decodes:
        spans = sorted((length - 1 - row % length, length - row % length) for row in range(size))
    else:
        stop = max(length - 1, 1)
        spans = [(max(stop - left, 0), stop) for left in range(size - 1, 0, -stop)]
        spans.append((length - 1, length))
    tokens, plain = [n % model.vocab_size for n in range(length)], SamplingParams()
    return [
        Chunk(f"check {n}", tokens[:stop], stop, start, stop, range(stop), plain, lora_slot=adapter)
        for n, (start, stop) in enumerate(spans)
    ]


def _check(
    kind: Buckets, tables: BlockTables, model: AnyLlama, pages: Tensor, chunks: list[Chunk]
) -> None:
    def lora(chunks: list[Chunk], batch: ForwardBatch) -> Lora | None:
        return kind.adapters.for_step(chunks, batch) if kind.adapters else None

    # Padding replaces the last row, which no other needs. The eager step keeps it, since products
    # of another size round differently, and by enough in a deep model to pass for a mismatch.
    whole = ForwardBatch.pack(chunks, pages.shape[-2])
    size = len(whole.tokens)
    replayed = chunks if size == 1 or size - 1 in kind.sizes else chunks[:-1]
    batch = tables.pack(replayed)
    tables.forget(chunk.request_id for chunk in replayed)
    actual = kind.forward(batch, lora(replayed, batch))
    expected = model.forward(whole, list(pages), lora(chunks, whole))[: len(replayed)]
    if not (error := relative_error(actual, expected)) <= TOLERANCES[model.kernels.dtype]:
        raise _MismatchError(f"the graph for {size} rows differs from an eager step by {error:.2g}")
