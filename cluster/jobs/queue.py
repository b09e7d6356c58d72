"""The jobs that haven't ended, in Redis Streams.

Each tenant has a stream for requests and one for batches, so nobody queues behind another's. All
gateways are one consumer group. A gateway keeps claiming its entries, and one that has been left
alone for `LEASE_SECONDS` goes to whoever asks next.
"""

from collections.abc import Sequence
from typing import NamedTuple

from redis.asyncio import Redis

from cluster.jobs.records import Job

LEASE_SECONDS = 8.0

_ADD = """
local lanes, stream, notes = unpack(KEYS)
if redis.call('EXISTS', notes) == 1 then return 1 end
if redis.call('XLEN', stream) >= tonumber(ARGV[4]) then return 0 end
redis.pcall('XGROUP', 'CREATE', stream, 'gateways', 0, 'MKSTREAM')
redis.call('HSET', notes, 'entry', redis.call('XADD', stream, '*', 'owner', ARGV[2], 'id', ARGV[3]))
redis.call('SADD', lanes, ARGV[1])
return 1
"""
_TAKE = """
local lanes, stream = unpack(KEYS)
local lane, consumer, count, lease = unpack(ARGV)
if redis.call('XLEN', stream) == 0 then
  redis.call('DEL', stream)
  redis.call('SREM', lanes, lane)
  return {}
end
local taken = {}
for _, left in ipairs(redis.call('XPENDING', stream, 'gateways', 'IDLE', lease, '-', '+', count)) do
  taken[#taken + 1] = redis.call('XCLAIM', stream, 'gateways', consumer, 0, left[1])[1]
end
local new = #taken < tonumber(count) and redis.call(
  'XREADGROUP', 'GROUP', 'gateways', consumer, 'COUNT', count - #taken, 'STREAMS', stream, '>')
for _, entry in ipairs(new and new[1][2] or {}) do taken[#taken + 1] = entry end
return taken
"""
_HOLD = """
local stream, consumer, idle, lost = KEYS[1], ARGV[1], ARGV[2], {}
for i = 3, #ARGV do
  if redis.pcall('XPENDING', stream, 'gateways', ARGV[i], ARGV[i], 1, consumer)[1] then
    redis.call('XCLAIM', stream, 'gateways', consumer, 0, ARGV[i], 'IDLE', idle, 'JUSTID')
  else lost[#lost + 1] = ARGV[i] end
end
return lost
"""
_REMOVE = """
local entry = redis.call('HGET', KEYS[2], 'entry')
if entry then
  redis.call('XACK', KEYS[1], 'gateways', entry)
  redis.call('XDEL', KEYS[1], entry)
  redis.call('DEL', KEYS[2])
end
"""
_NOTE = """
if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end
"""


class Lane(NamedTuple):
    tenant: str
    kind: str  # requests, batches

    def __str__(self) -> str:
        return f"{self.tenant}:{self.kind}"


class Queued(NamedTuple):
    lane: Lane
    owner: str
    id: str

    @classmethod
    def of(cls, job: Job) -> "Queued":
        return cls.named(job.tenant, job.owner, job.id)

    @classmethod
    def named(cls, tenant: str, owner: str, id: str) -> "Queued":
        return cls(Lane(tenant, "batches" if id.startswith("batch_") else "requests"), owner, id)


class JobQueue:
    def __init__(self, redis: Redis, prefix: str, consumer: str) -> None:
        self._redis, self._consumer = redis, consumer
        self._lanes = f"{prefix}:{{jobs}}:1"
        self._add, self._take, self._hold, self._remove, self._note = map(
            redis.register_script, (_ADD, _TAKE, _HOLD, _REMOVE, _NOTE)
        )

    async def add(self, job: Queued, limit: int) -> bool:
        """False if the lane already has `limit` jobs. Adding a job again changes nothing."""
        names = [self._lanes, self._stream(job.lane), self._notes(job)]
        return bool(await self._add(names, [str(job.lane), job.owner, job.id, limit]))

    async def lanes(self) -> list[Lane]:
        names = await self._redis.smembers(self._lanes)
        return [Lane(*name.decode().split(":")) for name in names]  # type: ignore[union-attr]

    async def take(self, lane: Lane, count: int, abandoned: bool) -> dict[bytes, Queued]:
        """Abandoned jobs if asked, and then new ones, by their entries."""
        idle = int(LEASE_SECONDS * 1000) if abandoned else 2**50
        arguments: list[str | int] = [str(lane), self._consumer, count, idle]
        taken = await self._take([self._lanes, self._stream(lane)], arguments)
        return {entry: Queued(lane, own.decode(), id.decode()) for entry, (_, own, _, id) in taken}

    async def hold(
        self, lane: Lane, entries: Sequence[bytes], *, let_go: bool = False
    ) -> set[bytes]:
        """Renew their leases, or end them now. Returns those that are no longer ours."""
        idle = int(LEASE_SECONDS * 1000) if let_go else 0
        return set(await self._hold([self._stream(lane)], [self._consumer, idle, *entries]))

    async def remove(self, job: Queued) -> None:
        await self._remove([self._stream(job.lane), self._notes(job)])

    async def note(self, job: Queued, name: str, value: str) -> None:
        """Notes last as long as the job is queued."""
        await self._note([self._notes(job)], [name, value])

    async def notes(self, job: Queued) -> dict[str, str]:
        found = await self._redis.hgetall(self._notes(job))
        return {name.decode(): value.decode() for name, value in found.items()}  # type: ignore[union-attr]

    def _stream(self, lane: Lane) -> str:
        return f"{self._lanes}:stream:{lane}"

    def _notes(self, job: Queued) -> str:
        return f"{self._lanes}:notes:{job.owner}:{job.id}"
