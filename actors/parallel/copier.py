"""Blocks leave and enter through rank 0, with all their heads, as one rank alone has them."""

from collections.abc import Callable, Sequence

import torch
from torch import distributed

from actors.models.shard import Shard
from cache.copier import PageCopier

_HEADS = 3  # in `[blocks, layers, 2, kv_heads, ...]`


class ShardedCopier(PageCopier):
    """All ranks make each call, and only rank 0 has payloads."""

    def __init__(self, pages: torch.Tensor, shard: Shard, kv_heads: int) -> None:
        super().__init__(pages)
        self._leads, self._ranks = shard.rank == 0, shard.size
        self._parts = kv_heads // self._blocks.shape[_HEADS]
        self._alike = shard.size // self._parts  # neighbours that have the same heads
        self.block_bytes *= self._parts

    def read(self, blocks: Sequence[int]) -> Callable[[], list[memoryview]]:
        own = self._blocks.index_select(0, self._indices(blocks))
        if not self._leads:
            distributed.gather(own, dst=0)
            return list
        distributed.gather(own, parts := [torch.empty_like(own) for _ in range(self._ranks)], dst=0)
        return self._to_host(torch.cat(parts[:: self._alike], _HEADS).flatten(1))

    def write(self, blocks: Sequence[int], payloads: Sequence[bytes | memoryview]) -> None:
        own, parts = self._blocks.new_empty(len(blocks), *self._blocks.shape[1:]), None
        if self._leads:
            whole = self._to_device(payloads).view(*own.shape[:_HEADS], self._parts, -1)
            distinct = [part.contiguous().view_as(own) for part in whole.unbind(_HEADS)]
            parts = [distinct[rank // self._alike] for rank in range(self._ranks)]
        distributed.scatter(own, parts, src=0)
        self._blocks.index_copy_(0, self._indices(blocks), own)
