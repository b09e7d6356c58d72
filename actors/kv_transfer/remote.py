"""Another replica's blocks, as a `Holder`."""

from collections.abc import Sequence
from dataclasses import dataclass

from actors.protocol import EngineClient, ReplicaLostError
from cache.chains import Chain
from cache.keys import BlockHash
from cache.sealing import BadBlockError

TRANSFER_ERRORS = (ReplicaLostError, BadBlockError, TimeoutError)


@dataclass(frozen=True)
class Remote:
    client: EngineClient

    async def export(self, keys: Sequence[BlockHash], start: int) -> list[memoryview]:
        return list(await self.client.rpc("export", keys, start))

    async def insert(self, chain: Chain, start: int, sealed: Sequence[bytes | memoryview]) -> int:
        return int(await self.client.rpc("insert", chain, start, sealed))

    async def hottest(self, tenant: str | None, blocks: int) -> list[Chain]:
        return list(await self.client.rpc("hottest", tenant, blocks))
