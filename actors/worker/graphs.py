"""Replays decode steps as CUDA graphs: launching their kernels takes longer than running them."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from actors.kernels.check import TOLERANCES, relative_error
from actors.kernels.cuda.static import StaticDecodes
from actors.kernels.interface import Chunk, ForwardBatch
from actors.models.llama import Llama
from actors.protocol import SamplingParams

logger = logging.getLogger("ray.serve")

Work: TypeAlias = Callable[[], object]
Capture: TypeAlias = Callable[[Work], Work]  # may run the work; returns what repeats it

MOST_ROWS = 512  # a larger step runs for so long that its launches are hidden
CHECKED_LENGTH = 600  # tokens: several splits of attention


def buckets(most: int) -> list[int]:
    """The batch sizes that get a graph, ascending. A step is padded up to the next one."""
    most = min(most, MOST_ROWS)
    return [size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most] + [most]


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


class DecodeGraphs:
    """Implements `Decoder`: a graph for each bucket, tied to these `pages` and the cuda kernels."""

    def __init__(
        self, model: Llama[Any, Any, Any], pages: Tensor, rows: int, longest: int, capture: Capture
    ) -> None:
        self.sizes = buckets(rows)
        self._longest = longest
        width = -(-longest // pages.shape[-2])
        self._inputs = inputs = StaticDecodes(self.sizes[-1], width, pages.device)
        self._logits = logits = pages.new_empty(self.sizes[-1], model.vocab_size)
        layers = list(pages)

        def work(size: int) -> None:  # A cycle through `self` would delay freeing the pool.
            logits[:size] = model.decode(*inputs.step(size), layers)

        # The largest goes first, so that the others fit in the memory that it has used.
        self._replays = {size: capture(partial(work, size)) for size in reversed(self.sizes)}

    def covers(self, chunks: Sequence[Chunk]) -> bool:
        return len(chunks) <= self.sizes[-1] and all(
            chunk.start + 1 == chunk.stop <= self._longest
            and chunk.samples
            and not (chunk.scored or chunk.lora_slot)
            for chunk in chunks
        )

    @torch.inference_mode()
    def forward(self, batch: ForwardBatch, tokens: Tensor | None = None) -> Tensor:
        """As `Model.forward`, in float32, for chunks that `covers` accepts."""
        rows = len(batch.tokens)
        self._inputs.fill(batch, tokens)
        self._replays[self.sizes[bisect_left(self.sizes, rows)]]()
        return self._logits[:rows].to(torch.float32, copy=True)


@torch.inference_mode()
def capture_graphs(
    model: Llama[Any, Any, Any],
    pages: Tensor,
    rows: int,
    longest: int,
    capture: Capture | None = None,
) -> DecodeGraphs | None:
    """Graphs that agree with eager steps, or a warning and None. `pages` must hold nothing yet."""
    length = min(CHECKED_LENGTH, longest, pages.shape[1] * pages.shape[-2])
    used = pages[:, : -(-length // pages.shape[-2])]
    try:
        graphs = DecodeGraphs(model, pages, rows, longest, capture or CudaCapture())
        for size in graphs.sizes:
            used.normal_()  # so that attention matters, and KV that wasn't stored is missed
            _check(graphs, model, pages, size, length)
    except Exception:  # Whatever the driver or torch objects to, eager steps don't need it.
        logger.warning("CUDA graphs are off, so decoding will be slower.", exc_info=True)
        return None
    finally:
        used.zero_()
    return graphs


def _check(
    graphs: DecodeGraphs, model: Llama[Any, Any, Any], pages: Tensor, size: int, length: int
) -> None:
    """Decode the last positions of one sequence side by side, replayed and then eagerly."""
    tokens, block_size = [n % model.vocab_size for n in range(length)], pages.shape[-2]
    chunks = [
        Chunk("check", tokens[:stop], stop, stop - 1, stop, range(pages.shape[1]), SamplingParams())
        for stop in sorted(length - row % length for row in range(size))
    ]
    # Padding replaces the last row, which no other needs. The eager step keeps it, since products
    # of another size round differently, and by enough in a deep model to pass for a mismatch.
    rows = size if size == 1 or size - 1 in graphs.sizes else size - 1
    actual = graphs.forward(ForwardBatch.pack(chunks[:rows], block_size))
    expected = model.forward(ForwardBatch.pack(chunks, block_size), list(pages))[:rows]
    if not (error := relative_error(actual, expected)) <= TOLERANCES[pages.dtype]:
        raise RuntimeError(f"the graph for {size} rows differs from an eager step by {error:.2g}")
