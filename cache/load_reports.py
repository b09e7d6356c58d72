"""Where processes report their load to each other. A report vanishes soon after its author."""

import json
from collections.abc import Mapping
from typing import Any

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
# The totals start again each minute, which is how tenants that have gone leave them.
_SERVE = """
local time = redis.call('TIME')
redis.call('HSET', KEYS[1], ARGV[1], time[1] .. ' ' .. ARGV[2])
redis.call('EXPIRE', KEYS[1], 60)
if redis.call('HSETNX', KEYS[2], '@epoch', time[2]) == 1 then redis.call('EXPIRE', KEYS[2], 60) end
for i = 3, #ARGV, 2 do redis.call('HINCRBY', KEYS[2], ARGV[i], ARGV[i + 1]) end
return redis.call('HGETALL', KEYS[2])
"""


class LoadReports:
    def __init__(self, redis: Redis, prefix: str) -> None:
        self._prefix, self._seen = f"{prefix}:board:2", dict[bytes, int]()
        self._exchange, self._serve = map(redis.register_script, (_EXCHANGE, _SERVE))

    async def exchange(self, topic: str, author: str = "", report: object = None) -> dict[str, Any]:
        """Replace an author's report, if one is given, and return every fresh one."""
        name = f"{self._prefix}:{topic}"
        arguments: list[Any] = [author, json.dumps(report), STALE_SECONDS]
        return {
            who.decode(): json.loads(text) for who, text in await self._exchange([name], arguments)
        }

    async def of_pool(self, pool: str) -> list[Any]:
        return list((await self.exchange(f"{{{pool}}}")).values())

    async def serve(
        self, pool: str, replica: str, report: object, computed: Mapping[str, int]
    ) -> dict[str, int]:
        """Report, and add what a replica has newly computed. Returns what the others have added.

        The pool keeps one total for each tenant, so this costs the same however large the pool is.
        """
        name = f"{self._prefix}:{{{pool}}}"
        pairs: list[Any] = [part for pair in computed.items() for part in pair]
        seen, self._seen = self._seen, {}  # After a failure, the next call only catches up.
        flat = await self._serve([name, f"{name}:computed"], [replica, json.dumps(report), *pairs])
        self._seen = totals = dict(zip(flat[::2], map(int, flat[1::2]), strict=True))
        if seen.get(b"@epoch") != totals[b"@epoch"]:
            return {}
        news = ((t.decode(), total - seen.get(t, 0)) for t, total in totals.items())
        return {t: added for t, new in news if (added := new - computed.get(t, 0)) > 0}
