"""The prefix directory: which replica holds which of a tenant's blocks.

One Redis hash per (tenant, replica) maps a block's key to its tier, and its TTL is the replica's
lease. The directory is only a hint: a wrong entry costs time, never correctness.
"""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from redis.asyncio import Redis

from cache.checkpoints import Branch
from cache.connection import REDIS_ERRORS
from cache.keys import KEY_BYTES, BlockHash
from cache.tiers import Listing, Match

logger = logging.getLogger("ray.serve")

LEASE_SECONDS = 10.0
_BATCH = 2000  # entries per command, so that a republish never blocks Redis for long

# A replica's entries are prefix-closed, and their tiers only get worse along a prefix. So a binary
# search finds the longest match, and two more find where the disk's and the host's parts begin.
# Most replicas have as much as the one before, such as a system prompt, so that is tried first.
# For a model with branches, the match is then cut as by `KVCacheSpec.resumable`.
_LONGEST_MATCH = """
local width, matches, guess = tonumber(ARGV[2]), {}, 0
local function resumable(hash, blocks)
  for block = blocks, 1, -1 do
    local key, wanted = string.sub(ARGV[1], (block - 1) * width + 1, block * width), false
    for at = 3, #ARGV, 2 do
      if block > blocks - tonumber(ARGV[at + 1]) then
        local byte = string.char(bit.bxor(string.byte(key, width), tonumber(ARGV[at])))
        wanted = true
        if redis.call('HEXISTS', hash, string.sub(key, 1, -2) .. byte) == 0 then
          blocks = block - 1
        end
      end
    end
    if not wanted then break end
  end
  return blocks
end
for i, hash in ipairs(KEYS) do
  local lengths, high, last = {}, #ARGV[1] / width, nil
  for worst = 2, 0, -1 do
    local low = (last and last <= worst) and high or 0
    while low < high do
      local middle = math.ceil((low + high) / 2)
      if low < guess and guess <= high then middle = guess
      elseif low == guess then middle = guess + 1 end
      local key = string.sub(ARGV[1], (middle - 1) * width + 1, middle * width)
      local tier = tonumber(redis.call('HGET', hash, key) or 3)
      if tier <= worst then low, last = middle, tier else high = middle - 1 end
    end
    lengths[3 - worst] = low
  end
  local most = resumable(hash, lengths[1])
  guess = lengths[1]
  matches[i] = string.format('%d %d %d %d', most, math.min(most, lengths[2]),
    math.min(most, lengths[3]), most < guess and guess or 0)
end
return table.concat(matches, ',')
"""


class Directory:
    def __init__(self, redis: Redis, prefix: str, lease: float = LEASE_SECONDS) -> None:
        self.lease = lease
        self._redis, self._prefix = redis, prefix
        self._longest_match = redis.register_script(_LONGEST_MATCH)

    async def lookup(
        self,
        tenant: str,
        replicas: Sequence[str],
        keys: Sequence[BlockHash],
        branches: Sequence[Branch] = (),
    ) -> dict[str, Match]:
        rules = [number for branch in branches for number in (branch.kind, branch.reach)]
        hashes = [self._name(tenant, replica) for replica in replicas]
        lines = (await self._longest_match(hashes, [b"".join(keys), KEY_BYTES, *rules])).split(b",")
        matches = {line: Match(*map(int, line.split())) for line in {*lines} if line}  # few differ
        return {replica: matches[line] for replica, line in zip(replicas, lines, strict=False)}

    async def update(
        self,
        tenant: str,
        replica: str,
        stored: Mapping[BlockHash, int],
        removed: Sequence[BlockHash],
    ) -> int:
        """Apply a replica's changes and renew its lease. Returns its number of entries."""
        name = self._name(tenant, replica)
        async with self._redis.pipeline() as batch:  # atomic: entries never lack their TTL
            if removed:
                batch.execute_command("HDEL", name, *removed)
            if stored:
                batch.execute_command("HSET", name, *chain.from_iterable(stored.items()))
            batch.pexpire(name, int(self.lease * 1000))
            batch.hlen(name)
            return int((await batch.execute())[-1])

    async def replace(self, tenant: str, replica: str, keys: Mapping[BlockHash, int]) -> None:
        """Make `keys` the replica's only entries."""
        ordered = list(keys.items())
        await self._redis.unlink(self._name(tenant, replica))
        for start in range(0, len(ordered), _BATCH):
            await self.update(tenant, replica, dict(ordered[start : start + _BATCH]), ())

    def _name(self, tenant: str, replica: str) -> str:
        return f"{self._prefix}:directory:1:{{{tenant}}}:{replica}"


class Publisher:
    """Keeps one replica's entries equal to its tiers, whatever happens to Redis."""

    def __init__(self, directory: Directory, replica: str) -> None:
        self._directory, self._replica = directory, replica
        self._keys: dict[str, dict[BlockHash, int]] = defaultdict(dict)  # to tiers, parents first
        self._changed: dict[str, set[BlockHash]] = defaultdict(set)
        self._doubtful: set[str] = set()  # tenants whose last batch may not have arrived
        self._wake = asyncio.Event()

    def record(self, listings: Iterable[Listing]) -> None:
        for tenant, key, tier in listings:
            if tier is not None:
                self._keys[tenant][key] = tier
            else:
                del self._keys[tenant][key]
            self._changed[tenant].add(key)
            self._wake.set()

    async def run(self) -> None:
        """Publish changes in batches as they come, and renew every lease well before it ends."""
        loop, period = asyncio.get_running_loop(), self._directory.lease / 5
        renew_at, failing = 0.0, False
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(renew_at):
                    await self._wake.wait()
            self._wake.clear()
            if renew := loop.time() >= renew_at:
                renew_at = loop.time() + period
            try:
                await self.flush(renew)
                failing = False
            except REDIS_ERRORS as error:
                if not failing:
                    logger.warning("Can't publish cached prefixes to Redis: %s", error)
                failing = True
            await asyncio.sleep(period if failing else 0.05)

    async def flush(self, renew: bool = True) -> None:
        """Send what changed; with `renew`, check and renew the other tenants' entries too."""
        changed, self._changed = self._changed, defaultdict(set)
        doubtful, self._doubtful = self._doubtful, self._doubtful | changed.keys()
        for tenant in {*self._doubtful, *(self._keys if renew else ())}:
            keys, touched = self._keys[tenant], changed[tenant] | self._changed.pop(tenant, set())
            self._doubtful.add(tenant)
            expected = len(keys)
            stored = {key: keys[key] for key in touched if key in keys}
            removed = [key for key in touched if key not in keys]
            count = await self._directory.update(tenant, self._replica, stored, removed)
            if count != expected or tenant in doubtful:
                await self._directory.replace(tenant, self._replica, keys)
            self._doubtful.remove(tenant)
            if not keys:
                del self._keys[tenant]

    async def withdraw(self) -> None:
        """Remove every entry now, rather than when the lease ends."""
        with contextlib.suppress(*REDIS_ERRORS):
            for tenant in list(self._keys):
                await self._directory.replace(tenant, self._replica, {})
