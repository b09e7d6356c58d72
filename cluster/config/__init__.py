"""The application's settings, and the one place that fills their defaults."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator
from pydantic_core import PydanticCustomError

from actors.config import EngineSettings as EngineSettings
from actors.config import ModelSource
from cache.connection import SENTINEL, RedisAddress
from cluster.config.engine import Auto, EngineConfig
from cluster.config.jobs import JobsConfig
from cluster.config.keys import hash_configured_key
from cluster.config.models import (
    MAX_MODELS,
    RECORD_PREFIX,
    ModelConfig,
    ModelKey,
    ModelSpec,
    located,
    name_clashes,
    unknown_models,
)
from cluster.config.prices import Prices
from cluster.config.templates import SHIPPED as SHIPPED
from cluster.config.templates import TemplateOrFile, ToolFormat
from cluster.config.tenants import (
    UNLIMITED,
    UNPRICED,
    UNSERVABLE,
    Count,
    Replicas,
    TenantName,
    TenantSettings,
    TenantTerms,
)
from cluster.config.tenants import ReuseLength as ReuseLength
from cluster.config.workflows import Workflow, WorkflowName
from cluster.images.limits import ImageLimits
from cluster.routing.profiles import Profile
from cluster.validation import Duration, Integer, Listed, Model, Name, Positive, field_error
from cluster.validation import Number as Number

APP_NAME = "warmfront"
_SENTINELS = re.compile(r"[^/]+//([^/]*@)?[^/,@]+(,[^/,@]+)*/[^/?]+(/\d*)?(\?.*)?")


def _from_environment(value: object) -> object:
    if not (isinstance(value, str) and value.startswith("env:")):
        return value
    name = value.removeprefix("env:")
    if not os.environ.get(name):
        raise ValueError(f"the environment variable {name} is not set")
    return os.environ[name]


def _redis_url(url: str) -> str:
    if not re.match(r"(rediss?(\+sentinel)?|unix)://", url):
        raise ValueError("should start with redis://, rediss://, unix:// or redis+sentinel://")
    if SENTINEL in url.partition(":")[0] and not _SENTINELS.fullmatch(url):
        raise ValueError(
            "should name the master, as in redis+sentinel://HOST:PORT,HOST:PORT/NAME/0"
        )
    try:
        RedisAddress(url, "").connect().connection_pool.make_connection()  # connects to nothing
    except TypeError as error:
        raise ValueError(f"has an option that doesn't apply: {error}") from None
    except Exception:  # whose text could show part of a password
        raise ValueError("has a bad port or option, or a password that needs %-encoding") from None
    return url


def _log_file(path: Path) -> Path:
    if (path := path.expanduser().absolute()).is_dir():
        raise ValueError("is a folder, and should be a file")
    return path


def _collector(url: str) -> str:
    if not re.match(r"https?://[^/\s]", url):
        raise ValueError("should be the URL of OTLP over HTTP, like http://collector:4318")
    try:
        import opentelemetry.exporter.otlp.proto.http  # noqa: F401
    except ImportError:
        raise ValueError("needs an extra: pip install 'warmfront[otel]'") from None
    return url


def _origin(origin: str) -> str:
    """As a browser sends it."""
    if not re.fullmatch(r"\*|[a-z-]+://[^/*\s]+", origin := origin.lower().removesuffix("/")):
        raise ValueError("should be * or like https://chat.example.com, without a path")
    return origin


Origin = Annotated[str, AfterValidator(_origin)]
FromEnvironment = BeforeValidator(_from_environment)
ConfiguredKey = Annotated[str, FromEnvironment, AfterValidator(hash_configured_key)]


class RoutingConfig(Model):
    profile: Profile = Field(default="warmest", validate_default=True)
    pull_from_peers: StrictBool = True
    eviction: Literal["learned", "lru"] = "learned"
    prefill_threshold: Annotated[Integer, Field(ge=0)] = 256


class GatewayConfig(Model):
    replicas: Annotated[Positive, Field(le=1024)] = 1
    max_json_values: Positive = 500_000  # strings, arrays and objects in a body
    unknown_fields: Literal["ignore", "refuse"] = "ignore"
    cors_origins: Annotated[list[Origin], Listed] = Field(default_factory=list)
    stream_keepalive: Annotated[Duration, Field(gt=0, le=86_400)] | None = None

    @property
    def is_strict(self) -> bool:
        return self.unknown_fields == "refuse"


class SharedConfig(Model):
    replicas: Annotated[Replicas | None, Auto] = None
    prefill_replicas: Count = 0


class TenantConfig(TenantSettings):
    """Only the config may read keys from the environment; an HTTP caller may not."""

    api_keys: Annotated[list[ConfiguredKey], Listed] = Field(default_factory=list)


class Settings(Model):
    model: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: Name | None = None
    release: str | int | float | None = None  # Only changing it matters: Serve then builds anew.
    served_model_name: Annotated[list[Name], Listed] = Field(default_factory=list)
    chat_template: TemplateOrFile | None = None
    tool_format: ToolFormat = "auto"
    models: dict[ModelKey, ModelConfig] = Field(default_factory=dict, max_length=MAX_MODELS)
    control_tokens_in_messages: StrictBool = False
    state_dir: Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())] = Field(
        default=Path(".warmfront"), validate_default=True
    )
    redis_url: Annotated[str, FromEnvironment, AfterValidator(_redis_url)] | None = Field(
        default=None, repr=False
    )
    redis_prefix: Annotated[str, Field(pattern=r"^[\w.:-]{1,100}$")] = "warmfront"
    allow_old_redis: StrictBool = False
    admin_key: ConfiguredKey | None = None
    metrics_key: ConfiguredKey | None = None
    log_file: Annotated[Path, AfterValidator(_log_file)] | None = None
    otlp_endpoint: Annotated[str, FromEnvironment, AfterValidator(_collector)] | None = None
    drain_timeout: Annotated[Duration, Field(ge=0, le=86_400)] = 600.0
    engine: EngineConfig = Field(default_factory=EngineConfig)
    routing: RoutingConfig = Field(default_factory=RoutingConfig)
    shared: SharedConfig = Field(default_factory=SharedConfig)
    gateway: GatewayConfig = Field(default_factory=GatewayConfig)
    images: ImageLimits = Field(default_factory=ImageLimits)
    prices: Prices | None = None
    tenant_defaults: TenantTerms = Field(default_factory=TenantTerms)
    tenants: dict[TenantName, TenantConfig] = Field(default_factory=dict)
    jobs: JobsConfig = Field(default_factory=JobsConfig)
    workflows: dict[WorkflowName, Workflow] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _gateways_share_their_results(self) -> Self:
        if self.jobs.store == "memory" and self.gateway.replicas > 1:
            raise field_error("jobs.store", "memory is one gateway's own, and there are several")
        return self

    @model_validator(mode="after")
    def _any_page_needs_a_key(self) -> Self:
        if "*" in self.gateway.cors_origins and not self.admin_key:
            raise field_error("gateway.cors_origins", "* needs admin_key, or any page is admin")
        return self

    @model_validator(mode="after")
    def _keys_have_one_owner(self) -> Self:
        if self.metrics_key and self.metrics_key == self.admin_key:
            raise field_error("metrics_key", "should differ from admin_key")
        owners = {self.admin_key: "admin_key", self.metrics_key: "metrics_key"}
        for name, tenant in self.tenants.items():
            where = f"tenants.{name}.api_keys"
            if tenant.api_keys and not self.admin_key:
                raise field_error(where, "tenant keys need admin_key, which turns checking on")
            for key in tenant.api_keys:
                if owners.setdefault(key, where) != where:
                    raise field_error(where, f"a key is also in {owners[key]}")
        return self

    @model_validator(mode="after")
    def _every_tenant_can_be_served(self) -> Self:
        for name, tenant in self._tenant_settings().items():
            if tenant.unservable:
                raise field_error(f"tenants.{name}.isolated", UNSERVABLE)
        return self

    @model_validator(mode="after")
    def _budgets_have_prices(self) -> Self:
        sections = {f"tenants.{name}": tenant for name, tenant in self.tenants.items()}
        priced = self.prices or any(model.prices for model in self.models.values())
        for where, terms in {"tenant_defaults": self.tenant_defaults, **sections}.items():
            if terms.budget_per_month != UNLIMITED and not priced:
                raise field_error(f"{where}.budget_per_month", UNPRICED)
        return self

    @model_validator(mode="after")
    def _names_mean_one_model(self) -> Self:
        specs, tenants = {"": self.default_model()}, self._tenant_settings()
        for key, model in self.models.items():
            try:
                specs[key] = model.spec(key, specs[""])
            except PydanticCustomError as error:
                field = (error.context or {})["field"]
                raise field_error(f"models.{key}.{field}", error.message()) from None
            for field, problem in name_clashes(specs[key], specs.values(), tenants):
                raise field_error(f"models.{key}.{field}".removesuffix(".name"), problem)
        sections = {f"tenants.{name}": tenant for name, tenant in tenants.items()}
        for where, terms in {"tenant_defaults": self.tenant_defaults, **sections}.items():
            for field, problem in unknown_models(terms, specs):
                raise field_error(f"{where}.{field}", problem)
        return self

    def _tenant_settings(self) -> dict[str, TenantSettings]:
        declared, defaults = self.declared(), self.default_fields()
        return {n: TenantSettings(**defaults | declared[n]) for n in ("default", *self.tenants)}

    def default_fields(self) -> dict[str, Any]:
        given = self.tenant_defaults.model_dump(mode="json", exclude_unset=True)
        return {"cache_reuse": self.engine.cache_reuse} | given

    @property
    def disk_root(self) -> Path:
        return self.state_dir / "blocks"

    @property
    def model_names(self) -> list[str]:
        return self.served_model_name or [self.model]

    def source(self) -> ModelSource:
        return ModelSource(located(self.model), self.revision)

    def default_model(self, source: ModelSource | None = None) -> ModelSpec:
        """`source` is `source()` where the config was read, whose folder may not be ours."""
        names, text = tuple(self.model_names), (self.chat_template, self.tool_format)
        return ModelSpec("", names, source or self.source(), self.engine, *text)

    def declared(self) -> dict[str, dict[str, Any]]:
        """The fields that the config sets, for each tenant and model, and for the shared pool."""
        sections: dict[str, Model] = {"default": TenantConfig(), "shared": self.shared}
        sections |= {RECORD_PREFIX + key: model for key, model in self.models.items()}
        return {
            name: section.model_dump(mode="json", exclude_unset=True, exclude_none=True)
            for name, section in (sections | self.tenants).items()
        }
