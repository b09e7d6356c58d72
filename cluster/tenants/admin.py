"""Changes to tenants at run time. Each is checked first, then made whole or not at all."""

import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from actors.protocol import SHARED
from cluster.config import SharedConfig
from cluster.config.keys import hash_key, key_id
from cluster.config.tenants import DEFAULT, UNPRICED, UNSERVABLE, TenantSettings, check_name
from cluster.errors import NotFoundError, RequestError, UnavailableError
from cluster.stored import reachable
from cluster.telemetry.log import log_admin, log_change
from cluster.tenants.records import Fields, KeyNote, Record, Records, new_generation
from cluster.tenants.registry import Registry


@dataclass
class TenantAdmin:
    _registry: Registry
    _admin_key: str | None
    _spread: Callable[[], Awaitable[object]]  # returns once a change is in force
    _vet: Callable[[Mapping[str, str]], Awaitable[object]]  # raises if an adapter can't be used
    _priced: bool = False

    def describe(self, name: str) -> Fields:
        settings = self._registry.find(name).settings
        shown = settings.model_dump(mode="json", exclude={"api_keys"})
        return {"name": name, **shown, "key_count": len(settings.api_keys)}

    async def put(self, name: str, fields: Fields) -> None:
        """Create the tenant, or replace its fields. Its keys stay unless `api_keys` is given."""
        given = await self._vetted(name, fields)

        def edit(record: Record) -> Record:
            fields = _without_nulls({"api_keys": record.keys} | given)
            return record.but(fields=fields, deleted=False)

        await self._edit("put", name, edit)

    async def patch(self, name: str, fields: Fields) -> None:
        """Change the given fields. A null returns a field to its default."""
        given = await self._vetted(name, fields)
        await self._edit("patch", name, lambda record: _merged(record, given))

    async def scale(self, pool: str, fields: Fields) -> None:
        """Change `replicas` or `prefill_replicas`, of a tenant's pool or the shared one."""
        sizes = SharedConfig.parse(fields)
        if not sizes.model_fields_set:
            raise RequestError("is required", param="replicas")
        if pool != SHARED:
            return await self.patch(pool, fields)
        given = sizes.model_dump(mode="json", exclude_unset=True)
        return await self._edit("scale", SHARED, lambda record: _merged(record, given))

    async def delete(self, name: str) -> None:
        _checked(name, {})
        if name == DEFAULT:
            raise RequestError("the tenant 'default' can't be deleted", param="tenant")
        blank = {"fields": {}, "notes": {}, "generation": new_generation()}
        await self._edit(
            "delete", name, lambda record: record.but(deleted=True, life=record.life + 1, **blank)
        )

    async def purge(self, name: str) -> None:
        _checked(name, {})
        await self._edit("purge", name, lambda record: record.but(generation=new_generation()))

    def keys(self, name: str, *, revoked: bool = False) -> list[Fields]:
        hashes, record = self._registry.find(name).settings.api_keys, self._registry.records[name]
        return [
            {"id": key_id(key), **note.model_dump(), "revoked": key in record.revoked}
            for key in [*hashes, *(record.revoked if revoked else ())]
            for note in [record.notes.get(key, KeyNote())]
        ]

    async def create_key(self, name: str, label: str | None, expires_at: int | None) -> Fields:
        """The only time that the key itself is known."""
        _checked(name, {})
        key = "wf-" + secrets.token_urlsafe(32)
        note = KeyNote(label=label, created=int(time.time()), expires_at=expires_at)
        hashed = hash_key(key)

        def edit(record: Record) -> Record:
            added = _merged(record, {"api_keys": [*record.keys, hashed]})
            return added.but(notes=record.notes | {hashed: note})

        await self._edit("create_key", name, edit, key_id(hashed))
        return {"id": key_id(hashed), **note.model_dump(), "key": key}

    async def revoke_key(self, name: str, identifier: str) -> None:
        _checked(name, {})

        def edit(record: Record) -> Record:
            if not (gone := [key for key in record.keys if key_id(key) == identifier]):
                raise NotFoundError(f"no key {identifier!r:.80}", param="id", code="key_not_found")
            kept = _merged(record, {"api_keys": [key for key in record.keys if key not in gone]})
            return kept.but(revoked=[*record.revoked, *gone])

        await self._edit("revoke_key", name, edit, identifier)

    async def set_adapter(self, name: str, adapter: str, source: str | None) -> None:
        """Add or replace one adapter, or with no source remove it."""
        await self._vetted(name, {"adapters": {adapter: source}} if source else {})

        def edit(record: Record) -> Record:
            adapters = self._registry.settings(record).adapters
            if not source and adapter not in adapters:
                raise NotFoundError(f"no adapter {adapter!r:.80}", param="adapter")
            return _merged(record, {"adapters": _without_nulls(adapters | {adapter: source})})

        await self._edit("set_adapter", name, edit)

    async def _vetted(self, name: str, fields: Fields) -> Fields:
        given, known = _checked(name, fields), self._registry.tenants.get(name)
        if given.get("budget_per_month") not in (None, "unlimited") and not self._priced:
            raise RequestError(UNPRICED, param="budget_per_month")
        had = known.settings.adapters if known else {}
        await self._vet(dict((given.get("adapters") or {}).items() - had.items()))
        return given

    async def _edit(
        self, action: str, name: str, edit: Callable[[Record], Record], key: str = ""
    ) -> None:
        """`key` is the id of the one key that the change is about."""

        def edit_all(records: Records) -> Records:
            if not records:
                raise UnavailableError("Redis is empty and is being refilled; try again")
            record = records.get(name) or Record(deleted=True)
            if record.deleted and action != "put":
                raise NotFoundError(f"no tenant {name!r}", param="tenant", code="tenant_not_found")
            edited = edit(record)
            before, after = (each.fields.get("api_keys", []) for each in (record, edited))
            self._check_new_keys({*after} - {*before}, records)
            if name != SHARED and not edited.deleted and self._registry.settings(edited).unservable:
                raise RequestError(UNSERVABLE, param="isolated")
            return records | {name: edited}

        with reachable("Redis, which stores tenants,"):
            before, after = await self._registry.change(edit_all)
        if key:
            log_admin(action, tenant=name, key=key, changes={})
        else:
            log_change(action, name, before.get(name, Record()).fields, after[name].fields)
        await self._spread()

    def _check_new_keys(self, keys: set[str], records: Records) -> None:
        if keys and not self._admin_key:
            raise RequestError("tenant keys need admin_key in the config", param="api_keys")
        taken = {key for record in records.values() for key in (*record.keys, *record.revoked)}
        if keys & {*taken, self._admin_key}:
            raise RequestError("a key is already in use, or was revoked", param="api_keys")


def _checked(name: str, fields: Fields) -> Fields:
    """The given fields in their stored form, with the nulls kept."""
    try:
        check_name(name if isinstance(name, str) else "")
    except ValueError as error:
        raise RequestError(str(error), param="tenant") from None
    # What `describe` shows can be sent back as it is.
    fields = {k: v for k, v in fields.items() if k != "key_count" and (k, v) != ("name", name)}
    parsed = TenantSettings.parse(fields).model_dump(mode="json", exclude_unset=True)
    return dict.fromkeys(fields) | parsed


def _merged(record: Record, fields: Fields) -> Record:
    return record.but(fields=_without_nulls(record.fields | fields))


def _without_nulls(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}
