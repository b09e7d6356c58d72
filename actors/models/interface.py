"""What the runner asks of a model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from actors.adapters.lora import Lora
from actors.kernels.interface import ForwardBatch
from actors.models.quantization.parts import Part
from actors.models.rope import Rope


class AttentionShape(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_dim: int


class Model(Protocol):
    """One rank's part of it. Every rank runs the same steps, and gets all the logits."""

    shape: AttentionShape  # of this rank's heads
    kv_heads: tuple[range, int]  # which it has, of how many

    @property
    def linears(self) -> Mapping[str, Part]:
        """The projections that an adapter may change, by transformers' names."""

    @property
    def rope(self) -> Rope | None:
        """The rotation of its keys, if we know it. Without it, cached KV can't change position."""

    def forward(
        self, batch: ForwardBatch, pages: Sequence[Any], lora: Lora | None = None
    ) -> torch.Tensor:
        """Write the batch's KV to `pages`, and return new `[len(batch.outputs), vocab]` logits.

        `pages` has one array for each layer, of the type that the model's kernels use.
        """
