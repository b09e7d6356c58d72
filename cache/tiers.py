"""The host and disk tiers under a device, and the best tier of every block that a replica has.

A block that one tier evicts moves to the next. Together the tiers never have a hole in a prefix:
losing a block drops its descendants. One thread does all the changing.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cache.blocks import Entry
from cache.keys import NO_PARENT, BlockHash
from cache.sealing import HEADER_BYTES, BadBlockError
from cache.shares import Accounts, Share
from cache.stores import Store

logger = logging.getLogger("ray.serve")

TIER_NAMES = ("device", "host", "disk")
DEVICE, HOST, DISK = range(3)
_NOTHING = memoryview(b"")


class Listing(NamedTuple):
    """A block's best tier changed. None: the replica no longer has it."""

    tenant: str
    key: BlockHash
    tier: int | None


class Match(NamedTuple):
    """How many of a prompt's leading blocks a replica has."""

    blocks: int
    in_memory: int  # of those, on the device or the host
    on_device: int
    seen: int = 0  # all that it has, if `blocks` is fewer for lack of a checkpoint after them


class Tier:
    def __init__(self, number: int, store: Store, total: int, shares: dict[str, Share]) -> None:
        self.number, self.store, self.total = number, store, total
        self.entries: dict[BlockHash, Entry] = {}
        self.accounts: Accounts[BlockHash] = Accounts(total, shares)

    def enter(self, entry: Entry) -> None:
        self.entries[entry.key] = entry
        self.accounts.add(entry.tenant, entry.key, entry.rank)

    def remove(self, key: BlockHash) -> None:
        if entry := self.entries.pop(key, None):
            self.accounts.discard(entry.tenant, key)
            self.store.delete(entry)

    def excess(self, tenant: str) -> Entry | None:
        """The next block to go, while the tenant is over its cap or the tier over its size."""
        if self.accounts.usage(tenant) <= self.accounts.cap(tenant):
            if len(self.entries) <= self.total:
                return None
            tenant = self.accounts.furthest_over()
        return self.entries[self.accounts.first(tenant)]


