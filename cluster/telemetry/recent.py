"""Each tenant's latest requests, in Redis, so that any gateway can explain one afterwards."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from redis.asyncio import Redis

from cluster.stored import reachable

KEPT_REQUESTS, KEPT_SECONDS = 10_000, 86_400

_ADD = """
local records, order = unpack(KEYS)
for i = 3, #ARGV, 2 do
  if redis.call('HSET', records, ARGV[i], ARGV[i + 1]) == 1 then
    if redis.call('RPUSH', order, ARGV[i]) > tonumber(ARGV[1]) then
      redis.call('HDEL', records, redis.call('LPOP', order))
    end
  end
end
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, ARGV[2]) end
"""


class RecentRequests:
    def __init__(self, redis: Redis, prefix: str) -> None:
        self._redis, self._prefix, self._add = redis, prefix, redis.register_script(_ADD)
        self._unsent: dict[str, list[str]] = defaultdict(list)  # ids and records, by hash

    def add(self, fields: dict[str, Any]) -> None:
        self._unsent[self._names(fields["tenant"])[bool(fields["job"])]] += (
            fields["id"],
            json.dumps(fields),
        )

    async def flush(self) -> None:
        """What Redis doesn't take is dropped."""
        unsent, self._unsent = self._unsent, defaultdict(list)
        for name, added in unsent.items():
            await self._add([name, f"{name}:order"], [KEPT_REQUESTS, KEPT_SECONDS, *added])

    async def find(self, id: str, tenants: Iterable[str]) -> dict[str, Any] | None:
        with reachable("Redis, which holds the recent requests,"):
            await self.flush()
            async with self._redis.pipeline(transaction=False) as batch:
                for name in (name for tenant in tenants for name in self._names(tenant)):
                    batch.hget(name, id)
                return next(map(json.loads, filter(None, await batch.execute())), None)

    async def forget(self, tenant: str) -> None:
        with reachable("Redis, which holds the recent requests,"):
            await self.flush()
            await self._redis.unlink(
                *(n + end for n in self._names(tenant) for end in ("", ":order"))
            )

    def _names(self, tenant: str) -> list[str]:
        """Jobs are kept apart, or a large batch would push out all the rest."""
        return [f"{self._prefix}:requests:1:{{{tenant}}}:{kind}" for kind in ("direct", "jobs")]
