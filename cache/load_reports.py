"""Where processes report their load to each other. A report vanishes soon after its author."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from redis.asyncio import Redis

STALE_SECONDS = 5

# Redis's own clock ages the reports, so that the nodes' clocks needn't agree.
_EXCHANGE = """
local now, stale, reports = tonumber(redis.call('TIME')[1]), tonumber(ARGV[3]), {}
if ARGV[1] ~= '' then
  redis.call('HSET', KEYS[1], ARGV[1], now .. ' ' .. ARGV[2])
  redis.call('EXPIRE', KEYS[1], stale)
end
local fields = redis.call('HGETALL', KEYS[1])
for i = 1, #fields, 2 do
  local at, report = string.match(fields[i + 1], '(%d+) (.*)')
  if now - at > stale then
    redis.call('HDEL', KEYS[1], fields[i])
  else
    reports[#reports + 1] = {fields[i], report}
  end
end
return reports
"""


class LoadReport(NamedTuple):
    """A replica's."""

    computed: Mapping[str, int]  # tokens by tenant, since the replica started
    requests: int
    wait_seconds: float  # that a new request could expect to queue
    utilization: float  # of its speed or its slots, whichever is more


class LoadReports:
    def __init__(self, redis: Redis, prefix: str) -> None:
        self._prefix, self._script = prefix, redis.register_script(_EXCHANGE)

    async def exchange(self, topic: str, author: str = "", report: object = None) -> dict[str, Any]:
        """Replace an author's report, if one is given, and return every fresh one."""
        name = f"{self._prefix}:board:1:{topic}"
        latest = await self._script([name], [author, json.dumps(report), STALE_SECONDS])
        return {who.decode(): json.loads(text) for who, text in latest}

    async def of_pool(
        self, pool: str, replica: str = "", report: LoadReport | None = None
    ) -> dict[str, LoadReport]:
        latest = await self.exchange(f"pool:{pool}", replica, report)
        return {who: LoadReport(*fields) for who, fields in latest.items()}
