"""Structured log lines. Nothing passed here may hold a prompt, an output or a key."""

import json
import logging
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path
from typing import Any

from cluster.config.keys import key_id
from cluster.config.models import RECORD_PREFIX

logger = logging.getLogger("ray.serve")

# Who is making changes: `actor`, and over HTTP its `address`. Each door sets it.
acting: ContextVar[Mapping[str, str | None]] = ContextVar("acting")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "event_fields", None) or {"message": super().format(record)}
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps({"time": at, "level": record.levelname, "event": "message", **fields})


class _File(WatchedFileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:  # in opening it again after a rotation, which must fail no request
            self.handleError(record)


def log_to(file: Path | None) -> None:
    """Also append this process's lines to the file. Call it once Serve has set the logger up."""
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        handler = _File(file)
        handler.setFormatter(_JsonLines())
        logger.addHandler(handler)


def log_event(event: str, **fields: object) -> None:
    fields = {"event": event, **fields}
    logger.info("%s", json.dumps(fields), extra={"event_fields": fields})


def log_admin(action: str, **fields: object) -> None:
    log_event("admin", action=action, **fields, **acting.get({"actor": "config"}))


def log_change(action: str, name: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """An admin's or the config's change to a tenant's, a model's or the shared pool's fields."""
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    changes = {name: after.get(name) for name in names}
    keys = {}
    if "api_keys" in changes:
        old, new = (list(map(key_id, each.get("api_keys", ()))) for each in (before, after))
        changes["api_keys"], keys["removed_keys"] = new, [id for id in old if id not in new]
    subject = "model" if name.startswith(RECORD_PREFIX) else "tenant"
    log_admin(action, **{subject: name.removeprefix(RECORD_PREFIX)}, changes=changes, **keys)
