"""The tenants in Redis, and this process's copy of them, which outlasts Redis being away."""

import math
import secrets
import time
from collections.abc import Callable
from typing import Any

from redis import WatchError
from redis.asyncio import Redis

from actors.protocol import SHARED, base_of
from cache.shares import Share
from cluster.config import SharedConfig
from cluster.config.keys import KEY_ID_PREFIX, key_id
from cluster.config.tenants import TenantSettings
from cluster.errors import ForbiddenError, NotFoundError, UnauthorizedError
from cluster.tenants.records import Fields, KeyNote, Record, Records, Tenant

_REVISION = b"@revision"  # a field that no tenant can be named, replaced by every change


class Registry:
    def __init__(self, redis: Redis, prefix: str, records: Records, defaults: Fields) -> None:
        self._redis, self._name, self._defaults = redis, f"{prefix}:tenants", defaults
        self._revision: object = None
        self.adopt(records)

    def adopt(self, records: Records) -> None:
        self.tenants = {
            name: Tenant(name, record.generation, self.settings(record), record.life)
            for name, record in records.items()
            if name != SHARED and not record.deleted
        }
        self.shared = SharedConfig(**records.get(SHARED, Record()).fields)
        self.records = records
        self.key_owners: dict[str, str | None] = {}  # by hash; None for a key that two tenants have
        self._expiries: dict[str, float] = {}  # by key id
        for name, tenant in self.tenants.items():
            for key in set(tenant.settings.api_keys):
                self.key_owners[key] = None if key in self.key_owners else name
                note = records[name].notes.get(key) or KeyNote()
                self._expiries[key_id(key)] = note.expires_at or math.inf
        self._revoked = {key_id(key) for record in records.values() for key in record.revoked}
        self._shares: dict[str, dict[str, Share]] = {}

    def shares(self, pool: str) -> dict[str, Share]:
        """The terms of the tenants that a pool may serve."""
        pool = base_of(pool)
        if pool not in self._shares:
            self._shares[pool] = {
                name: tenant.share(own_pool=name == pool)
                for name, tenant in self.tenants.items()
                if name == pool or (pool == SHARED and not tenant.settings.isolated)
            }
        return self._shares[pool]

    def settings(self, record: Record) -> TenantSettings:
        return TenantSettings.model_validate(
            self._defaults | record.fields | {"api_keys": record.keys}
        )

    def find(self, name: object) -> Tenant:
        if not isinstance(name, str) or name not in self.tenants:
            raise NotFoundError(f"no tenant {name!r:.80}", param="tenant", code="tenant_not_found")
        return self.tenants[name]

    def active(self, name: object) -> Tenant:
        """The tenant, if it may make requests."""
        tenant = self.find(name)
        if not tenant.settings.enabled:
            raise ForbiddenError(f"tenant {name!r} is disabled", code="tenant_disabled")
        return tenant

    def check(self, tenant: Tenant, key: str, *, job: bool = False) -> None:
        """Raise unless work that began as `tenant`, with the key of this id, may go on."""
        if not (now := self.tenants.get(tenant.name)) or now.life != tenant.life:
            raise NotFoundError(f"tenant {tenant.name!r} was deleted", code="tenant_not_found")
        self.active(tenant.name)
        if not job or key in self._revoked:  # A job outlives a key that was merely retired.
            self.check_key(key)

    def check_key(self, key: str) -> None:
        if key.startswith(KEY_ID_PREFIX) and self._expiries.get(key, 0) <= time.time():
            fate = "has expired" if key in self._expiries else "was revoked"
            raise UnauthorizedError(f"the key {key} {fate}", code="invalid_api_key")

    async def refresh(self) -> bool:
        """Catch up with Redis. Returns False, and keeps what is known, if Redis is empty."""
        seen = self._revision
        revision = await self._redis.hget(self._name, _REVISION)
        if revision and revision != seen:
            stored = await self._redis.hgetall(self._name)
            if stored and self._revision == seen:  # or our own change got here first
                self.adopt(_decode(stored))
                self._revision = stored[_REVISION]
        return revision is not None

    async def change(self, edit: Callable[[Records], Records]) -> tuple[Records, Records]:
        """Atomically replace the stored records, which are none if Redis is empty, by `edit`'s.

        Returns both.
        """
        while True:
            async with self._redis.pipeline() as transaction:
                await transaction.watch(self._name)
                before = _decode(await transaction.hgetall(self._name))
                after, revision = edit(before), secrets.token_hex(8).encode()
                transaction.multi()
                transaction.hset(self._name, _REVISION, revision)
                for name, record in after.items():
                    if record != before.get(name):
                        transaction.hset(self._name, name, record.encode())
                try:
                    await transaction.execute()
                except WatchError:
                    continue
            self.adopt(after)
            self._revision = revision
            return before, after


def _decode(stored: dict[Any, Any]) -> Records:
    return {
        name.decode(): Record.decode(value)
        for name, value in sorted(stored.items())
        if name != _REVISION
    }
