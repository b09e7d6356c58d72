"""Structured log lines. Nothing passed here may hold a prompt, an output or a key."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from cluster.config.keys import key_id

logger = logging.getLogger("ray.serve")


def log_event(event: str, **fields: object) -> None:
    logger.info("%s", json.dumps({"event": event, **fields}))


def log_change(action: str, name: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """An admin's or the config's change to a tenant's or the shared pool's fields."""
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    changes = {name: after.get(name) for name in names}
    if "api_keys" in changes:
        changes["api_keys"] = list(map(key_id, changes["api_keys"] or ()))
    log_event("admin", action=action, tenant=name, changes=changes)
