"""The config's keys that no longer work, noted on disk for a start at which Redis is away."""

import logging
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from cluster.config import Settings
from cluster.stored import Stored
from cluster.tenants.records import Records

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Note(Stored):
    keys: list[str]


class WithdrawnKeys:
    def __init__(self, settings: Settings) -> None:
        installation = sha256(f"{settings.redis_url} {settings.redis_prefix}".encode()).hexdigest()
        self._file = Path(settings.state_dir, f"withdrawn-keys-{installation[:12]}.json")
        self._declared = {key for tenant in settings.tenants.values() for key in tenant.api_keys}
        self._noted = Note.load(self._file).keys if self._file.exists() else []

    def remove_from(self, records: Records) -> Records:
        return {
            name: record.but(revoked=[key for key in record.keys if key in self._noted])
            for name, record in records.items()
        }

    def note(self, records: Records) -> None:
        withdrawn = sorted(self._declared - {key for r in records.values() for key in r.keys})
        if withdrawn == self._noted:
            return
        self._noted = withdrawn
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            Note(withdrawn).save(self._file)
        except OSError as error:
            logger.error("Can't note revoked keys in state_dir: %s", error)
