"""Changes to tenants at run time. Each is checked first, then made whole or not at all."""

import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from actors.protocol import SHARED
from cluster.config import SharedConfig
from cluster.config.keys import hash_key, key_id
from cluster.config.models import unknown_models
from cluster.config.tenants import DEFAULT, UNPRICED, UNSERVABLE, TenantSettings, check_name
from cluster.errors import NotFoundError, RequestError
from cluster.telemetry.log import log_admin, log_change
from cluster.tenants.records import Fields, KeyNote, Record, Records, new_generation, without_nulls
from cluster.tenants.registry import Registry


@dataclass
class TenantAdmin:
    _registry: Registry
    _admin_key: str | None
    _spread: Callable[[], Awaitable[object]]  # returns once a change is in force
    _vet: Callable[[str, str, str], Awaitable[object]]  # raises if the model can't take an adapter
    _priced: bool = False
    _metrics_key: str | None = None

    def describe(self, name: str) -> Fields:
        settings = self._registry.find(name).settings
        shown = settings.model_dump(mode="json", exclude={"api_keys"})
        return {"name": name, **shown, "key_count": len(settings.api_keys)}

    async def put(self, name: str, fields: Fields) -> None:
        """Create the tenant, or replace its fields. Its keys stay unless `api_keys` is given."""
        given = await self._vetted(name, fields)

        def edit(record: Record) -> Record:
            fields = without_nulls({"api_keys": record.keys} | given)
            return record.but(fields=fields, deleted=False)

        await self._edit("put", name, edit)

    async def patch(self, name: str, fields: Fields) -> None:
        """Change the given fields. A null returns a field to its default."""
        given = await self._vetted(name, fields)
        await self._edit("patch", name, lambda record: _merged(record, given))

    async def scale(self, owner: str, fields: Fields, model: str = "") -> None:
        """Change `replicas` or `prefill_replicas`, of a tenant's pool or the default shared one."""
        if owner == SHARED:
            given = SharedConfig.parse(fields).model_dump(mode="json", exclude_unset=True)
            return await self._edit("scale", SHARED, lambda record: _merged(record, given))
        given = _checked(owner, fields)
        return await self._edit("patch", owner, lambda record: self._for(model, record, given))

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

    async def set_adapter(
        self, name: str, adapter: str, source: str | None, model: str = ""
    ) -> None:
        """Add or replace one adapter of `model`, or with no source remove it from any model."""
        adapters = {"adapters": {adapter: source} if source else {}}
        await self._vetted(name, {"models": {model: adapters}} if model else adapters)

        def edit(record: Record) -> Record:
            settings = self._registry.settings(record)
            if (key := model if source else settings.model_of_adapter(adapter)) is None:
                raise NotFoundError(f"no adapter {adapter!r:.80}", param="adapter")
            adapters = without_nulls(settings.of_model(key).adapters | {adapter: source})
            return self._for(key, record, {"adapters": adapters})

        await self._edit("set_adapter", name, edit)

    def _for(self, model: str, record: Record, fields: Fields) -> Record:
        """With these fields changed for one model."""
        if not model:
            return _merged(record, fields)
        settings = self._registry.settings(record)
        models = settings.model_dump(mode="json", exclude_unset=True).get("models", {})
        models[model] = without_nulls(models.get(model, {}) | fields)
        return _merged(record, {"models": models})

    async def _vetted(self, name: str, fields: Fields) -> Fields:
        given, known = _checked(name, fields), self._registry.tenants.get(name)
        priced = self._priced or any(spec.prices for spec in self._registry.models.values())
        if given.get("budget_per_month") not in (None, "unlimited") and not priced:
            raise RequestError(UNPRICED, param="budget_per_month")
        old, new = known.settings if known else TenantSettings(), TenantSettings.parse(given)
        for key in "", *new.models:
            for adapter in new.of_model(key).adapters.items() - old.of_model(key).adapters.items():
                await self._vet(key, *adapter)
        return given

    async def _edit(
        self, action: str, name: str, edit: Callable[[Record], Record], key: str = ""
    ) -> None:
        """`key` is the id of the one key that the change is about."""

        def edit_all(records: Records) -> Records:
            record = records.get(name) or Record(deleted=True)
            if record.deleted and action != "put":
                raise NotFoundError(f"no tenant {name!r}", param="tenant", code="tenant_not_found")
            edited = edit(record)
            before, after = (each.fields.get("api_keys", []) for each in (record, edited))
            self._check_new_keys({*after} - {*before}, records)
            if name != SHARED and not edited.deleted:
                self._check_terms(*map(self._registry.settings, (record, edited)))
            return records | {name: edited}

        before, after = await self._registry.amend(edit_all)
        if key:
            log_admin(action, tenant=name, key=key, changes={})
        else:
            log_change(action, name, before.get(name, Record()).fields, after[name].fields)
        await self._spread()

    def _check_terms(self, old: TenantSettings, new: TenantSettings) -> None:
        if new.unservable:
            raise RequestError(UNSERVABLE, param="isolated")
        # What it had already may name a model that has been removed since.
        excused = set(unknown_models(old, self._registry.models))
        for field, problem in unknown_models(new, self._registry.models):
            if (field, problem) not in excused:
                raise RequestError(problem, param=field)

    def _check_new_keys(self, keys: set[str], records: Records) -> None:
        if keys and not self._admin_key:
            raise RequestError("tenant keys need admin_key in the config", param="api_keys")
        taken = {key for record in records.values() for key in (*record.keys, *record.revoked)}
        if keys & {*taken, self._admin_key, self._metrics_key}:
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
    return record.but(fields=without_nulls(record.fields | fields))
