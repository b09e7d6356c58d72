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


class LayerCache(NamedTuple):
    """What one attention layer stores of each token."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # the most positions that a token sees, its own too, if not all
    latent: bool = False  # one vector, in place of a key and a value


class Model(Protocol):
    """One rank's part of it. Every rank runs the same steps, and gets all the logits."""

    shape: AttentionShape  # of this rank's heads
    kv_heads: tuple[range, int]  # which it has, of how many
    caches: Sequence[LayerCache]  # one for each of the `pages`
    state_bytes: Sequence[int]  # of each tensor that its recurrent layers keep for a request
    identity: tuple[str, ...]  # what else its KV depends on, beside its files and the settings
    vision: str  # as in `ModelInfo`, like the next
    decoder_prefix: tuple[int, ...]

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

        `pages` has one array for each of its `caches`, of the type that the model's kernels use.
        """
