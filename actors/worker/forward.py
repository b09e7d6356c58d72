"""From a step's chunks to their logits: replayed from graphs where it can be, or else eagerly."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from actors.adapters.lora import DeviceAdapters
from actors.kernels.interface import AnyKernels, Chunk, ForwardBatch
from actors.models.interface import Model


class Decoder(Protocol):
    def covers(self, chunks: Sequence[Chunk]) -> bool: ...

    def forward(self, batch: ForwardBatch, tokens: Tensor | None = None) -> Tensor:
        """`tokens` are on the device, and replace the batch's."""


class Fed(NamedTuple):
    """Tokens that were just sampled, and haven't reached the host."""

    chunks: Sequence[int]  # the places of the one-token chunks whose token they replace, ascending
    tokens: Tensor  # int64, on the device


class ForwardPass:
    """Nothing here waits for the device."""

    def __init__(
        self, model: Model, kernels: AnyKernels, pages: Tensor, graphs: Decoder | None = None
    ) -> None:
        self._model, self._graphs, self._block_size = model, graphs, pages.shape[-2]
        self._layers = [kernels.array(layer) for layer in pages]
        self._adapters = DeviceAdapters(kernels.device)

    @torch.inference_mode()
    def logits(self, chunks: Sequence[Chunk], fed: Fed | None = None) -> Tensor:
        """Write the chunks' KV. Returns new float32 `[wanted positions, vocab]`, on the device."""
        batch = ForwardBatch.pack(chunks, self._block_size)
        if fed:
            batch.tokens[batch.query_start_loc[list(fed.chunks)]] = fed.tokens.cpu().numpy()
        if self._graphs and self._graphs.covers(chunks):
            return self._graphs.forward(batch)
        lora = self._adapters.for_step(chunks, batch)
        return self._model.forward(batch, self._layers, lora).float()

    def forget(self, request_ids: Iterable[str]) -> None:
        """They have finished, or were preempted."""
