"""Changes to tenants at run time. Each is checked first, then made whole or not at all."""

from collections.abc import Callable

from cache.connection import REDIS_ERRORS
from cluster.config import SharedConfig
from cluster.errors import NotFoundError, RequestError, UnavailableError
from cluster.tenants.records import Fields, Record, Records
from cluster.tenants.registry import Registry
from cluster.tenants.settings import DEFAULT, SHARED, TenantSettings, check_name


class TenantAdmin:
    def __init__(self, registry: Registry, admin_key: str | None) -> None:
        self._registry, self._admin_key = registry, admin_key

    def describe(self, name: str) -> Fields:
        settings = self._registry.find(name).settings
        shown = settings.model_dump(mode="json", exclude={"api_keys"})
        return {"name": name, **shown, "key_count": len(settings.api_keys)}

    async def put(self, name: str, fields: Fields) -> None:
        """Create the tenant, or replace its fields. Its keys stay unless `api_keys` is given."""
        given = _checked(name, fields)

        def edit(record: Record) -> Record:
            keys = {"api_keys": record.fields.get("api_keys", [])}
            return record.but(fields=_without_nulls(keys | given), deleted=False)

        await self._edit(name, edit, create=True)

    async def patch(self, name: str, fields: Fields) -> None:
        """Change the given fields. A null returns a field to its default."""
        await self._merge(name, _checked(name, fields))

    async def scale(self, pool: str, replicas: object) -> None:
        if replicas is None:
            raise RequestError("is required", param="replicas")
        if pool == SHARED:
            await self._merge(SHARED, SharedConfig.parse({"replicas": replicas}).model_dump())
        else:
            await self.patch(pool, {"replicas": replicas})

    async def delete(self, name: str) -> None:
        _checked(name, {})
        if name == DEFAULT:
            raise RequestError("the tenant 'default' can't be deleted", param="tenant")
        await self._edit(name, lambda record: Record(declared=record.declared, deleted=True))

    async def _merge(self, name: str, fields: Fields) -> None:
        await self._edit(name, lambda r: r.but(fields=_without_nulls(r.fields | fields)))

    async def _edit(
        self, name: str, edit: Callable[[Record], Record], *, create: bool = False
    ) -> None:
        def edit_all(records: Records) -> Records:
            if not records:
                raise UnavailableError("Redis is empty and is being refilled; try again")
            record = records.get(name) or Record(deleted=True)
            if record.deleted and not create:
                raise NotFoundError(f"no tenant {name!r}", param="tenant", code="tenant_not_found")
            edited = edit(record)
            added = {*edited.fields.get("api_keys", ())} - {*record.fields.get("api_keys", ())}
            self._check_new_keys(added, records)
            return records | {name: edited}

        try:
            await self._registry.change(edit_all)
        except REDIS_ERRORS as error:
            raise UnavailableError(f"Redis, which stores tenants, is away: {error}") from None

    def _check_new_keys(self, keys: set[str], records: Records) -> None:
        if keys and not self._admin_key:
            raise RequestError("tenant keys need admin_key in the config", param="api_keys")
        taken = {key for record in records.values() for key in record.fields.get("api_keys", ())}
        if keys & {*taken, self._admin_key}:
            raise RequestError("a key is already in use", param="api_keys")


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


def _without_nulls(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}
