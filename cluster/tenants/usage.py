"""What each tenant has used, and what that cost. No request counts twice.

Money is never stored. Tokens are counted under the prices that they had, so a cost is exact, keeps
its value when the prices change, and can't overflow one of Redis's integers.
"""

import asyncio
import contextlib
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any, Literal

from redis.asyncio import Redis

from cache.connection import REDIS_ERRORS
from cluster.config.prices import Prices, TokenPrices
from cluster.config.tenants import ServiceTier
from cluster.protocol.results import Tokens
from cluster.stored import reachable

FLUSH_SECONDS = 0.1
Grouping = Literal["day", "month", "key", "model", "service_tier"]
FINISHED = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
COUNTS = (*FINISHED, *(f"cancelled_{metric}" for metric in FINISHED))
AMOUNTS = ("cost", "cancelled_cost", "cache_savings", "replica_seconds")
METRICS = (*COUNTS, *AMOUNTS)

# A tenant's two hashes, as `_ADD` numbers them. The second repeats little enough to be polled.
_USAGE = 1  # from `DAY KEY TIER PRICES METRIC MODEL` to a count. Only the model may hold spaces.
_SPENT = 2  # from `MONTH PRICE` to the tokens at that price
_FREE = "0/0/0"

# A batch may be sent again when its answer was lost, so its number is stored with it.
_ADD = """
if tonumber(redis.call('GET', KEYS[3]) or 0) >= tonumber(ARGV[1]) then return end
redis.call('SET', KEYS[3], ARGV[1], 'EX', 7 * 86400)
for i = 2, #ARGV, 3 do redis.call('HINCRBY', KEYS[tonumber(ARGV[i])], ARGV[i + 1], ARGV[i + 2]) end
"""

Batch = Counter[tuple[int, str]]  # by hash and field


def today() -> date:
    return datetime.now(UTC).date()


def this_month() -> str:
    return today().isoformat()[:7]


