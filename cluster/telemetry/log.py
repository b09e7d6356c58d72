"""Structured log lines. Nothing passed here may hold a prompt, an output or a key."""

import json
import logging
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from cluster.config.keys import key_id
from cluster.config.models import RECORD_PREFIX

logger = logging.getLogger("ray.serve")

# Who is making changes: `actor`, and over HTTP its `address`. Each door sets it.
acting: ContextVar[Mapping[str, str | None]] = ContextVar("acting")


@dataclass
class Summary:
    """Filled in along the request's path."""

    id: str = ""
    tenant: str = ""
    key: str = ""  # its id
    job: str = ""  # that it is a part of
    model: str = ""  # its first name; empty if the request was refused unread
    service_tier: str = ""
    pool: str = ""  # the last one, as is the replica
    replica: str = ""
    status: int = 200  # 499 if the caller left
    limit: str = ""  # that refused it
    inputs: int = 0  # that were embedded or scored
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    resumes: int = 0
    routing_seconds: float | None = None
    first_token_seconds: float | None = None
    seconds: float = 0

    @property
    def outcome(self) -> str:
        named = {200: "ok", 409: "cancelled", 499: "cancelled", 429: "limited"}
        return named.get(self.status, "failed" if self.status >= 500 else "invalid")


def log_event(event: str, **fields: object) -> None:
    logger.info("%s", json.dumps({"event": event, **fields}))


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
