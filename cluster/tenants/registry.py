"""The tenants and models in Redis, and this process's copy, which outlasts Redis being away."""

import logging
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic_core import PydanticCustomError
from redis import WatchError
from redis.asyncio import Redis

from actors.protocol import SHARED, owner_of
from cache.shares import Share
from cluster.config import Settings, SharedConfig
from cluster.config.keys import KEY_ID_PREFIX, key_id
from cluster.config.models import RECORD_PREFIX, ModelSpec, ModelTerms, name_clashes
from cluster.config.tenants import TenantSettings
from cluster.errors import (
    ForbiddenError,
    NotFoundError,
    RequestError,
    UnauthorizedError,
    UnavailableError,
)
from cluster.stored import reachable
from cluster.tenants.records import Fields, KeyNote, Record, Records, Tenant

logger = logging.getLogger("ray.serve")

_REVISION = b"@revision"  # a field that no tenant can be named, replaced by every change


class Registry:
    def __init__(
        self,
        redis: Redis,
        prefix: str,
        records: Records,
        defaults: Fields,
        default_model: ModelSpec | None = None,
    ) -> None:
        self._redis, self._name, self._defaults = redis, f"{prefix}:tenants", defaults
        # Apart from the tenants, since release 1f70679 would take each model for one.
        self._catalog = f"{prefix}:models:1"
        self._default_model = default_model or Settings().default_model()
        self._revision: object = None
        self.records: Records = {}
        self.models: dict[str, ModelSpec] = {}  # by key
        self.unusable: dict[str, str] = {}  # stored models that don't go with the config, and why
        self.adopt(records)

    def adopt(self, records: Records) -> None:
        self.tenants = {
            name: Tenant(name, record.generation, self.settings(record), record.life)
            for name, record in records.items()
            if name != SHARED and not record.deleted and not name.startswith(RECORD_PREFIX)
        }
        self.shared = SharedConfig(**records.get(SHARED, Record()).fields)
        self._adopt_models(records)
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

    def _adopt_models(self, records: Records) -> None:
        models, unusable = {"": replace(self._default_model, **dict(self.shared))}, {}
        live = {n: r for n, r in records.items() if n.startswith(RECORD_PREFIX) and not r.deleted}
        for name in sorted(live, key=lambda name: live[name].declared is None):  # The config wins.
            key, same = name.removeprefix(RECORD_PREFIX), live[name] == self.records.get(name)
            try:
                spec = (same and self.models.get(key)) or self.spec(key, live[name].fields)
                for field, problem in name_clashes(spec, models.values(), {}):
                    raise RequestError(problem, param=field)
                models[key] = spec
            except RequestError as error:
                unusable[key] = str(error)
                if unusable[key] != self.unusable.get(key):
                    logger.error("The model %r isn't served. %s", key, error)
        self.models, self.unusable = models, unusable
        self._by_name = {name: spec for spec in models.values() for name in spec.names}

    def spec(self, key: str, fields: Fields) -> ModelSpec:
        try:
            return ModelTerms.parse(fields).spec(key, self._default_model)
        except PydanticCustomError as error:
            raise RequestError(error.message(), param=(error.context or {})["field"]) from None

    def named(self, name: str) -> ModelSpec | None:
        return self._by_name.get(name)

    def find_model(self, name: object) -> ModelSpec:
        """For an admin, by any of its names. No name is the default model."""
        if name in (None, ""):
            return self.models[""]
        if not isinstance(name, str) or name not in self._by_name:
            raise no_model(f"no model {name!r:.200}; there is {', '.join(self._by_name):.1000}")
        return self._by_name[name]

    def offered(self, tenant: Tenant) -> dict[str, ModelSpec]:
        """The names that a tenant may ask for, its adapters' too, each with its model."""
        terms = tenant.settings
        usable = {key: spec for key, spec in self.models.items() if _may_use(terms, spec)}
        adapters = {n: usable[key] for n, key in terms.adapter_models().items() if key in usable}
        return {name: spec for spec in usable.values() for name in spec.names} | adapters

    def resolve(self, tenant: Tenant, name: str | None) -> ModelSpec:
        """The model that a request means. What a tenant may not use is as if it weren't there."""
        terms = tenant.settings
        key = "" if name is None else terms.model_of_adapter(name)
        spec = self._by_name.get(name or "") if key is None else self.models.get(key)
        if spec and _may_use(terms, spec):
            return spec
        if spec and terms.allows(spec.names):
            raise no_model(f"{tenant.name!r} is isolated, and has no pool of {spec.name!r}")
        problem = "is required" if name is None else f"{name!r:.200} is not served here"
        raise no_model(f"{problem}; there is {', '.join(self.offered(tenant)) or 'none':.1000}")

    def check_use(self, tenant: str, key: str) -> Tenant:
        """Raise unless a request that was let in may go on waiting for this model."""
        if key not in self.models:
            raise no_model(f"the model {key!r} was removed")
        if not _may_use((now := self.active(tenant)).settings, spec := self.models[key]):
            raise no_model(f"{tenant!r} may no longer use {spec.name!r}")
        return now

    def cache_reuse(self, tenant: Tenant, spec: ModelSpec) -> int:
        """A model's own setting takes the top level's place as the tenants' default."""
        own, top = spec.engine.cache_reuse, self._default_model.engine.cache_reuse
        inherits = own != top == tenant.settings.cache_reuse
        if inherits and "cache_reuse" not in self.records[tenant.name].fields:
            return own
        return tenant.settings.cache_reuse

    def shares(self, pool: str) -> dict[str, Share]:
        """The terms of the tenants that a pool may serve."""
        pool = owner_of(pool)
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
            async with self._redis.pipeline() as batch:
                batch.hgetall(self._name)
                batch.hgetall(self._catalog)
                stored, models = await batch.execute()
            if stored and self._revision == seen:  # or our own change got here first
                self.adopt(_decode(stored | models))
                self._revision = stored[_REVISION]
        return revision is not None

    async def amend(self, edit: Callable[[Records], Records]) -> tuple[Records, Records]:
        """`change` for an admin. While `edit` runs, this copy is what it is given."""

        def up_to_date(records: Records) -> Records:
            if not records:
                raise UnavailableError("Redis is empty and is being refilled; try again")
            if records != self.records:
                self.adopt(records)
            return edit(records)

        with reachable("Redis, which stores tenants and models,"):
            return await self.change(up_to_date)

    async def change(self, edit: Callable[[Records], Records]) -> tuple[Records, Records]:
        """Atomically replace the stored records, which are none if Redis is empty, by `edit`'s.

        Returns both.
        """
        while True:
            async with self._redis.pipeline() as transaction:
                await transaction.watch(self._name)
                stored = await transaction.hgetall(self._name)
                before = _decode(stored and stored | await transaction.hgetall(self._catalog))
                after, revision = edit(before), secrets.token_hex(8).encode()
                transaction.multi()
                transaction.hset(self._name, _REVISION, revision)
                for name, record in after.items():
                    if record != before.get(name):
                        where = self._catalog if name.startswith(RECORD_PREFIX) else self._name
                        transaction.hset(where, name, record.encode())
                try:
                    await transaction.execute()
                except WatchError:
                    continue
            self.adopt(after)
            self._revision = revision
            return before, after


def no_model(message: str) -> NotFoundError:
    return NotFoundError(message, param="model", code="model_not_found")


def _may_use(terms: TenantSettings, spec: ModelSpec) -> bool:
    return terms.allows(spec.names) and (not terms.isolated or terms.has_pool(spec.key))


def _decode(stored: dict[Any, Any]) -> Records:
    return {
        name.decode(): Record.decode(value)
        for name, value in sorted(stored.items())
        if name != _REVISION
    }
