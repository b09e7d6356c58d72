"""A tenant's fields, the same in the config and over HTTP."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainSerializer,
    StrictBool,
    TypeAdapter,
    WrapValidator,
    model_validator,
)

from actors.protocol import SHARED
from cluster.config.keys import hash_configured_key
from cluster.validation import Duration, Integer, Listed, Model, Number, field_error

DEFAULT = "default"
EVERY_MODEL = "*"
UNLIMITED = 2**53  # exact in Redis's Lua

ServiceTier = Literal["priority", "default", "flex"]


def check_name(name: str) -> str:
    if not re.fullmatch("[a-z0-9][a-z0-9_-]{0,62}", name):
        raise ValueError("a tenant's name should match [a-z0-9][a-z0-9_-]{0,62}")
    if name == SHARED:
        raise ValueError("'shared' is reserved for the shared pool")
    return name


TenantName = Annotated[str, AfterValidator(check_name)]
HashedKey = Annotated[str, AfterValidator(hash_configured_key)]
AdapterName = Annotated[str, Field(pattern=r"^\w[\w.:/@-]{0,199}$")]
Source = Annotated[str, Field(min_length=1, max_length=1024)]
Bytes = Annotated[ByteSize, Field(ge=0, le=UNLIMITED)]
Count = Annotated[Integer, Field(ge=0, le=1024)]
Seconds = Annotated[Duration, Field(gt=0, le=7 * 86_400)]
_OR_UNLIMITED = WrapValidator(
    lambda value, parse: UNLIMITED if value == "unlimited" else parse(value)
)
_SHOWN = PlainSerializer(lambda value: "unlimited" if value == UNLIMITED else value)
Limit = Annotated[Integer, Field(ge=1, le=UNLIMITED), _OR_UNLIMITED, _SHOWN]
Budget = Annotated[Number, Field(ge=0, le=UNLIMITED), _OR_UNLIMITED, _SHOWN]


ReuseLength = Annotated[
    int, Field(ge=0, le=2**31), BeforeValidator(lambda value: 256 if value is True else value)
]


class Autoscale(Model):
    min: Count = 0
    max: Count
    target_ttft: Seconds = 2
    scale_down_after: Seconds = 60

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min > self.max:
            raise field_error("min", "should not be above max")
        return self


def _count_or_range(value: object) -> int | Autoscale:
    """Chosen by hand, since a union's errors would speak of both forms at once."""
    if isinstance(value, dict | Autoscale):
        return Autoscale.model_validate(value)
    return _COUNT.validate_python(value)


_COUNT: TypeAdapter[int] = TypeAdapter(Count)
Replicas = Annotated[int | Autoscale, BeforeValidator(_count_or_range)]


def as_range(replicas: int | Autoscale) -> Autoscale:
    return replicas if isinstance(replicas, Autoscale) else Autoscale(min=replicas, max=replicas)


Adapters = Annotated[dict[AdapterName, Source], Field(max_length=4096)]


class TenantModel(Model):
    """What a tenant has of one model: its own pool, and its adapters."""

    replicas: Replicas = 0
    prefill_replicas: Count = 0
    adapters: Adapters = Field(default_factory=dict)


class TenantTerms(Model):
    """Every field but the keys: what `tenant_defaults` can set."""

    enabled: StrictBool = True
    replicas: Replicas = 0
    prefill_replicas: Count = 0
    isolated: StrictBool = False
    weight: Annotated[Number, Field(ge=0.001, le=1_000_000)] = 1
    max_service_tier: ServiceTier = "default"
    cache: StrictBool = True
    max_cache_share: Annotated[Number, Field(ge=0, le=1)] = 1
    cache_reuse: ReuseLength = 0
    requests_per_minute: Limit = UNLIMITED
    tokens_per_minute: Limit = UNLIMITED
    max_concurrent: Limit = UNLIMITED
    budget_per_month: Budget = UNLIMITED
    max_context: Limit = UNLIMITED
    max_queued: Limit = 1000
    queue_timeout: Seconds = 300
    result_cache: StrictBool = False
    max_jobs: Limit = 10_000
    max_result_bytes: Bytes = ByteSize(256 << 20)
    max_file_bytes: Bytes = ByteSize(4 << 30)
    adapters: Adapters = Field(default_factory=dict)
    allowed_models: Annotated[list[Source], Listed] = Field([EVERY_MODEL], max_length=1024)
    models: dict[Source, TenantModel] = Field(default_factory=dict, max_length=1024)

    def of_model(self, key: str) -> "TenantModel | TenantTerms":
        """Its own fields are about the default model, whose key is empty."""
        return self.models.get(key, _NOTHING) if key else self

    def has_pool(self, key: str) -> bool:
        replicas = self.of_model(key).replicas
        return bool(replicas.max if isinstance(replicas, Autoscale) else replicas)

    def allows(self, names: Iterable[str]) -> bool:
        """Whether `allowed_models` has the model that goes by these names."""
        return not {EVERY_MODEL, *names}.isdisjoint(self.allowed_models)

    def model_of_adapter(self, name: str | None) -> str | None:
        """Its key, if the tenant has such an adapter."""
        return next((k for k in ("", *self.models) if name in self.of_model(k).adapters), None)

    def adapter_models(self) -> dict[str, str]:
        """The key of each adapter's model."""
        return {name: key for key in (*self.models, "") for name in self.of_model(key).adapters}


_NOTHING = TenantModel()


class TenantSettings(TenantTerms):
    api_keys: Annotated[list[HashedKey], Listed] = Field(default_factory=list)

    @property
    def unservable(self) -> bool:
        return self.isolated and not any(map(self.has_pool, ["", *self.models]))


UNSERVABLE = "an isolated tenant never uses a shared pool, so it needs replicas"
UNPRICED = (
    "a budget needs `prices`, in the config or for a model, or nothing would count against it"
)
