"""The block pool: who holds which block of KV, and what is cached.

A block is free, held (by one or more requests of one tenant) or cached (published, and held by
none). Whoever holds a published block also holds its ancestors, and a block's priority is never
below its children's. So eviction takes leaves first, and a cached prefix never has a hole.

A priority is a time: that of the block's last use, put forward if it has come back before or if a
request asked for it to be kept, and put back if the gateway doesn't expect it to return.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from cache.keys import NO_PARENT, BlockHash
from cache.shares import Accounts, Rank, Share, count_down

BlockTable = list[int]

# A block that came back is kept this many times as long again as one seen once. A fixed time would
# let old favourites fill a cache that turns over faster than that.
RETURN_BONUS = 2.0
MAX_RETURN_BONUS_SECONDS = 300.0
SPARE = -1.0  # the priority of a block that is kept only until its place is wanted


class Entry(NamedTuple):
    """A published block, in any tier."""

    tenant: str
    generation: str
    key: BlockHash
    parent: BlockHash
    depth: int
    priority: float

    @property
    def rank(self) -> Rank:
        return self.priority, -self.depth


class BlockEvent(NamedTuple):
    """A block became matchable on the device, or stopped being so."""

    entry: Entry
    stored: bool
    left: int | None = None  # where an evicted block's KV still is, until the pages are written


class BlockPool:
    def __init__(self, total: int, clock: Callable[[], float] = time.time) -> None:
        self.total, self._clock = total, clock
        self._returned: set[int] = set()
        self._lifetime = MAX_RETURN_BONUS_SECONDS  # of a block seen once, measured as they go
        self._released_at = [0.0] * total
        self.shares: dict[str, Share] = {}
        self.accounts: Accounts[int] = Accounts(total, self.shares)
        # A stack, so that pages that were already touched are used before untouched ones.
        self._free = list(reversed(range(total)))
        self._holders: Counter[int] = Counter()
        self._by_key: dict[BlockHash, int] = {}
        self._published: dict[int, Entry] = {}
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

    def match(self, keys: Iterable[BlockHash]) -> list[int]:
        """The blocks of the longest published prefix of `keys`. Holds nothing."""
        blocks = []
        for key in keys:
            if key not in self._by_key:
                break
            blocks.append(self._by_key[key])
        return blocks

    def has(self, key: BlockHash) -> bool:
        return key in self._by_key

    def entry(self, block: int) -> Entry:
        return self._published[block]

    def entries(self) -> list[Entry]:
        """Every published block but the spare ones. A held one counts as used just now."""
        now = self._clock()
        return [
            entry._replace(priority=max(entry.priority, now)) if block in self._holders else entry
            for block, entry in self._published.items()
            if entry.priority != SPARE or block in self._holders
        ]

    def coldest(self) -> float:
        """The priority of the block that would be evicted next."""
        if not self.cached:
            return math.inf
        return self._published[self.accounts.first(self.accounts.furthest_over())].priority

    def came_back(self, blocks: Iterable[int]) -> None:
        self._returned.update(blocks)

    def cost(self, table: BlockTable, size: int, matched: Sequence[int] = ()) -> int:
        """How many more blocks would be held after `grow`."""
        return size - len(table) - sum(block in self._holders for block in matched)

    def grow(self, tenant: str, table: BlockTable, size: int, matched: Sequence[int] = ()) -> bool:
        """Extend `table` to `size` with `matched` and then new blocks, or change nothing."""
        if self.cost(table, size, matched) > self.total - self.held:
            return False
        table += [self._hold(tenant, block) for block in matched]
        victims = self.accounts.victims(new := size - len(table), tenant)
        table += [self._hold(tenant, self._vacant(tenant, victims)) for _ in range(new)]
        return True

    def publish(
        self, tenant: str, table: BlockTable, index: int, key: BlockHash, priority: float = 0
    ) -> None:
        """Make the full, computed block `table[index]` matchable. Its parent already is."""
        parent = table[index - 1] if index else None
        table[index] = self._publish(tenant, table[index], key, parent, priority)

    def publish_branch(
        self,
        tenant: str,
        table: BlockTable,
        keys: Sequence[BlockHash],
        parent: int,
        priority: float = 0,
    ) -> bool:
        """All of `table`, under a block that the caller holds. Returns whether `table` changed."""
        before = list(table)
        for index, key in enumerate(keys):
            table[index] = parent = self._publish(tenant, table[index], key, parent, priority)
        return table != before

    def release(
        self, tenant: str, table: BlockTable, keep_seconds: float = 0, priority: float | None = None
    ) -> None:
        """Empty `table`. Published blocks stay matchable until evicted.

        `priority` is for blocks that come with one from another replica, and weren't used here.
        """
        now, bonus = self._clock(), min(RETURN_BONUS * self._lifetime, MAX_RETURN_BONUS_SECONDS)
        bonus += min(keep_seconds, 0)
        floor = now + keep_seconds if priority is None else priority
        entry = None
        while table:
            block = table.pop()
            if entry := self._published.get(block):
                returned = priority is None and block in self._returned
                floor = max(floor, entry.priority, now + bonus if returned else floor)
                self._published[block] = entry._replace(priority=floor)
                self._released_at[block] = now
            self._drop(tenant, block)
        if entry and (stem := self._by_key.get(entry.parent)) is not None:  # of a branch; held
            parent = self._published[stem]
            self._published[stem] = parent._replace(priority=max(floor, parent.priority))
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
        for block in [block for block, entry in self._published.items() if entry.tenant == tenant]:
            self._withdraw(block, worth_keeping=False)

    def take_events(self) -> list[BlockEvent]:
        events, self._events = self._events, []
        return events

    def _publish(
        self, tenant: str, block: int, key: BlockHash, parent: int | None, priority: float
    ) -> int:
        """Returns the block to hold: a published twin, lest that go before our later blocks."""
        if (twin := self._by_key.get(key)) is not None:
            self._hold(tenant, twin)
            self._drop(tenant, block)
            return twin
        above = None if parent is None else self._published[parent]
        place = (above.key, above.depth + 1) if above else (NO_PARENT, 0)
        generation = self.shares.get(tenant, Share()).generation
        self._published[block] = entry = Entry(tenant, generation, key, *place, priority)
        self._by_key[key] = block
        self._events.append(BlockEvent(entry, stored=True))
        return block

    def _hold(self, tenant: str, block: int) -> int:
        if block not in self._holders:
            self.accounts.discard(tenant, block)
            self.accounts.held[tenant] += 1
        self._holders[block] += 1
        return block

    def _drop(self, tenant: str, block: int) -> None:
        count_down(self._holders, block)
        if block in self._holders:
            return
        count_down(self.accounts.held, tenant)
        if entry := self._published.get(block):
            self.accounts.add(tenant, block, entry.rank)
        else:
            self._free.append(block)

    def _vacant(self, tenant: str, victims: Iterator[str]) -> int:
        accounts = self.accounts
        at_cap = accounts.evictable(tenant) and accounts.usage(tenant) >= accounts.cap(tenant)
        if at_cap or not self._free:
            victim = accounts.first(tenant if at_cap else next(victims))
            if victim not in self._returned and self._published[victim].priority != SPARE:
                # Not from a priority that was put back, or the bonus would grow by as much.
                since = max(self._published[victim].priority, self._released_at[victim])
                age = max(0.0, self._clock() - since)
                self._lifetime += (age - self._lifetime) / 16
            self._withdraw(victim)
        return self._free.pop()

    def _withdraw(self, block: int, *, worth_keeping: bool = True) -> None:
        entry = self._published.pop(block)
        del self._by_key[entry.key]
        self._returned.discard(block)
        worth_keeping = worth_keeping and entry.priority != SPARE
        worth_keeping = worth_keeping and self.shares.get(entry.tenant, Share()).cap > 0
        self._events.append(BlockEvent(entry, False, block if worth_keeping else None))
        if block not in self._holders:
            self.accounts.discard(entry.tenant, block)
            self._free.append(block)
