"""The result store in Redis.

A result is a hash (head, end) and a list (items), which expire together. Its owner has a sorted set
of expiries and a hash of sizes, from which the quota is kept without a scan.
"""

from collections.abc import Sequence

from redis.asyncio import Redis

from cache.results import OVERHEAD_BYTES, Page, QuotaError

_COMMON = """
local record, items, expiries, sizes = unpack(KEYS)
local key, time = ARGV[1], redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function charge(size)
  redis.call('HINCRBY', sizes, key, size)
  redis.call('HINCRBY', sizes, '', size)
end
local function refund(which)
  redis.call('HINCRBY', sizes, '', 0 - (redis.call('HGET', sizes, which) or 0))
  redis.call('HDEL', sizes, which)
  redis.call('ZREM', expiries, which)
end
local function expire(ms)
  redis.call('ZADD', expiries, now + ms, key)
  local last = redis.call('ZRANGE', expiries, -1, -1, 'WITHSCORES')[2]
  for i = 1, 4 do redis.call('PEXPIREAT', KEYS[i], i <= 2 and now + ms or last) end
end
"""
_CREATE = """
if redis.call('EXISTS', record) == 1 then return 0 end
for _, old in ipairs(redis.call('ZRANGEBYSCORE', expiries, '-inf', now, 'LIMIT', 0, 1000)) do
  refund(old)
end
if redis.call('HEXISTS', sizes, key) == 1 then refund(key) end
local size = #ARGV[2] + ARGV[5]
if (redis.call('HGET', sizes, '') or 0) + size > tonumber(ARGV[4]) then return -1 end
redis.call('HSET', record, 'head', ARGV[2])
charge(size)
expire(ARGV[3])
return 1
"""
_APPEND = """
local offset, left = tonumber(ARGV[2]), redis.call('PTTL', record)
if left < 0 then return 0 end
if redis.call('LLEN', items) == offset and redis.call('HEXISTS', record, 'end') == 0 then
  for i = 3, #ARGV do
    redis.call('RPUSH', items, ARGV[i])
    charge(#ARGV[i])
  end
  redis.call('PEXPIRE', items, left)
  return 1
end
for i = 3, #ARGV do
  if redis.call('LINDEX', items, offset + i - 3) ~= ARGV[i] then return 0 end
end
return 1
"""
_FINISH = """
if redis.call('EXISTS', record) == 0 then return 0 end
if redis.call('HSETNX', record, 'end', ARGV[2]) == 1 then
  charge(#ARGV[2])
  expire(ARGV[3])
end
return redis.call('HGET', record, 'end') == ARGV[2] and 1 or 0
"""
_READ = """
if redis.call('EXISTS', record) == 0 then return {} end
local page = ARGV[3] == '0' and {} or redis.call('LRANGE', items, ARGV[2], ARGV[2] + ARGV[3] - 1)
return {page, redis.call('LLEN', items), redis.call('HMGET', record, 'end')}
"""
_REMOVE = """
if redis.call('UNLINK', record, items) == 0 then return 0 end
refund(key)
if redis.call('EXISTS', expiries) == 0 then redis.call('DEL', sizes) end
return 1
"""


class RedisResults:
    """Implements `ResultStore`, which documents the methods."""

    def __init__(self, redis: Redis, prefix: str) -> None:
        self._redis, self._prefix = redis, prefix
        self._create, self._append, self._finish, self._read, self._remove = (
            redis.register_script(_COMMON + script)
            for script in (_CREATE, _APPEND, _FINISH, _READ, _REMOVE)
        )

    async def create(self, owner: str, key: str, head: bytes, ttl: float, quota: int) -> bool:
        arguments: list[str | bytes | int] = [key, head, int(ttl * 1000), quota, OVERHEAD_BYTES]
        if (created := await self._create(self._names(owner, key), arguments)) < 0:
            raise QuotaError
        return bool(created)

    async def append(self, owner: str, key: str, offset: int, items: Sequence[bytes]) -> bool:
        return bool(await self._append(self._names(owner, key), [key, offset, *items]))

    async def finish(self, owner: str, key: str, end: bytes, ttl: float) -> bool:
        return bool(await self._finish(self._names(owner, key), [key, end, int(ttl * 1000)]))

    async def head(self, owner: str, key: str) -> bytes | None:
        head = await self._redis.hget(self._names(owner, key)[0], "head")
        return head if isinstance(head, bytes) else None

    async def read(self, owner: str, key: str, offset: int, limit: int) -> Page | None:
        found = await self._read(self._names(owner, key), [key, offset, limit])
        return Page(found[0], found[1], found[2][0]) if found else None

    async def remove(self, owner: str, key: str) -> bool:
        return bool(await self._remove(self._names(owner, key), [key]))

    async def keys(self, owner: str, prefix: str = "") -> list[str]:
        return list(await self.expiries(owner, prefix))

    async def expiries(self, owner: str, prefix: str = "") -> dict[str, float]:
        """Each result's, in Unix time."""
        (seconds, micros), expiries = await self._redis.time(), self._names(owner, "")[2]
        found = self._redis.zscan_iter(expiries, f"{prefix}*", 1000)
        now = seconds * 1000 + micros / 1000
        return {key.decode(): expiry / 1000 async for key, expiry in found if expiry > now}

    def _names(self, owner: str, key: str) -> list[str]:
        base = f"{self._prefix}:results:1:{{{owner}}}"
        return [f"{base}:record:{key}", f"{base}:items:{key}", f"{base}:expiries", f"{base}:sizes"]
