"""A backup is a zip file of all that a cluster stores but its KV.

| member | content |
|---|---|
| `manifest.json` | A `Manifest`. |
| `records.json` | The tenants, the models and the shared pool, as Redis has them. |
| `key-use.json` | When each key was last used. |
| `usage/TENANT.json` | Its hashes of counts. |
| `results/OWNER.jsonl` | A `SavedResult` for each job and each stored response. |
| `files/OWNER/...` | Files and unfinished batches, as in `state_dir/files`. |
"""

from dataclasses import dataclass

from redis.asyncio import Redis

from cache.results import ResultStore
from cluster.config import Settings
from cluster.jobs.files import Files
from cluster.jobs.queue import JobQueue
from cluster.stored import Stored
from cluster.tenants.last_use import LastUse
from cluster.tenants.registry import Registry
from cluster.tenants.usage import Meter

MANIFEST, RECORDS, KEY_USE = "manifest.json", "records.json", "key-use.json"


@dataclass(frozen=True)
class Manifest(Stored):
    id: str
    version: str  # of the Warmfront that made it
    created: int
    counts: dict[str, int]


@dataclass(frozen=True)
class SavedResult(Stored):
    key: str
    expires_at: float
    head: str
    items: list[str]
    end: str | None
    notes: dict[str, str]  # the queue's, if it hadn't ended


@dataclass(frozen=True)
class State:
    """Where a cluster keeps what is backed up."""

    settings: Settings
    redis: Redis
    registry: Registry
    meter: Meter
    last_use: LastUse
    store: ResultStore
    queue: JobQueue
    files: Files
