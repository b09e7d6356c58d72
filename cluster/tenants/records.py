"""What is stored about tenants, and how the config and run-time changes combine. No I/O."""

import secrets
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Fields = dict[str, Any]


def new_generation() -> str:
    return secrets.token_hex(16)


class Record(BaseModel):
    """One tenant, or (under the name `shared`) the shared pool."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    fields: Fields = Field(default_factory=dict)  # only those that someone set; keys are hashed
    declared: Fields | None = None  # the config's fields when last applied; None if not in it
    generation: str = Field(default_factory=new_generation)
    deleted: bool = False  # kept, so that an unchanged config doesn't bring the tenant back

    def but(self, **changes: object) -> "Record":
        return self.model_copy(update=changes)


Records = dict[str, Record]


def apply_config(records: Records, declared: Mapping[str, Fields]) -> Records:
    """Apply what changed in the config since it was last applied, and nothing else."""
    return {
        name: _apply(records.get(name) or Record(), declared.get(name))
        for name in sorted({*records, *declared})
    }


def _apply(record: Record, new: Fields | None) -> Record:
    if new == record.declared:
        return record
    if new is None:
        # Remembered as a declared `enabled: false`, which declaring the tenant again undoes.
        new = (record.declared or {}) | {"enabled": False}
        return record.but(fields=record.fields | {"enabled": False}, declared=new)
    old, fields = record.declared or {}, dict(record.fields)
    if record.deleted:
        record, old = record.but(deleted=False), {"api_keys": old.get("api_keys", [])}
    for name in {*old, *new}:
        if name == "api_keys":  # Key by key: the others may have been added or removed since.
            before, after = old.get(name, []), new.get(name, [])
            kept = [key for key in fields.get(name, []) if key in after or key not in before]
            fields[name] = kept + [key for key in after if key not in before and key not in kept]
        elif name not in new:
            fields.pop(name, None)
        elif name not in old or old[name] != new[name]:
            fields[name] = new[name]
    return record.but(fields=fields, declared=new)
