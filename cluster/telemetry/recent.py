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
        self._unsent: dict[str, list[str]] = defaultdict(list)  # ids and records, by tenant

    def add(self, fields: dict[str, Any]) -> None:
        self._unsent[fields["tenant"]] += fields["id"], json.dumps(fields)

    async def flush(self) -> None:
        """What Redis doesn't take is dropped."""
        unsent, self._unsent = self._unsent, defaultdict(list)
        for tenant, added in unsent.items():
            name = self._name(tenant)
            await self._add([name, f"{name}:order"], [KEPT_REQUESTS, KEPT_SECONDS, *added])

    async def find(self, id: str, tenants: Iterable[str]) -> dict[str, Any] | None:
        with reachable("Redis, which holds the recent requests,"):
            await self.flush()
            async with self._redis.pipeline(transaction=False) as batch:
                for tenant in tenants:
                    batch.hget(self._name(tenant), id)
                return next(map(json.loads, filter(None, await batch.execute())), None)

    def _name(self, tenant: str) -> str:
        return f"{self._prefix}:requests:1:{{{tenant}}}"
