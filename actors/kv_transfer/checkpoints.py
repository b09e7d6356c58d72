"""Fetches a prefix that is of use only whole: with its checkpoint, or with all an encoder's input.

The request starts at the end of that prefix, holding the places of all that is missing. If any of
it can't be had, the request starts again, from what this replica has.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from actors.engine.core import Engine
from actors.engine.request import Missing, RequestState
from actors.kv_transfer.offloader import KVOffloader
from actors.protocol import LinkAddress, Peer
from cache.chains import Holder
from cache.keys import BlockHash
from cache.sealing import BadBlockError
from cache.tiers import DEVICE, TIER_NAMES


class CheckpointFetcher:
    def __init__(
        self, engine: Engine, offloader: KVOffloader, reach: Callable[[LinkAddress], Holder]
    ) -> None:
        self._engine, self._offloader, self._reach = engine, offloader, reach

    async def fetch(self, request: RequestState, missing: Missing, peer: Peer | None) -> None:
        """Fill the blocks. Raises what a transfer does."""
        keys, done, sources = [key for key, _ in missing], 0, dict[BlockHash, str]()
        while done < len(keys):
            batch = await self._read(peer, keys[done : done + self._offloader.batch], sources)
            blocks = [block for _, block in missing[done : done + len(batch)]]
            if not await self._engine.call(partial(self._write, request, missing, blocks, batch)):
                raise BadBlockError("the checkpoint, or a block before it, is gone")
            done += len(batch)
        # Blocks that were on the device were no hit without the checkpoint, and count as its.
        last = sources[keys[-1]]
        chain = request.keys[: request.computed // self._engine.scheduler.config.block_size]
        request.fetched = [sources.get(key, last) for key in chain]

    async def _read(
        self, peer: Peer | None, keys: list[BlockHash], sources: dict[BlockHash, str]
    ) -> list[memoryview]:
        offloader = self._offloader
        tier = offloader.tiers.best.get(keys[0], DEVICE)
        read = await self._engine.call(partial(offloader.read, keys, 0))
        batch, source = (
            [payload for _, payload in await asyncio.wrap_future(read)],
            TIER_NAMES[tier],
        )
        if not batch and peer:
            batch = await offloader.unseal(keys, await self._reach(peer.address).export(keys, 0))
            source = "prefill" if peer.prefilled else "peer"
        sources |= dict.fromkeys(keys[: len(batch)], source)
        return batch

    def _write(
        self, request: RequestState, missing: Missing, blocks: list[int], batch: list[memoryview]
    ) -> bool:
        return bool(batch) and request.missing is missing and self._offloader.write(blocks, batch)
