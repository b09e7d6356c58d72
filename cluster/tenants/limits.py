"""Requests and tokens per minute, and requests at once: reserved at admission, settled at the end.

Each rate is a bucket that holds a minute's worth and refills steadily. The buckets live in Redis.
While it is away, each gateway keeps its own, of its share of the size.
"""

import math
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple

from redis.asyncio import Redis

from cache.connection import Breaker
from cluster.config.tenants import UNLIMITED
from cluster.errors import RateLimitError
from cluster.tenants.records import Tenant

LEASE_SECONDS = 15  # that a dead gateway's requests still count as running
REDIS_SECONDS = 0.25  # Giving up on it loosens a limit, so wait longer than usual.

# Takes `requests` and `tokens` (negative to give back) from the buckets. With `check` it does so
# only if all three limits allow it, and then leases a place among the running. With no `id` it
# only says whether it would.
_TAKE = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local rpm, tpm, concurrent, requests, tokens, check, lease, id = unpack(ARGV)
rpm, tpm, requests, tokens = tonumber(rpm), tonumber(tpm), tonumber(requests), tonumber(tokens)
local old = redis.call('HMGET', KEYS[1], 'requests', 'tokens', 'at')
local minutes = math.max(0, now - (old[3] or now)) / 60
local used_requests = math.max(0, (old[1] or 0) - minutes * rpm)
local used_tokens = math.max(0, (old[2] or 0) - minutes * tpm)
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)
local running = redis.call('ZCARD', KEYS[2])
local allowed = check == '0' or (used_requests + requests <= rpm and used_tokens + tokens <= tpm
  and running < tonumber(concurrent))
if allowed then
  used_requests, used_tokens = used_requests + requests, math.max(0, used_tokens + tokens)
end
if allowed and id ~= '' then
  redis.call('HSET', KEYS[1], 'requests', used_requests, 'tokens', used_tokens, 'at', now)
  redis.call('EXPIRE', KEYS[1], 60 + math.ceil(60 * used_tokens / tpm))
  if check == '1' then redis.call('ZADD', KEYS[2], now + lease, id)
  else redis.call('ZREM', KEYS[2], id) end
end
return {allowed and 1 or 0, tostring(used_requests), tostring(used_tokens)}
"""
_RENEW = """
local expiry = redis.call('TIME')[1] + ARGV[1]
for i = 2, #ARGV do redis.call('ZADD', KEYS[1], 'XX', expiry, ARGV[i]) end
"""


class Caps(NamedTuple):
    requests: float
    tokens: float
    concurrent: float

    @classmethod
    def of(cls, tenant: Tenant) -> "Caps":
        terms = tenant.settings
        return cls(terms.requests_per_minute, terms.tokens_per_minute, terms.max_concurrent)


_NO_CAPS = Caps(UNLIMITED, UNLIMITED, UNLIMITED)


class Verdict(NamedTuple):
    allowed: bool
    requests: float  # used of each bucket, afterwards
    tokens: float


@dataclass
class LocalBuckets:
    """What `_TAKE` does, for one gateway's own requests."""

    at: float
    requests: float = 0
    tokens: float = 0
    running: set[str] = field(default_factory=set)
    headers: dict[str, str] = field(default_factory=dict)

    def check(self, caps: Caps, tokens: float, now: float) -> Verdict:
        minutes, self.at = (now - self.at) / 60, now
        self.requests = max(0, self.requests - minutes * caps.requests)
        self.tokens = max(0, self.tokens - minutes * caps.tokens)
        fits = self.requests + 1 <= caps.requests and self.tokens + tokens <= caps.tokens
        allowed = fits and len(self.running) < caps.concurrent
        return Verdict(allowed, self.requests + allowed, self.tokens + allowed * tokens)


@dataclass(frozen=True)
class Reservation:
    id: str
    tenant: Tenant
    tokens: int