class Tiers:
    def __init__(self, block_bytes: int, stores: Mapping[int, tuple[Store, int]]) -> None:
        """`stores` has a store and a size in bytes for each tier that is in use."""
        self.best: dict[BlockHash, int] = {}  # other threads may read this, and `lower`'s sizes
        self.block_bytes, sealed_bytes = block_bytes, HEADER_BYTES + block_bytes
        self._shares: dict[str, Share] = {}
        self.lower = [
            Tier(number, store, size // store.footprint(sealed_bytes), self._shares)
            for number, (store, size) in sorted(stores.items())
        ]
        self._entries: dict[BlockHash, Entry] = {}
        self._on_device: set[BlockHash] = set()
        self._children: dict[BlockHash, set[BlockHash]] = defaultdict(set)
        self._listings: list[Listing] = []
        self._complained = False
        for tier in self.lower:
            for entry in sorted(tier.store.found(sealed_bytes), key=lambda entry: entry.depth):
                tier.enter(entry)
                if entry.parent != NO_PARENT and entry.parent not in self.best:
                    tier.remove(entry.key)
                self._settle(entry)
            self._shrink(tier, "")

    def stored(self, entry: Entry) -> None:
        """The device has the block. A copy on disk stays, since it would outlive us."""
        self._on_device.add(entry.key)
        for tier in self.lower:
            if tier.number == HOST:
                tier.remove(entry.key)
        self._settle(entry)

    def evicted(self, entry: Entry, payload: memoryview | None) -> None:
        self._on_device.discard(entry.key)
        self._put(self.lower if payload else [], entry, payload or _NOTHING)

    def read(self, keys: Sequence[BlockHash]) -> list[tuple[Entry, memoryview]]:
        """The leading `keys` that a lower tier has whole."""
        blocks = []
        for key in keys:
            tier = next((tier for tier in self.lower if key in tier.entries), None)
            if not tier or (payload := self._get(tier, entry := tier.entries[key])) is None:
                break
            blocks.append((entry, payload))
        return blocks

    def priority(self, key: BlockHash) -> float:
        """That with which the block left the device. Other threads may call this."""
        entry = self._entries.get(key)
        return entry.priority if entry else 0.0

    def entries(self, tenant: str) -> list[tuple[Entry, int]]:
        return [(e, self.best[key]) for key, e in self._entries.items() if e.tenant == tenant]

    def set_shares(self, shares: Mapping[str, Share]) -> None:
        self._shares.clear()
        self._shares.update(shares)
        for tier in self.lower:
            for entry in list(tier.entries.values()):
                if not self._is_current(entry):
                    tier.remove(entry.key)
                    self._settle(entry)
            for tenant in shares:
                self._shrink(tier, tenant)

    def persist(self, blocks: Iterable[tuple[Entry, memoryview]]) -> None:
        """Copy blocks to the disk, where they compete with the others by priority."""
        for entry, payload in blocks:
            self._put([tier for tier in self.lower if tier.number == DISK], entry, payload)

    def persist_host(self) -> None:
        if (host := self.lower[0]).number == HOST:
            present = (entry for entry in list(host.entries.values()) if entry.key in host.entries)
            self.persist((entry, host.store.get(entry, self.block_bytes)) for entry in present)

    def take_listings(self) -> list[Listing]:
        listings, self._listings = self._listings, []
        return listings

    def _is_current(self, entry: Entry) -> bool:
        share = self._shares.get(entry.tenant)
        return share is not None and share.generation == entry.generation

    def _put(self, tiers: Sequence[Tier], entry: Entry, payload: memoryview) -> None:
        if tiers:
            tier, known = tiers[0], entry.key in tiers[0].entries
            tier.enter(entry)
            self._settle(entry)
            self._shrink(tier, entry.tenant, {entry.key: payload})  # first, to stay within the size
            try:
                if known and entry.key in tier.entries:
                    tier.store.touch(entry)
                elif entry.key in tier.entries:
                    tier.store.put(entry, payload)
            except OSError as error:
                if not self._complained:
                    logger.warning("Dropping blocks that the disk doesn't take: %s", error)
                self._complained = True
                tier.remove(entry.key)
        self._settle(entry)

    def _shrink(
        self, tier: Tier, tenant: str, in_hand: Mapping[BlockHash, memoryview] = {}
    ) -> None:
        below = [other for other in self.lower if other.number > tier.number]
        while victim := tier.excess(tenant):
            payload = (
                (in_hand.get(victim.key) or tier.store.get(victim, self.block_bytes))
                if below
                else _NOTHING
            )
            tier.remove(victim.key)
            self._put(below, victim, payload)

    def _get(self, tier: Tier, entry: Entry) -> memoryview | None:
        try:
            return tier.store.get(entry, self.block_bytes)
        except (OSError, BadBlockError):
            tier.remove(entry.key)
            self._settle(entry)
            return None

    def _settle(self, changed: Entry) -> None:
        """Note the block's best tier. If it has none, its descendants are of no use."""
        pending = [changed]
        while pending:
            entry = pending.pop()
            key, lower = entry.key, (t.number for t in self.lower if entry.key in t.entries)
            tier = DEVICE if key in self._on_device else next(lower, None)
            if tier == self.best.get(key):
                continue
            self._listings.append(Listing(entry.tenant, key, tier))
            if tier is not None:
                self.best[key], self._entries[key] = tier, entry
                self._children[entry.parent].add(key)
                continue
            del self.best[key], self._entries[key]
            self._children[entry.parent].discard(key)
            if not self._children[entry.parent]:
                del self._children[entry.parent]
            for child in self._children.get(key, ()):
                for each in self.lower:
                    each.remove(child)
                pending.append(self._entries[child])
