"""Where results wait to be collected: the interface, and a store in one process's memory.

A result is a head, written first; items, which are only ever added; and an end, written once.
All three are opaque bytes. A store that can't be reached raises `OSError`.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

OVERHEAD_BYTES = 256  # counted for each result, beside its content


class QuotaError(Exception):
    pass


class Page(NamedTuple):
    items: list[bytes]
    length: int  # of all the items so far
    end: bytes | None


@runtime_checkable
class ResultStore(Protocol):
    """A key means nothing under another owner. A result vanishes `ttl` seconds after it is set."""

    async def create(self, owner: str, key: str, head: bytes, ttl: float, quota: int) -> bool:
        """False if the key exists. Raises `QuotaError` if the owner would pass `quota` bytes."""

    async def append(self, owner: str, key: str, offset: int, items: Sequence[bytes]) -> bool:
        """Add to an unfinished result of exactly `offset` items, so that one writer wins.

        Returns whether these items are now at `offset`. Repeating a call is therefore safe.
        """

    async def finish(self, owner: str, key: str, end: bytes, ttl: float) -> bool:
        """Returns whether this is the result's end. Only the first is."""

    async def head(self, owner: str, key: str) -> bytes | None: ...

    async def read(self, owner: str, key: str, offset: int, limit: int) -> Page | None: ...

    async def remove(self, owner: str, key: str) -> bool: ...

    async def keys(self, owner: str, prefix: str = "") -> list[str]: ...


@dataclass
class _Result:
    head: bytes
    expiry: float
    size: int = 0
    items: list[bytes] = field(default_factory=list)
    end: bytes | None = None


class MemoryResults:
    """Implements `ResultStore`. Past `max_bytes` in all, it takes no new results."""

    def __init__(
        self, max_bytes: int = 1 << 30, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_bytes, self._clock = int(max_bytes), clock
        self._results: dict[str, dict[str, _Result]] = {}
        self._used: dict[str, int] = {}
        self._swept = clock()

    async def create(self, owner: str, key: str, head: bytes, ttl: float, quota: int) -> bool:
        if self._find(owner, key):
            return False
        size = len(head) + OVERHEAD_BYTES
        if not self._fits(owner, size, quota) or self._clock() > self._swept + 60:
            self._sweep()
        if not self._fits(owner, size, quota):
            raise QuotaError
        self._results.setdefault(owner, {})[key] = result = _Result(head, self._clock() + ttl)
        self._charge(owner, result, size)
        return True

    async def append(self, owner: str, key: str, offset: int, items: Sequence[bytes]) -> bool:
        if not (result := self._find(owner, key)):
            return False
        if result.end is None and len(result.items) == offset:
            result.items += items
            self._charge(owner, result, sum(map(len, items)))
        return result.items[offset : offset + len(items)] == list(items)

    async def finish(self, owner: str, key: str, end: bytes, ttl: float) -> bool:
        if not (result := self._find(owner, key)):
            return False
        if result.end is None:
            result.end, result.expiry = end, self._clock() + ttl
            self._charge(owner, result, len(end))
        return result.end == end

    async def head(self, owner: str, key: str) -> bytes | None:
        return result.head if (result := self._find(owner, key)) else None

    async def read(self, owner: str, key: str, offset: int, limit: int) -> Page | None:
        if not (result := self._find(owner, key)):
            return None
        return Page(result.items[offset : offset + limit], len(result.items), result.end)

    async def remove(self, owner: str, key: str) -> bool:
        if found := self._find(owner, key):
            self._drop(owner, key)
        return found is not None

    async def keys(self, owner: str, prefix: str = "") -> list[str]:
        keys = list(self._results.get(owner, ()))
        return [key for key in keys if key.startswith(prefix) and self._find(owner, key)]

    def _find(self, owner: str, key: str) -> _Result | None:
        result = self._results.get(owner, {}).get(key)
        if result and result.expiry <= self._clock():
            self._drop(owner, key)
            return None
        return result

    def _fits(self, owner: str, size: int, quota: int) -> bool:
        room = min(quota - self._used.get(owner, 0), self._max_bytes - sum(self._used.values()))
        return size <= room

    def _charge(self, owner: str, result: _Result, size: int) -> None:
        result.size += size
        self._used[owner] = self._used.get(owner, 0) + size

    def _drop(self, owner: str, key: str) -> None:
        self._used[owner] -= self._results[owner].pop(key).size

    def _sweep(self) -> None:
        self._swept = self._clock()
        for owner, results in self._results.items():
            for key in list(results):
                self._find(owner, key)
