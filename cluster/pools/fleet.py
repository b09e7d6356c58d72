"""A gateway's view of the pools: the replicas that it can use, and the model that they serve."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass

from actors.messages import ReplicaCard, WrongModelError
from actors.settings import ModelCard
from actors.source import ModelSource
from cluster.errors import UnavailableError
from cluster.pools.pinning import PinnedCalls, ReplicaLostError
from cluster.routing.ledger import Ledger
from cluster.tenants.settings import SHARED
from cluster.text.tokenizer import Tokenizer

logger = logging.getLogger("ray.serve")

REPLICA_WAIT_SECONDS = 60.0  # that a request waits for a pool that has no replica yet
DESCRIBE_SECONDS = 5.0


@dataclass(frozen=True)
class ServedModel:
    card: ModelCard
    tokenizer: Tokenizer


@dataclass(frozen=True)
class Member:
    """A replica that has answered, and has not failed since."""

    card: ReplicaCard
    model: ServedModel
    ledger: Ledger
    calls: PinnedCalls


class Pool:
    def __init__(self, name: str) -> None:
        self.calls = PinnedCalls(name)
        self._members: dict[str, Member] = {}

    def members(self) -> dict[str, Member]:
        """Oldest first."""
        live = self.calls.live()
        self._members = {id: member for id, member in self._members.items() if id in live}
        return self._members

    def add(self, member: Member) -> None:
        self._members[member.card.id] = member

    def distrust(self, replica: str) -> None:
        """Stop using a replica until it answers again."""
        self._members.pop(replica, None)


class Fleet:
    def __init__(self, source: ModelSource) -> None:
        self.targets: dict[str, int] = {}
        self.pools: dict[str, Pool] = {}
        self._source = source
        self._tokenizers: dict[str, Tokenizer] = {}  # by model fingerprint
        self._loading = asyncio.Lock()
        self._greeting: dict[str, asyncio.Task[None]] = {}

    def follow(self, targets: dict[str, int]) -> None:
        """Take the pools' targets, and start meeting any replica that is new."""
        self.targets = targets
        for name in targets:
            if name not in self.pools:
                self.pools[name] = Pool(name)
            pool = self.pools[name]
            for replica in pool.calls.live() - pool.members().keys() - self._greeting.keys():
                self._greeting[replica] = asyncio.create_task(self._greet(pool, replica))

    def members(self, pool: str) -> dict[str, Member]:
        """Those of a pool that is wanted. The others are about to leave."""
        return self.pools[pool].members() if self.targets.get(pool) else {}

    def serving(self, tenant: str) -> Pool | None:
        """The tenant's own pool, or the shared one until that has a replica."""
        return next((self.pools[name] for name in (tenant, SHARED) if self.members(name)), None)

    async def wait_for_pool(self, tenant: str) -> Pool:
        deadline = time.monotonic() + REPLICA_WAIT_SECONDS
        while not (pool := self.serving(tenant)):
            wanted = self.targets.get(tenant) or self.targets.get(SHARED)
            if not wanted or time.monotonic() > deadline:
                cause = "see the cluster's status" if wanted else "its pool and shared have none"
                raise UnavailableError(f"no replica can serve tenant {tenant!r}: {cause}")
            await asyncio.sleep(0.05)
        return pool

    async def describe(self, members: Iterable[Member]) -> list[ReplicaCard]:
        """Fresh cards of the replicas that answer in time."""
        cards = await asyncio.gather(*(_describe(m.calls, m.card.id) for m in members))
        return [card for card in cards if card]

    async def _greet(self, pool: Pool, replica: str) -> None:
        try:
            card = await _describe(pool.calls, replica)
            # After a change of model, the old one's replicas linger for a moment.
            if card and card.source == self._source:
                model = ServedModel(card.model, await self._tokenizer(pool.calls, card))
                pool.add(Member(card, model, Ledger(replica, card.model.kv_blocks), pool.calls))
        except (ReplicaLostError, WrongModelError):
            pass
        except Exception:
            logger.exception("Can't use replica %s.", replica)
            await asyncio.sleep(DESCRIBE_SECONDS)
        finally:
            del self._greeting[replica]

    async def _tokenizer(self, calls: PinnedCalls, card: ReplicaCard) -> Tokenizer:
        fingerprint = card.model.fingerprint
        async with self._loading:
            if fingerprint not in self._tokenizers:
                files = await calls.call(card.id, "tokenizer", fingerprint, timeout=30)
                self._tokenizers[fingerprint] = await asyncio.to_thread(Tokenizer, files)
        return self._tokenizers[fingerprint]


async def _describe(calls: PinnedCalls, replica: str) -> ReplicaCard | None:
    with contextlib.suppress(ReplicaLostError):
        card: ReplicaCard = await calls.call(replica, "describe", timeout=DESCRIBE_SECONDS)
        if card.id == replica:
            return card
    return None
