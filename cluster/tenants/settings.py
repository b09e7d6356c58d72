"""A tenant's fields, the same in the config and over HTTP."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field, StrictBool

from cluster.tenants.keys import hash_configured_key
from cluster.validation import Integer, Listed, Model

DEFAULT = "default"
SHARED = "shared"


def check_name(name: str) -> str:
    if not re.fullmatch("[a-z0-9][a-z0-9_-]{0,62}", name):
        raise ValueError("a tenant's name should match [a-z0-9][a-z0-9_-]{0,62}")
    if name == SHARED:
        raise ValueError("'shared' is reserved for the shared pool")
    return name


TenantName = Annotated[str, AfterValidator(check_name)]
Replicas = Annotated[Integer, Field(ge=0, le=1024)]
HashedKey = Annotated[str, AfterValidator(hash_configured_key)]


class TenantSettings(Model):
    api_keys: Annotated[list[HashedKey], Listed] = Field(default_factory=list)
    replicas: Replicas = 0
    enabled: StrictBool = True


@dataclass(frozen=True)
class Tenant:
    name: str
    generation: str  # random, and part of every block key: replacing it forgets the cache
    settings: TenantSettings
