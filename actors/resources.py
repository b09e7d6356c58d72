"""What a request must hold in order to run. All of it is acquired and released the same way."""

from itertools import islice
from typing import Protocol

from actors.request import Request
from cache.blocks import BlockPool
from cache.keys import Key, block_keys


class Resource(Protocol):
    def acquire(self, request: Request) -> bool:
        """Hold all that the request needs at its present length, or change nothing."""

    def release(self, request: Request) -> None:
        """Give up whatever the request holds, which may be nothing."""


class Slots:
    """Places in the batch."""

    def __init__(self, total: int) -> None:
        self._total = total
        self.holders: set[Request] = set()

    def acquire(self, request: Request) -> bool:
        if len(self.holders) < self._total:
            self.holders.add(request)
        return request in self.holders

    def release(self, request: Request) -> None:
        self.holders.discard(request)


class Blocks:
    """KV blocks, starting with those that are already cached."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool, self._size = pool, block_size
        self.capacity = pool.total * block_size  # in tokens

    def acquire(self, request: Request) -> bool:
        size = -(-len(request.tokens) // self._size)
        if request.blocks:
            return size == len(request.blocks) or self.pool.grow(request.blocks, size)
        matched = self._match(request)
        if not self.pool.grow(request.blocks, size, matched):
            return False
        request.computed = len(matched) * self._size
        request.cached_tokens = min(request.cached_tokens, request.computed)
        return True

    def release(self, request: Request) -> None:
        self.pool.release(request.blocks)
        request.computed = 0

    def first_missing(self, request: Request) -> Key | None:
        """The key of the first block that a waiting request could reuse but would compute."""
        index = len(self._match(request))
        return request.keys[index] if index < self._reusable(request) else None

    def keys_between(self, request: Request, start: int, stop: int) -> list[Key]:
        """The keys of the blocks that computing `tokens[start:stop]` fills."""
        return self._keys(request)[start // self._size : stop // self._size]

    def publish(self, request: Request, start: int, stop: int) -> None:
        """Share the blocks that were filled by computing `tokens[start:stop]`."""
        for index, key in enumerate(self.keys_between(request, start, stop), start // self._size):
            self.pool.publish(request.blocks, index, key, request.order.tenant)

    def _reusable(self, request: Request) -> int:
        # The last token is always computed, for its logits, and never into a shared block.
        return (len(request.tokens) - 1) // self._size

    def _match(self, request: Request) -> list[int]:
        return self.pool.match(islice(self._keys(request), self._reusable(request)))

    def _keys(self, request: Request) -> list[Key]:
        keys, hashed = request.keys, len(request.keys) * self._size
        if len(request.tokens) - hashed >= self._size:
            parent = keys[-1] if keys else request.order.root
            keys += block_keys(parent, request.tokens[hashed:], self._size)
        return keys
