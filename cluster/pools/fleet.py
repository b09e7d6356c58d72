"""A gateway's view of the pools: the replicas that it can use, and the models that they serve."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

from actors.config import ModelInfo
from actors.protocol import (
    SHARED,
    EngineClient,
    Hello,
    LinkAddress,
    ReplicaInfo,
    ReplicaLostError,
    model_of,
    owner_of,
    pool_name,
    prefill_of,
)
from actors.replica.link_client import LinkClient
from cache.load_reports import LoadReports
from cache.shares import Share
from cluster.control.sizing import pool_ranges
from cluster.errors import HopelessError, UnavailableError
from cluster.images.limits import ImageLimits
from cluster.pools.models import KnownModel, ReadTokenizer
from cluster.routing.inflight import InflightTracker
from cluster.tenants.registry import Registry
from cluster.text.tokenizer import ServedModel

logger = logging.getLogger("ray.serve")

ANSWER_SECONDS = 5.0


@dataclass
class Member:
    """A replica that has answered."""

    info: ReplicaInfo
    model: ServedModel
    inflight: InflightTracker
    pool: "Pool"
    client: EngineClient
    shares: dict[str, Share]  # as it was last told them


class Watch(Protocol):
    """One pool's running replicas."""

    live: dict[str, Hello]
    stop: Callable[[], None]


class Pool:
    def __init__(self, name: str, watch: Watch) -> None:
        self.name, self.watch = name, watch
        self.met: dict[str, Member] = {}  # distrusted ones too, whose requests may still be running
        self._members: dict[str, Member] = {}
        # A link closes when its replica ends, and until then serves the requests that drain.
        self.clients = WeakValueDictionary[str, EngineClient]()

    def members(self) -> dict[str, Member]:
        if not self.met.keys() <= (live := self.watch.live.keys()):
            self.met = {id: member for id, member in self.met.items() if id in live}
            self._members = {id: member for id, member in self._members.items() if id in live}
        return self._members

    def model(self) -> ServedModel:
        """During a change, that of most replicas, and of two such the newer."""
        models = [member.model for member in reversed(self._members.values())]
        counts = Counter(model.info.fingerprint for model in models)
        return max(models, key=lambda model: counts[model.info.fingerprint])

    def add(self, member: Member) -> None:
        self._members[member.info.id] = self.met[member.info.id] = member

    def trusts(self, replica: str) -> bool:
        return replica in self._members

    def distrust(self, replica: str) -> None:
        """Stop using a replica until it answers again."""
        self._members.pop(replica, None)