class Meter:
    """Counts in memory, and moves the counts to Redis in batches, now or when it is back."""

    def __init__(
        self, redis: Redis, prefix: str, gateways: int = 1, prices: Prices | None = None
    ) -> None:
        self._redis, self._prefix, self._add = redis, prefix, redis.register_script(_ADD)
        self._index, self._revisions = f"{prefix}:usage:1", f"{prefix}:usage:2"
        self._prices = prices or Prices()
        self._writer, self._batch = secrets.token_hex(8), 0
        self._unsealed: dict[str, Batch] = defaultdict(Counter)  # by tenant, as are the next three
        self._sealed: dict[str, Batch] = {}
        self._spent: dict[str, Counter[str]] = defaultdict(Counter)  # as last read, and ours since
        self._read_at: dict[str, object] = {}  # the revision
        self._flushing, self._counted = asyncio.Lock(), asyncio.Event()
        self._lag = 3 * FLUSH_SECONDS * (gateways > 1)  # of the others' counts

    def count(
        self,
        tenant: str,
        key: str,
        tier: ServiceTier,
        tokens: Tokens,
        *,
        finished: bool,
        model: str = "",
        own_prices: Prices | None = None,
    ) -> None:
        """`own_prices` are the model's, if it has any."""
        prices, batch = self._prices_at(tier, own_prices), self._unsealed[tenant]
        group = f"{today()} {key} {tier} {'/'.join(map(str, prices))}"
        for metric, amount in zip(FINISHED, (1, *tokens), strict=True):
            batch[_USAGE, f"{group} {'' if finished else 'cancelled_'}{metric} {model}"] += amount
        priced = tokens.prompt - tokens.cached, tokens.cached, tokens.completion
        for price, amount in zip(prices, priced, strict=True):
            if price:
                batch[_SPENT, field := f"{this_month()} {price}"] += amount
                self._spent[tenant][field] += amount
        self._counted.set()

    def count_replicas(self, tenant: str, seconds: float, model: str = "") -> None:
        field = f"{today()} pool none {_FREE} replica_milliseconds {model}"
        self._unsealed[tenant][_USAGE, field] += round(1000 * seconds)
        self._counted.set()

    def spent(self, tenant: str) -> Decimal:
        """This month, by a tenant that `read_spending` is given. It doesn't ask Redis."""
        month, total = this_month(), Decimal(0)
        for field, tokens in self._spent.get(tenant, Counter()).items():
            if field.startswith(month):
                total += Decimal(field.split()[1]) * tokens
        return total.scaleb(-6)

    async def read_spending(self, tenants: Sequence[str]) -> None:
        """Catch up with what these have spent through other gateways, and forget the rest."""
        async with self._flushing:  # or a batch on its way would count twice, or not at all
            for name in (self._spent.keys() | self._read_at.keys()) - {*tenants}:
                self._spent.pop(name, None)
                self._read_at.pop(name, None)
            revisions = await self._redis.hmget(self._revisions, tenants) if tenants else []
            for name, revision in zip(tenants, revisions, strict=True):
                if self._read_at.get(name, "never") != revision:
                    spent = await self._read(self._spending(name))
                    for batch in self._sealed.get(name), self._unsealed.get(name):
                        spent.update({f: n for (to, f), n in (batch or {}).items() if to == _SPENT})
                    self._spent[name], self._read_at[name] = spent, revision

    async def flush_soon(self) -> None:
        """Wait for something to write, and a moment for more."""
        if not self._sealed:
            await self._counted.wait()
        await asyncio.sleep(FLUSH_SECONDS)
        await self.flush()

    async def flush(self) -> None:
        async with self._flushing:
            await self._send()  # what an earlier call left
            self._sealed, self._unsealed = self._unsealed, defaultdict(Counter)
            self._batch += 1
            self._counted.clear()
            await self._send()

    async def close(self) -> None:
        with contextlib.suppress(*REDIS_ERRORS):
            await self.flush()

    async def catch_up(self) -> None:
        """Return once Redis has what every gateway had counted."""
        await asyncio.gather(self.flush(), asyncio.sleep(self._lag))

    async def export(self, tenant: str) -> dict[str, Counter[str]]:
        return {part: await self._read(name) for part, name in self._hashes(tenant).items()}

    async def restore(self, tenant: str, saved: Mapping[str, Mapping[str, int]], id: str) -> None:
        """Add what `export` gave, unless it was added under this id before."""
        await self._redis.sadd(self._index, tenant)
        for part, name in self._hashes(tenant).items():
            amounts = [each for field, n in saved[part].items() for each in (_USAGE, field, n)]
            await self._add([name, name, f"{name}:{id}"], [1, *amounts])
            await self._redis.persist(f"{name}:{id}")
        await self._redis.hset(self._revisions, tenant, secrets.token_hex(8))

    async def tenants(self) -> list[str]:
        """Those that have any usage, deleted ones too."""
        return [name.decode() for name in await self._redis.smembers(self._index)]  # type: ignore[union-attr]

    async def report(
        self,
        tenants: Iterable[str],
        by: Sequence[Grouping] = (),
        start: date = date.min,
        end: date = date.max,
        *,
        everyone: bool = False,
        default_model: str = "",
    ) -> list[dict[str, Any]]:
        """A row for each tenant and each group of `by`, over the days from `start` to `end`.

        What was counted without a model's name is the `default_model`'s.
        """
        with reachable("Redis, which stores usage,"):
            await self.catch_up()
            names = sorted({*tenants, *(await self.tenants() if everyone else ())})
            stored = {name: await self._usage_of(name) for name in names}
        days = start.isoformat(), end.isoformat()
        return await asyncio.to_thread(_rows, stored, by, *days, default_model)

    def _prices_at(self, tier: ServiceTier, own: Prices | None) -> TokenPrices:
        if own is None:
            return self._prices.at(tier)
        factors = self._prices.service_tiers | own.service_tiers
        return own.model_copy(update={"service_tiers": factors}).at(tier)

    async def _usage_of(self, tenant: str) -> Counter[str]:
        usage = await self._read(self._name(tenant))
        for field, amount in (await self._read(self._name(tenant, format=2))).items():
            usage[f"{field} "] += amount
        for field, amount in (await self._read(self._name(tenant, format=1))).items():
            day, key, metric = field.split()
            usage[f"{day} {key} unknown {_FREE} {metric} "] += amount
        return usage

    async def _read(self, name: str) -> Counter[str]:
        stored: dict[Any, Any] = await self._redis.hgetall(name)
        return Counter({field.decode(): int(amount) for field, amount in stored.items()})

    async def _send(self) -> None:
        for tenant, batch in list(self._sealed.items()):
            name = self._name(tenant)
            amounts = [part for place, amount in batch.items() for part in (*place, amount)]
            await self._redis.sadd(self._index, tenant)
            keys = [name, self._spending(tenant), f"{name}:{self._writer}"]
            await self._add(keys, [self._batch, *amounts])
            await self._redis.hset(self._revisions, tenant, secrets.token_hex(8))
            del self._sealed[tenant]

    def _hashes(self, tenant: str) -> dict[str, str]:
        formats = {str(format): self._name(tenant, format) for format in (1, 2, 3)}
        return formats | {"spent": self._spending(tenant)}

    def _spending(self, tenant: str) -> str:
        """Shared with gateways that write format 2, so that each sees what the other has spent."""
        return f"{self._name(tenant, format=2)}:spent"

    def _name(self, tenant: str, format: int = 3) -> str:
        return f"{self._prefix}:usage:{format}:{{{tenant}}}"


def _rows(
    stored: Mapping[str, Counter[str]], by: Sequence[Grouping], start: str, end: str, default: str
) -> list[dict[str, Any]]:
    groups = defaultdict[tuple[str, ...], dict[str, Counter[str]]](lambda: defaultdict(Counter))
    for tenant, fields in stored.items():
        if not by:
            groups[tenant,] = defaultdict(Counter)
        for field, amount in fields.items():
            day, key, tier, prices, metric, model = field.split(" ", 5)
            if start <= day <= end:
                labels = {"day": day, "month": day[:7], "key": key, "service_tier": tier}
                labels["model"] = model or default
                groups[tenant, *(labels[each] for each in by)][prices][metric] += amount
    return [
        dict(zip(("tenant", *by), group, strict=True)) | _totals(groups[group])
        for group in sorted(groups)
    ]


def _totals(by_prices: Mapping[str, Counter[str]]) -> dict[str, Any]:
    totals: dict[str, Any] = dict.fromkeys(COUNTS, 0) | dict.fromkeys(AMOUNTS, Decimal(0))
    for text, counts in by_prices.items():
        each = TokenPrices(*(Decimal(price).scaleb(-6) for price in text.split("/")))
        for metric in COUNTS:
            totals[metric] += counts[metric]
        for kind in "", "cancelled_":
            prompt, cached, output = (counts[kind + metric] for metric in FINISHED[1:])
            saved = cached * (each.input - each.cached_input)
            cost = prompt * each.input - saved + output * each.output
            totals["cost"] += cost
            totals["cancelled_cost"] += cost if kind else 0
            totals["cache_savings"] += saved
        totals["replica_seconds"] += Decimal(counts["replica_milliseconds"]).scaleb(-3)
    return totals