class Limiter:
    def __init__(
        self, redis: Redis, prefix: str, gateways: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._prefix, self._gateways, self._clock = prefix, gateways, clock
        self._take, self._renew = redis.register_script(_TAKE), redis.register_script(_RENEW)
        self._breaker = Breaker(REDIS_SECONDS)
        self._local: dict[str, LocalBuckets] = {}

    async def screen(self, tenant: Tenant) -> None:
        """Raise if even the smallest request would be refused. It takes nothing."""
        if Caps.of(tenant) != _NO_CAPS:
            await self._decide(Reservation("", tenant, 1))

    async def reserve(self, reservation: Reservation) -> dict[str, str]:
        """Returns the rate-limit headers, or raises. Call `settle` unless it raises our error."""
        if Caps.of(reservation.tenant) == _NO_CAPS:
            return {}
        headers, local = await self._decide(reservation), self._local[reservation.tenant.name]
        local.requests += 1
        local.tokens += reservation.tokens
        local.running.add(reservation.id)
        local.headers = headers
        return headers

    async def _decide(self, reservation: Reservation) -> dict[str, str]:
        tenant, tokens, caps = reservation.tenant, reservation.tokens, Caps.of(reservation.tenant)
        verdict = await self._in_redis(reservation, 1, tokens, check=True)
        local = self._local.setdefault(tenant.name, LocalBuckets(self._clock()))
        share = Caps(
            *(cap if cap == UNLIMITED else math.ceil(cap / self._gateways) for cap in caps)
        )
        # A request that fits the whole bucket mustn't be too large for a share of it forever.
        asked = min(tokens, share.tokens) if tokens <= caps.tokens else tokens
        fallback = local.check(share, asked, self._clock())
        if verdict is None:
            verdict, caps = fallback, share
        else:  # What Redis let this gateway have beyond its share is no debt.
            local.requests = min(local.requests, share.requests - 1)
            local.tokens = min(local.tokens, share.tokens - min(tokens, share.tokens))
        if not verdict.allowed:
            raise _refusal(tenant, caps, verdict, tokens)
        return _headers(caps, verdict)

    def last_headers(self, tenant: Tenant) -> dict[str, str]:
        return self._local[tenant.name].headers if tenant.name in self._local else {}

    async def settle(self, reservation: Reservation, used_tokens: int) -> None:
        local = self._local.get(reservation.tenant.name)
        if local and reservation.id in local.running:
            local.running.remove(reservation.id)
            local.tokens = max(0, local.tokens + used_tokens - reservation.tokens)
            await self._in_redis(reservation, 0, used_tokens - reservation.tokens, check=False)

    def keep_only(self, tenants: Container[str]) -> None:
        self._local = {name: b for name, b in self._local.items() if b.running or name in tenants}

    async def renew_leases(self) -> None:
        for tenant, local in list(self._local.items()):
            if local.running:
                await self._renew(self._names(tenant)[1:], [LEASE_SECONDS, *local.running])

    async def _in_redis(
        self, reservation: Reservation, requests: int, tokens: int, *, check: bool
    ) -> Verdict | None:
        tenant = reservation.tenant
        arguments: list[float | str] = [*Caps.of(tenant), requests, tokens, int(check)]
        arguments += [LEASE_SECONDS, reservation.id]
        answer = await self._breaker.call(lambda: self._take(self._names(tenant.name), arguments))
        return Verdict(bool(answer[0]), float(answer[1]), float(answer[2])) if answer else None

    def _names(self, tenant: str) -> list[str]:
        return [f"{self._prefix}:{kind}:1:{{{tenant}}}" for kind in ("rates", "running")]


def _headers(caps: Caps, verdict: Verdict) -> dict[str, str]:
    headers = {}
    for kind in "requests", "tokens":
        cap, used = getattr(caps, kind), getattr(verdict, kind)
        if cap != UNLIMITED:
            headers[f"x-ratelimit-limit-{kind}"] = str(cap)
            headers[f"x-ratelimit-remaining-{kind}"] = str(max(0, int(cap - used)))
            headers[f"x-ratelimit-reset-{kind}"] = f"{math.ceil(60 * used / cap)}s"
    return headers


def _refusal(tenant: Tenant, caps: Caps, verdict: Verdict, tokens: int) -> RateLimitError:
    waits = {
        "requests_per_minute": 60 * (verdict.requests + 1 - caps.requests) / caps.requests,
        "tokens_per_minute": 60 * (verdict.tokens + tokens - caps.tokens) / caps.tokens,
        "max_concurrent": 0.0,
    }
    limit = max(waits, key=waits.__getitem__)
    message = f"tenant {tenant.name!r} is at its {limit} of {getattr(tenant.settings, limit)}"
    headers = _headers(caps, verdict)
    if tokens > tenant.settings.tokens_per_minute:
        headers["x-should-retry"] = "false"
        message = (
            f"the request may use {tokens} tokens, more than tenant {tenant.name!r}'s "
            f"tokens_per_minute of {tenant.settings.tokens_per_minute}; shorten it or max_tokens"
        )
        waits[limit] = 60
    return RateLimitError(limit, message, waits[limit], headers)
