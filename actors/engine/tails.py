"""Spares a repeated prompt its last block, which can't be shared, by copying an earlier one."""

from cachetools import LRUCache

from actors.engine.request import RequestState
from cache.blocks import BlockPool
from cache.keys import BlockHash, key_of

REMEMBERED = 16_384  # prompts


class Tails:
    """Knows which block held a prompt's end, if the prompt or its output filled that block."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self._pool, self._size = pool, block_size
        self._blocks: LRUCache[BlockHash, BlockHash] = LRUCache(REMEMBERED)

    def remember(self, request: RequestState) -> None:
        if (index := self._index(request)) and index < len(request.keys):
            self._blocks[self._tail(request, index)] = request.keys[index]

    def skip(self, request: RequestState) -> int | None:
        """If a cached block has all that is left but the last token, count that as computed."""
        index, last = self._index(request), len(request.order.prompt) - 1
        if not 0 < index * self._size == request.computed < last == request.reusable:
            return None
        if request.cached_tokens != request.computed:
            return None  # Cached tokens are counted from the prompt's start, without a gap.
        for block in self._pool.match([self._blocks.get(self._tail(request, index), b"")]):
            request.start_from(last)
            return block
        return None

    def _index(self, request: RequestState) -> int:
        return (len(request.order.prompt) - 1) // self._size

    def _tail(self, request: RequestState, index: int) -> BlockHash:
        return key_of(request.keys[index - 1], request.order.prompt[index * self._size : -1])
