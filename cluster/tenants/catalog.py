"""Changes to the models at run time. Each is checked first, then made whole or not at all."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from actors.protocol import SHARED, pool_name
from cluster.config import SharedConfig
from cluster.config.models import (
    MAX_MODELS,
    RECORD_PREFIX,
    ModelSpec,
    ModelTerms,
    check_key,
    located,
    name_clashes,
)
from cluster.errors import ConflictError, RequestError
from cluster.telemetry.log import log_change
from cluster.tenants.admin import TenantAdmin
from cluster.tenants.records import Fields, Record, Records, without_nulls
from cluster.tenants.registry import Registry, no_model

_SHOWN_ONLY = {"default", "task", "error"}  # so that what is shown can be sent back


@dataclass
class ModelAdmin:
    _registry: Registry
    _tenants: TenantAdmin
    _spread: Callable[[], Awaitable[object]]  # returns once a change is in force

    def key_of(self, name: str) -> str:
        return name if name in self._registry.unusable else self._registry.find_model(name).key

    def describe(self, key: str) -> Fields:
        if key:
            terms = ModelTerms.parse(self._registry.records[RECORD_PREFIX + key].fields)
            shown = {"name": key, **terms.model_dump(mode="json")}
        else:
            shown = _default_fields(self._registry.models[""], self._registry.shared)
        return shown | {"default": not key, "error": self._registry.unusable.get(key)}

    async def add(self, fields: Fields) -> str:
        """Returns its key."""
        key = fields.get("name")
        try:
            key = check_key(key if isinstance(key, str) else "")
        except ValueError as error:
            raise RequestError(str(error), param="name") from None

        def edit(record: Record) -> Record:
            if not record.deleted:
                raise ConflictError(f"there is a model {key!r}", param="name", code="model_exists")
            if len(self._registry.models) > MAX_MODELS:
                raise RequestError(f"there may be {MAX_MODELS} models beside the default one")
            return record.but(fields=self._checked(key, {}, fields), deleted=False)

        await self._edit("add_model", key, edit)
        return key

    async def patch(self, key: str, fields: Fields) -> None:
        """Change the given fields, and the given keys of `engine`. A null is the default."""
        await self._edit(
            "set_model", key, lambda old: old.but(fields=self._checked(key, old.fields, fields))
        )

    async def scale(self, name: object, fields: Fields) -> str:
        """`name` is a pool's, or its owner's with a `model` among the fields. Returns the pool."""
        prefix, _, owner = name.rpartition("/") if isinstance(name, str) else ("", "", "")
        key = self._registry.find_model(fields.get("model") or prefix).key
        if prefix and key != self._registry.find_model(prefix).key:
            raise RequestError(f"is not the model of the pool {name!r:.200}", param="model")
        sizes = {field: value for field, value in fields.items() if field != "model"}
        if not SharedConfig.parse(sizes).model_fields_set:
            raise RequestError("is required", param="replicas")
        if key and owner == SHARED:
            await self.patch(key, sizes)
        else:
            await self._tenants.scale(owner, sizes, key)
        return pool_name(key, owner)

    async def remove(self, key: str) -> None:
        await self._edit("remove_model", key, lambda old: old.but(fields={}, deleted=True))

    def _checked(self, key: str, old: Fields, given: Fields) -> Fields:
        """The fields after a change, in their stored form."""
        given = {k: v for k, v in given.items() if k not in _SHOWN_ONLY}
        if given.pop("name", key) != key:
            raise RequestError("can't be changed; add a served_model_name", param="name")
        if isinstance(engine := given.get("engine"), dict):
            given["engine"] = without_nulls(old.get("engine", {}) | engine)
        fields = ModelTerms.parse(old | given).model_dump(mode="json", exclude_unset=True)
        try:
            fields["model"] = located(fields["model"]) if "model" in given else fields["model"]
        except ValueError as error:
            raise RequestError(str(error), param="model") from None
        registry, spec = self._registry, self._registry.spec(key, fields)
        tenants = {name: tenant.settings for name, tenant in registry.tenants.items()}
        for field, problem in name_clashes(spec, registry.models.values(), tenants):
            raise RequestError(problem, param=field)
        return fields

    async def _edit(self, action: str, key: str, edit: Callable[[Record], Record]) -> None:
        if not key:
            problem = "the default model is set in the config; only its pools change at run time"
            raise RequestError(problem, param="model")
        name = RECORD_PREFIX + key

        def edit_all(records: Records) -> Records:
            record = records.get(name) or Record(deleted=True)
            if record.deleted and action != "add_model":
                raise no_model(f"no model {key!r}")
            return records | {name: edit(record)}

        before, after = await self._registry.amend(edit_all)
        log_change(action, name, before.get(name, Record()).fields, after[name].fields)
        await self._spread()


def _default_fields(spec: ModelSpec, shared: SharedConfig) -> Fields:
    return {
        "name": spec.name,
        "model": spec.source.model,
        "revision": spec.source.revision,
        "served_model_name": list(spec.names[1:]),
        "chat_template": spec.chat_template,
        "tool_format": spec.tool_format,
        "engine": spec.engine.model_dump(mode="json", exclude_unset=True, exclude_none=True),
        "prices": None,
        **shared.model_dump(mode="json"),
    }
