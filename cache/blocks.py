"""The block pool: who holds which block of KV, and what is cached.

A block is free, held (by one or more requests of one tenant) or cached (published, and held by
none). Whoever holds a published block also holds its ancestors and releases them after it, so
eviction in order of release takes leaves first, and a cached prefix never has a hole.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cache.keys import Key
from cache.shares import Accounts, Share

BlockTable = list[int]


class BlockEvent(NamedTuple):
    """A key became matchable on this replica, or stopped being so."""

    tenant: str
    key: Key
    stored: bool


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.shares: dict[str, Share] = {}
        self.accounts: Accounts[int] = Accounts(total, self.shares)
        # A stack, so that pages that were already touched are used before untouched ones.
        self._free = list(reversed(range(total)))
        self._holders: Counter[int] = Counter()
        self._by_key: dict[Key, int] = {}
        self._published: dict[int, tuple[str, Key]] = {}
        self._events: list[BlockEvent] = []

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return self.total - self.held - self.free

    def match(self, keys: Iterable[Key]) -> list[int]:
        """The blocks of the longest published prefix of `keys`. Holds nothing."""
        blocks = []
        for key in keys:
            if key not in self._by_key:
                break
            blocks.append(self._by_key[key])
        return blocks

    def cost(self, table: BlockTable, size: int, matched: Sequence[int] = ()) -> int:
        """How many more blocks would be held after `grow`."""
        return size - len(table) - sum(block in self._holders for block in matched)

    def grow(self, tenant: str, table: BlockTable, size: int, matched: Sequence[int] = ()) -> bool:
        """Extend `table` to `size` with `matched` and then new blocks, or change nothing."""
        if self.cost(table, size, matched) > self.total - self.held:
            return False
        table += [self._hold(tenant, block) for block in matched]
        table += [self._hold(tenant, self._vacant(tenant)) for _ in range(size - len(table))]
        return True

    def publish(self, tenant: str, table: BlockTable, index: int, key: Key) -> None:
        """Make the full, computed block `table[index]` matchable. Its parent already is."""
        block = table[index]
        twin = self._by_key.setdefault(key, block)
        if twin == block:
            self._published[block] = tenant, key
            self._events.append(BlockEvent(tenant, key, stored=True))
        else:  # Hold the published twin instead, or it could be evicted before our later blocks.
            table[index] = self._hold(tenant, twin)
            self._drop(tenant, block)

    def release(self, tenant: str, table: BlockTable) -> None:
        """Empty `table`, last block first. Published blocks stay matchable until evicted."""
        while table:
            self._drop(tenant, table.pop())
        self.trim(tenant)

    def trim(self, tenant: str) -> None:
        """Evict what the tenant has over its cap."""
        accounts = self.accounts
        for _ in range(
            min(accounts.evictable(tenant), accounts.usage(tenant) - accounts.cap(tenant))
        ):
            self._withdraw(accounts.first(tenant))

    def purge(self, tenant: str) -> None:
        """Forget the tenant's blocks. Held ones are freed when they are released."""
        for block in [block for block, (owner, _) in self._published.items() if owner == tenant]:
            self._withdraw(block)

    def take_events(self) -> list[BlockEvent]:
        events, self._events = self._events, []
        return events

    def _hold(self, tenant: str, block: int) -> int:
        if block not in self._holders:
            self.accounts.discard(tenant, block)
            self.accounts.held[tenant] += 1
        self._holders[block] += 1
        return block

    def _drop(self, tenant: str, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        del self._holders[block]
        self.accounts.held[tenant] -= 1
        if block in self._published:
            self.accounts.add(tenant, block)
        else:
            self._free.append(block)

    def _vacant(self, tenant: str) -> int:
        accounts = self.accounts
        if accounts.evictable(tenant) and accounts.usage(tenant) >= accounts.cap(tenant):
            self._withdraw(accounts.first(tenant))
        elif not self._free:
            self._withdraw(accounts.first(accounts.furthest_over()))
        return self._free.pop()

    def _withdraw(self, block: int) -> None:
        tenant, key = self._published.pop(block)
        del self._by_key[key]
        self._events.append(BlockEvent(tenant, key, stored=False))
        if block not in self._holders:
            self.accounts.discard(tenant, block)
            self._free.append(block)
