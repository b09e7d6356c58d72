"""What is stored about tenants and models, and how the config and run-time changes combine."""

import json
import secrets
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from cache.shares import Share
from cluster.config.models import RECORD_PREFIX
from cluster.config.tenants import TenantSettings

Fields = dict[str, Any]

# An older gateway, during an upgrade, refuses a field that it doesn't know but ignores an unknown
# part of a record. So the fields that release 1f70679 lacks are stored apart, under `added`.
_ADDED_FIELDS = {"budget_per_month", "allowed_models", "models"}


def new_generation() -> str:
    return secrets.token_hex(16)


class KeyNote(BaseModel):
    """What is known about a key. Nothing, for one that was given rather than created."""

    label: str | None = None
    created: int | None = None  # Unix time, as is the next
    expires_at: int | None = None


class Record(BaseModel):
    """One tenant, the shared pool (under the name `shared`), or a model (under `models.KEY`)."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    fields: Fields = Field(default_factory=dict)  # only those that someone set; keys are hashed
    declared: Fields | None = None  # the config's fields when last applied; None if not in it
    dropped: bool = False  # from the config, since `declared`
    generation: str = Field(default_factory=new_generation)
    deleted: bool = False  # kept, so that an unchanged config doesn't bring the tenant back
    life: int = 0  # counts its deletions
    notes: dict[str, KeyNote] = Field(default_factory=dict)  # by key hash
    revoked: list[str] = Field(default_factory=list)  # hashes, which nothing brings back

    @property
    def keys(self) -> list[str]:
        return [key for key in self.fields.get("api_keys", []) if key not in self.revoked]

    def but(self, **changes: object) -> "Record":
        return self.model_copy(update=changes)

    def encode(self) -> str:
        stored = self.model_dump(mode="json")
        for part in "fields", "declared":
            for name in _ADDED_FIELDS.intersection(stored[part] or ()):
                stored.setdefault("added", {}).setdefault(part, {})[name] = stored[part].pop(name)
        return json.dumps(stored, separators=(",", ":"))

    @classmethod
    def decode(cls, text: bytes) -> "Record":
        stored = json.loads(text)
        for part, fields in stored.pop("added", {}).items():
            stored[part] |= {name: fields[name] for name in _ADDED_FIELDS.intersection(fields)}
        return cls.model_validate(stored)


Records = dict[str, Record]


def apply_config(records: Records, declared: Mapping[str, Fields]) -> Records:
    """Apply what changed in the config since it was last applied, and nothing else."""
    applied = {
        name: _apply(records.get(name) or Record(), declared.get(name))
        for name in sorted({*records, *declared})
    }
    # A tenant that leaves the config is only disabled, since it has data. A model is removed.
    return applied | {
        name: record.but(fields={}, declared=None, dropped=False, deleted=True)
        for name, record in applied.items()
        if record.dropped and name.startswith(RECORD_PREFIX)
    }


def _apply(record: Record, new: Fields | None) -> Record:
    if new is None:
        if record.declared is None or record.dropped:
            return record
        # Remembered as a declared `enabled: false`, which declaring the tenant again undoes.
        off = {"enabled": False}
        return record.but(fields=record.fields | off, declared=record.declared | off, dropped=True)
    if new == record.declared:
        return record.but(dropped=False)
    old, fields = record.declared or {}, dict(record.fields)
    if record.deleted:
        record, old = record.but(deleted=False), {k: v for k, v in old.items() if k == "api_keys"}
    for name in {*old, *new}:
        if name == "api_keys":  # Key by key: the others may have been added or removed since.
            before, after = old.get(name, []), new.get(name, [])
            kept = [key for key in fields.get(name, []) if key in after or key not in before]
            fields[name] = kept + [key for key in after if key not in before and key not in kept]
        elif name not in new:
            fields.pop(name, None)
        elif name not in old or old[name] != new[name]:
            fields[name] = new[name]
    return record.but(fields=fields, declared=new, dropped=False)


def without_nulls(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def shared_keys(records: Records) -> set[str]:
    """The tenants that have a key which another has too. Such a key is refused."""
    owners = Counter(key for record in records.values() for key in set(record.keys))
    return {name for name, record in records.items() if any(owners[k] > 1 for k in record.keys)}


@dataclass(frozen=True)
class Tenant:
    name: str
    generation: str  # random, and part of every block key: replacing it forgets the cache
    settings: TenantSettings
    life: int = 0  # how often a tenant of this name has been deleted

    @property
    def owner(self) -> str:
        """Of results and files, which a later tenant of the same name must not inherit."""
        return f"{self.name}.{self.life}"

    def share(self, *, own_pool: bool) -> Share:
        cap = 1.0 if own_pool else self.settings.max_cache_share
        return Share(self.settings.weight, cap if self.settings.cache else 0.0, self.generation)