class Fleet:
    """`model` is a key of the catalog, wherever it is a string."""

    def __init__(
        self,
        registry: Registry,
        read_tokenizer: ReadTokenizer,
        watch: Callable[[str], Watch],
        connect: Callable[[LinkAddress], EngineClient] = LinkClient,
        image_limits: ImageLimits | None = None,
    ) -> None:
        self._watch, self._connect = watch, connect
        self._image_limits = image_limits or ImageLimits()
        self.targets: dict[str, int] = {}
        self.pools: dict[str, Pool] = {}
        self.failures: Container[str] = ()  # the pools that can't load their model
        self.registry, self._read_tokenizer = registry, read_tokenizer
        self._known: dict[str, KnownModel] = {}
        self._waiting: set[str] = set()
        self._errands: dict[str, asyncio.Task[None]] = {}  # at most one per replica

    def follow(self, targets: dict[str, int]) -> None:
        """Take the pools' targets, and start on any replica that is new or has outdated shares."""
        self.targets = targets
        self._follow_catalog()
        for name in self.pools.keys() - targets.keys():
            self.pools[name].members()  # which forgets those that have left
            owned = owner_of(name) == SHARED or owner_of(name) in self.registry.tenants
            if not (self.pools[name].met or (owned and model_of(name) in self._known)):
                self.pools.pop(name).watch.stop()
        for name in targets:
            if name not in self.pools:
                self.pools[name] = Pool(name, self._watch(name))
            pool, shares = self.pools[name], self.registry.shares(name)
            members = pool.members()
            for replica in pool.watch.live.keys() - self._errands.keys():
                if replica not in members or members[replica].shares != shares:
                    self._errands[replica] = asyncio.create_task(self._attend(pool, replica))

    def _follow_catalog(self) -> None:
        """A model whose source or template has changed is learned anew, from each replica."""
        models = self.registry.models
        stale = {k for k, old in self._known.items() if k not in models or not old.is_of(models[k])}
        for key in stale:
            del self._known[key]
        for key in models.keys() - self._known.keys():
            self._known[key] = KnownModel(models[key], self._read_tokenizer, self._image_limits)
        for key, known in self._known.items():
            known.follow_engine(models[key])
        for name, pool in self.pools.items():
            for replica in pool.met if model_of(name) in stale else ():
                pool.distrust(replica)

    async def briefed(self) -> None:
        """Wait, for a moment at most, until the replicas have their latest shares."""
        if self._errands:
            await asyncio.wait(self._errands.values(), timeout=1)

    def members(self, pool: str) -> dict[str, Member]:
        """Those of a pool that is wanted. The others are about to leave."""
        return self.pools[pool].members() if self.targets.get(pool) else {}

    def pool_names(self, tenant: str, model: str = "") -> list[str]:
        """The pools that may serve a tenant, best first."""
        if not (known := self.registry.tenants.get(tenant)):
            return []
        own = [name] if (name := pool_name(model, tenant)) in self.targets else []
        return own if known.settings.isolated else [*own, pool_name(model, SHARED)]

    def holders(self, tenant: str, info: ModelInfo, model: str = "") -> dict[str, Member]:
        """The replicas, of either role, that may have the tenant's blocks."""
        return {
            id: member
            for name in self.pool_names(tenant, model)
            for id, member in (self.members(name) | self.members(prefill_of(name))).items()
            if member.model.info.fingerprint == info.fingerprint
        }

    def serving(self, tenant: str, model: str = "") -> Pool | None:
        return next(
            (self.pools[n] for n in self.pool_names(tenant, model) if self.members(n)), None
        )

    def can_serve(self, tenant: str, model: str = "") -> bool:
        """Now, or with a replica that its request would start."""
        if self.serving(tenant, model):
            return True
        ranges = pool_ranges(self.registry)
        bounds = [ranges[name] for name in self.pool_names(tenant, model) if name in ranges]
        return any(each.min == 0 < each.max for each in bounds)

    def known(self, model: str = "") -> ServedModel | None:
        """As a replica last described it, even if none is left."""
        if model in self._known and (latest := self._known[model].latest):
            return latest
        # Its engine's settings have changed, and these replicas haven't been replaced.
        return next((m.model for m in self.everyone() if model_of(m.pool.name) == model), None)

    def task_of(self, model: str) -> str | None:
        if not (known := self.known(model)):
            return None
        return known.info.pooling.task if known.info.pooling else "generate"

    def everyone(self) -> list[Member]:
        return [member for pool in self.targets for member in self.members(pool).values()]

    async def wait_for_pool(self, tenant: str, model: str = "") -> Pool:
        began = time.monotonic()
        while not (pool := self.serving(tenant, model)):
            settings = self.registry.check_use(tenant, model).settings
            names, ranges = self.pool_names(tenant, model), pool_ranges(self.registry)
            of_model = f" of {model!r}" if model else ""
            if not (names := [name for name in names if name not in ranges or ranges[name].max]):
                raise UnavailableError(
                    f"neither {tenant!r} nor the shared pool has replicas{of_model}"
                )
            # The default model's requests wait for its next attempt to load.
            hopeful = [name for name in names if not model or name not in self.failures]
            self._waiting.add((hopeful or names)[0])  # One that has failed is then tried again.
            if not hopeful:
                problem = f"the model {model!r} failed to load; the cluster's status says why"
                raise HopelessError(problem, code="model_failed")
            if time.monotonic() - began > settings.queue_timeout:
                raise UnavailableError(
                    f"no replica{of_model} is ready for {tenant!r}; see the status"
                )
            await asyncio.sleep(0.1)
        return pool

    def take_waiting(self) -> set[str]:
        """The pools that a request has waited for since the last call."""
        waiting, self._waiting = self._waiting, set()
        return waiting

    async def ask(self, members: Iterable[Member], method: str, *args: object) -> list[Any]:
        """The answers of the replicas that give one in time."""
        answers = await asyncio.gather(*(_ask(m.client, method, *args) for m in members))
        return [answer for answer in answers if answer is not None]

    async def exchange_load(self, reports: LoadReports, gateway: str) -> None:
        """Trade counts with the other gateways, so that all route by the whole load."""
        members = {member.info.id: member for member in self.everyone()}
        latest = {}
        try:
            own = {id: (*m.inflight.load, m.inflight.adapters) for id, m in members.items()}
            latest = await reports.exchange("routed", gateway, own)
        finally:
            for id, member in members.items():
                told = [
                    report[id] for who, report in latest.items() if who != gateway and id in report
                ]
                member.inflight.elsewhere = sum(t[0] for t in told), sum(t[1] for t in told)
                for _, _, adapters in told:
                    member.inflight.note_adapters(adapters)

    async def _attend(self, pool: Pool, replica: str) -> None:
        try:
            known = self._known.get(model := model_of(pool.name))
            member = pool.members().get(replica) or (
                known and await self._meet(pool, replica, known)
            )
            while member and member.shares != (shares := self.registry.shares(pool.name)):
                await member.client.rpc("set_shares", shares)
                member.shares = shares
            if member and known is self._known.get(model):  # or it has changed meanwhile
                pool.add(member)
            else:
                await asyncio.sleep(0.5)
        except ReplicaLostError:
            pass
        except Exception:
            logger.exception("Can't use replica %s.", replica)
            await asyncio.sleep(ANSWER_SECONDS)
        finally:
            del self._errands[replica]

    async def _meet(self, pool: Pool, replica: str, known: KnownModel) -> Member | None:
        if not (hello := pool.watch.live.get(replica)):
            return None
        if not (client := pool.clients.get(replica)):
            client = pool.clients[replica] = self._connect(hello.address)
        info: ReplicaInfo | None = await _ask(client, "describe")
        if not info or info.source != known.source:  # The old model's replicas linger a moment.
            return None
        model, settings = await known.served_by(client, info.model), info.model.settings
        if member := pool.met.get(replica):  # Its requests may still be running.
            member.model = model
            return member
        inflight = InflightTracker(
            replica, settings.kv_blocks, settings.max_adapters, info.model.cache
        )
        return Member(info, model, inflight, pool, client, {})


async def _ask(client: EngineClient, method: str, *args: object) -> Any:
    """None if it doesn't answer in time."""
    with contextlib.suppress(ReplicaLostError, TimeoutError):
        async with asyncio.timeout(ANSWER_SECONDS):
            return await client.rpc(method, *args)
