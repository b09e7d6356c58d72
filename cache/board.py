"""Where a pool's replicas post what they have computed for whom, and how loaded they are."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from redis.asyncio import Redis

STALE_SECONDS = 5

# Redis's own clock ages the posts, so that the nodes' clocks needn't agree.
_EXCHANGE = """
local now, stale, posts = tonumber(redis.call('TIME')[1]), tonumber(ARGV[3]), {}
if ARGV[1] ~= '' then
  redis.call('HSET', KEYS[1], ARGV[1], now .. ' ' .. ARGV[2])
  redis.call('EXPIRE', KEYS[1], stale)
end
local fields = redis.call('HGETALL', KEYS[1])
for i = 1, #fields, 2 do
  local at, post = string.match(fields[i + 1], '(%d+) (.*)')
  if now - at > stale then
    redis.call('HDEL', KEYS[1], fields[i])
  else
    posts[#posts + 1] = {fields[i], post}
  end
end
return posts
"""


class Post(NamedTuple):
    computed: Mapping[str, int]  # tokens by tenant, since the replica started
    requests: int
    queued_tokens: int
    wait_seconds: float  # that a new request could expect to queue
    utilization: float  # of its speed or its slots, whichever is more


class Board:
    def __init__(self, redis: Redis, prefix: str) -> None:
        self._prefix, self._exchange = prefix, redis.register_script(_EXCHANGE)

    async def read(self, pool: str) -> dict[str, Post]:
        return await self.exchange(pool, "", None)

    async def exchange(self, pool: str, replica: str, post: Post | None) -> dict[str, Post]:
        """Replace a replica's post, and return every fresh one."""
        name = f"{self._prefix}:board:1:{pool}"
        posts = await self._exchange([name], [replica, json.dumps(post), STALE_SECONDS])
        return {author.decode(): Post(*json.loads(text)) for author, text in posts}
