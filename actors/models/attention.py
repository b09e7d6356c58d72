"""Each attention layer of transformers' modules: what it asks for, and doing that over pages."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from actors.kernels.interface import PLAIN, AnyKernels, Variant
from actors.models.interface import LayerCache


class Temperature(NamedTuple):
    """Queries grow with the logarithm of their position, in steps."""

    step: int
    gain: float

    def __call__(self, positions: Tensor) -> Tensor:
        return torch.log1p(((positions + 1) // self.step).float()) * self.gain + 1


@dataclass(slots=True)
class AttentionLayer:
    module: Any
    heads: int
    cache: LayerCache
    index: int  # of its cache among the model's
    stores: bool  # or it reads the KV of an earlier layer
    scale: float
    variant: Variant = PLAIN
    temperature: Temperature | None = None
    # A latent layer's matrices from the latent to each head's key, and to its value.
    expansions: tuple[Tensor, Tensor] | None = None

    def load(self, kernels: AnyKernels) -> None:
        """Take what it needs of the module's weights."""
        if (sinks := self.variant.sinks) is not None:
            self.variant = self.variant._replace(sinks=kernels.array(sinks.detach().float()))
        if self.cache.latent:
            module, projection = self.module, self.module.kv_b_proj
            if isinstance(projection, nn.Linear):
                matrix = projection.weight.detach()
            else:  # It is split or quantized, and a product is the one way to read any format.
                unit = torch.eye(module.kv_lora_rank, dtype=kernels.dtype, device=kernels.device)
                matrix = projection(unit).T.contiguous()
            by_head = matrix.unflatten(0, (self.heads, -1))
            self.expansions = by_head[:, : -module.v_head_dim], by_head[:, -module.v_head_dim :].mT
            del module.kv_b_proj

    def attend(
        self, kernels: AnyKernels, qkv: tuple[Tensor, Tensor, Tensor], pages: Any, step: Any
    ) -> Tensor:
        """From three of `[rows, heads, size]` to one."""
        if self.expansions:
            return self._attend_latent(kernels, qkv[0], qkv[1], pages, step)
        size, rows = self.cache.head_dim, len(qkv[0])
        # Keys and values of different sizes are stored at the larger.
        parts = [
            part if part.shape[2] == size else nn.functional.pad(part, (0, size - part.shape[2]))
            for part in (qkv if self.stores else qkv[:1])
        ]
        queries = torch.cat(parts, dim=1).to(kernels.dtype).contiguous()
        if self.stores:
            queries = kernels.rope_store(kernels.array(queries.flatten(1)), None, pages, step)
        else:
            queries = kernels.array(queries)
        result = kernels.attend(queries, pages, step, self.scale, self.cache.window, self.variant)
        return kernels.tensor(result).view(rows, self.heads, size)[..., : qkv[2].shape[2]]

    def _attend_latent(
        self, kernels: AnyKernels, queries: Tensor, latents: Tensor, pages: Any, step: Any
    ) -> Tensor:
        """The expansions are applied to the queries and the result, and never to the context."""
        assert self.expansions
        to_keys, to_values = self.expansions
        _, unrotated, rank = to_keys.shape
        absorbed = (queries[..., :unrotated].transpose(0, 1) @ to_keys).transpose(0, 1)
        queries = torch.cat([absorbed, queries[..., unrotated:]], dim=2).contiguous()
        kernels.store_latent(kernels.array(latents[:, 0].contiguous()), pages, step)
        result = kernels.attend_latent(kernels.array(queries), pages, step, self.scale, rank)
        mixed = kernels.tensor(result).view(-1, self.heads, rank)
        return (mixed.transpose(0, 1) @ to_values).transpose(0, 1)
