"""One request, as it stands after its door has checked it."""

import secrets
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, get_args

from cluster import offload
from cluster.config.tenants import ServiceTier
from cluster.protocol.base import Body, Head
from cluster.protocol.messages import Chat, Prompt
from cluster.protocol.options import AskedTier, CacheOptions, Options
from cluster.protocol.results import CompletionDelta
from cluster.telemetry.summary import Summary
from cluster.tenants.records import Tenant

SERVICE_TIERS: tuple[ServiceTier, ...] = get_args(ServiceTier)  # as the engine numbers them
_NEAREST: dict[str, ServiceTier] = {"auto": "default", "scale": "priority", "fast": "priority"}


def granted_tier(asked: AskedTier, tenant: Tenant) -> ServiceTier:
    """The one asked for, lowered to the tenant's highest."""
    tiers = _NEAREST.get(asked, asked), tenant.settings.max_service_tier
    return SERVICE_TIERS[max(map(SERVICE_TIERS.index, tiers))]


@dataclass(frozen=True)
class GenerationRequest:
    tenant: Tenant
    key: str  # whom usage is counted under: a key's id, `admin`, `local` or `handle`
    prompts: Sequence[Prompt]
    options: Options
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    headers: dict[str, str] = field(default_factory=dict)  # for the response; filled on the way
    summary: Summary = field(default_factory=Summary)  # filled on the way, too
    created: int = field(default_factory=lambda: int(time.time()))
    seed: int = field(default_factory=lambda: secrets.randbits(63))  # unless the options have one
    earlier: Sequence[CompletionDelta] = ()  # from a try that was cut short

    @classmethod
    def of(cls, body: Body, tenant: Tenant, key: str) -> Self:
        return cls(tenant, key, body.prompts(), body)

    @classmethod
    def to_prewarm(cls, tenant: Tenant, key: str, prompt: Prompt, options: CacheOptions) -> Self:
        given = {name: getattr(options, name) for name in CacheOptions.model_fields}
        return cls(tenant, key, [prompt], Options.model_construct(**given, max_tokens=0))

    def head(self, model: str) -> Head:
        return Head(self.id, self.created, model, self.service_tier)

    @property
    def generates(self) -> bool:
        return self.options.max_tokens != 0

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompts[0], Chat)

    @property
    def is_large(self) -> bool:
        options = self.options
        compiles = options.tools or options.response_format.json_schema
        large = offload.is_large((self.prompts, options, self.earlier))
        return bool(large or compiles or options.structured_outputs.given)

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.options.n

    @cached_property
    def service_tier(self) -> ServiceTier:
        return granted_tier(self.options.service_tier, self.tenant)
