"""From a step's chunks to their logits: replayed from graphs where it can be, or else eagerly."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from actors.adapters.lora import DeviceAdapters, Lora
from actors.adapters.stacked import StackedAdapters
from actors.kernels.interface import AnyKernels, Chunk, ForwardBatch
from actors.kernels.reference import ReferenceKernels
from actors.kernels.tables import BlockTables
from actors.models.interface import Model
from actors.models.layout import Layout


class Decoder(Protocol):
    """Graphs, and the tables and adapters that they read. Their own module imports Triton."""

    tables: BlockTables
    adapters: StackedAdapters | None

    def replay(self, batch: ForwardBatch, lora: Lora | None) -> Tensor | None:
        """As `Model.forward`, in float32. None if no graph suits the step."""


class Fed(NamedTuple):
    """Tokens that were just sampled, and haven't reached the host."""

    chunks: Sequence[int]  # the places of the chunks whose first token they replace, ascending
    tokens: Tensor  # int64, on the device


class ForwardPass:
    """Nothing here waits for the device."""

    def __init__(
        self,
        model: Model,
        kernels: AnyKernels,
        pages: Tensor,
        graphs: Decoder | None = None,
        layout: Layout | None = None,
    ) -> None:
        self.layout = layout = layout or Layout(model, pages.shape[-2], pages.dtype)
        self._model, self._graphs, self._block_size = model, graphs, layout.block_size
        self._pages, self._layers = pages, layout.arrays(pages, kernels)
        self.adapters = (graphs and graphs.adapters) or DeviceAdapters(kernels.device)
        self._tables = None  # The CPU's own kernels read the host's arrays.
        if isinstance(kernels, ReferenceKernels):
            self._tables = graphs.tables if graphs else BlockTables(layout.block_size, pages.device)

    @torch.inference_mode()
    def logits(self, chunks: Sequence[Chunk], fed: Fed | None = None) -> Tensor:
        """Write the chunks' KV. Returns new float32 `[wanted positions, vocab]`, on the device."""
        tables = self._tables
        batch = tables.pack(chunks) if tables else ForwardBatch.pack(chunks, self._block_size)
        if fed and len(rows := batch.query_start_loc[list(fed.chunks)]):
            if tables:
                batch.fed = rows, fed.tokens
            else:
                batch.tokens[rows] = fed.tokens.numpy()
        lora = self.adapters.for_step(chunks, batch)
        if self._graphs and (logits := self._graphs.replay(batch, lora)) is not None:
            return logits
        self.layout.complete(batch, self._pages)
        return self._model.forward(batch, self._layers, lora).float()

    def forget(self, request_ids: Iterable[str]) -> None:
        """They have finished, or were preempted."""
        if self._tables:
            self._tables.forget(request_ids)
