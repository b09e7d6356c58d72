"""Another replica's blocks, as a `Holder`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from actors.protocol import ReplicaLostError, WrongReplicaError
from cache.blocks import Entry
from cache.chains import Chain
from cache.keys import BlockHash
from cache.sealing import BadBlockError

TRANSFER_ERRORS = (ReplicaLostError, WrongReplicaError, BadBlockError, TimeoutError)


class PoolCalls(Protocol):
    def live(self) -> set[str]:
        """The pool's serving replicas."""

    async def call(self, replica: str, method: str, *args: object, timeout: float) -> Any: ...


@dataclass(frozen=True)
class Remote:
    """Each method is `KVOffloader`'s."""

    calls: PoolCalls
    replica: str
    fingerprint: str
    timeout: float = 10.0  # of each call

    async def export(self, keys: Sequence[BlockHash], start: int) -> list[bytes]:
        return list(await self._call("export", keys, start))

    async def insert(self, chain: Chain, start: int, sealed: Sequence[bytes]) -> int:
        return int(await self._call("insert", chain, start, sealed))

    async def hottest(self, tenant: str | None, blocks: int) -> list[Chain]:
        return list(await self._call("hottest", tenant, blocks))

    async def locate(self, chains: Sequence[Sequence[BlockHash]]) -> list[list[int]]:
        return list(await self._call("locate", chains))

    async def entries(self, tenant: str) -> list[tuple[Entry, int]]:
        return list(await self._call("entries", tenant))

    async def set_shares(self, shares: object) -> None:
        await self._call("set_shares", shares)

    async def _call(self, method: str, *args: object) -> Any:
        address = self.replica, self.fingerprint, method
        return await self.calls.call(
            self.replica, "offloader", *address, *args, timeout=self.timeout
        )
