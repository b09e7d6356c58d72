"""The block pool: who holds which block of KV, what is cached, and what is evicted next.

A block is free, held (by one or more requests) or cached (published, and held by none). Whoever
holds a published block also holds its ancestors and releases them after it, so eviction in order
of release takes leaves first, and a cached prefix never has a hole.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cache.keys import Key

BlockTable = list[int]


class BlockEvent(NamedTuple):
    """A key became matchable on this replica, or stopped being so."""

    tenant: str
    key: Key
    stored: bool


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        # A stack, so that pages that were already touched are used before untouched ones.
        self._free = list(reversed(range(total)))
        self._holders: Counter[int] = Counter()
        self._cached: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._by_key: dict[Key, int] = {}
        self._published: dict[int, tuple[str, Key]] = {}
        self._events: list[BlockEvent] = []

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._cached)

    def match(self, keys: Iterable[Key]) -> list[int]:
        """The blocks of the longest published prefix of `keys`. Holds nothing."""
        blocks = []
        for key in keys:
            if key not in self._by_key:
                break
            blocks.append(self._by_key[key])
        return blocks

    def grow(self, table: BlockTable, size: int, matched: Sequence[int] = ()) -> bool:
        """Extend `table` to `size` with `matched` and then new blocks, or change nothing."""
        new = size - len(table) - len(matched)
        revived = sum(block in self._cached for block in matched)
        if new + revived > self.total - self.held:
            return False
        table += [self._hold(block) for block in matched]
        table += [self._hold(self._vacant()) for _ in range(new)]
        return True

    def publish(self, table: BlockTable, index: int, key: Key, tenant: str) -> None:
        """Make the full, computed block `table[index]` matchable. Its parent already is."""
        block = table[index]
        twin = self._by_key.setdefault(key, block)
        if twin == block:
            self._published[block] = tenant, key
            self._events.append(BlockEvent(tenant, key, stored=True))
        else:  # Hold the published twin instead, or it could be evicted before our later blocks.
            table[index] = self._hold(twin)
            self._drop(block)

    def release(self, table: BlockTable) -> None:
        """Empty `table`, last block first. Published blocks stay matchable until evicted."""
        while table:
            self._drop(table.pop())

    def take_events(self) -> list[BlockEvent]:
        events, self._events = self._events, []
        return events

    def _hold(self, block: int) -> int:
        self._cached.pop(block, None)
        self._holders[block] += 1
        return block

    def _drop(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        del self._holders[block]
        if block in self._published:
            self._cached[block] = None
        else:
            self._free.append(block)

    def _vacant(self) -> int:
        if self._free:
            return self._free.pop()
        block, _ = self._cached.popitem(last=False)
        tenant, key = self._published.pop(block)
        del self._by_key[key]
        self._events.append(BlockEvent(tenant, key, stored=False))
        return block
