"""A model's fields, the same in the config and over HTTP, and the names that models go by."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationError

from actors.config import ModelSource, is_path
from cluster.config.engine import EngineConfig
from cluster.config.prices import Prices
from cluster.config.templates import TemplateText, ToolFormat, read_template
from cluster.config.tenants import EVERY_MODEL, Autoscale, Count, Replicas, Source, TenantTerms
from cluster.validation import Listed, Model, field_error, locate, suggest

MAX_MODELS = 256
RECORD_PREFIX = "models."  # of a model's name among the records. No tenant's name has a dot.

Problem = tuple[str, str]  # a field, and what is wrong with it


def check_key(key: str) -> str:
    if len(key) > 100 or not re.fullmatch(r"\w[\w.:@-]*(/\w[\w.:@-]*)*", key, re.ASCII):
        raise ValueError(
            "a model's name should be up to 100 letters, digits and _.:@/-, like embed or org/name"
        )
    return key


def located(model: str) -> str:
    """A hub id as it is, and a folder as an absolute path."""
    try:
        return str(Path(model).expanduser().resolve()) if is_path(model) else model
    except (OSError, RuntimeError) as error:
        raise ValueError(f"should be a folder or a hub id: {error}") from None


def _read_if_text(template: object) -> object:
    return read_template(template) if isinstance(template, str) else template


ModelKey = Annotated[str, AfterValidator(check_key)]


@dataclass(frozen=True)
class ModelSpec:
    key: str  # its name under `models`, and empty for the default model
    names: tuple[str, ...]  # that requests may use
    source: ModelSource
    engine: EngineConfig
    chat_template: str | None = None
    tool_format: str = "auto"
    prices: Prices | None = None  # its own, in place of the config's
    replicas: int | Autoscale | None = None  # of its shared pool; None is auto
    prefill_replicas: int = 0

    @property
    def name(self) -> str:
        return self.names[0]


class ModelTerms(Model):
    """As they are stored."""

    model: Source
    revision: Source | None = None
    served_model_name: Annotated[list[Source], Listed] = Field(default_factory=list, max_length=64)
    chat_template: TemplateText | None = None
    tool_format: ToolFormat = "auto"
    engine: dict[str, JsonValue] = Field(default_factory=dict)  # checked once it is merged
    prices: Prices | None = None
    replicas: Replicas = 1
    prefill_replicas: Count = 0

    def spec(self, key: str, default: ModelSpec) -> ModelSpec:
        """Raises a `field_error` if `engine` can't go over the default model's."""
        return ModelSpec(
            key,
            tuple(dict.fromkeys([key, *self.served_model_name])),
            ModelSource(self.model, self.revision),
            _merged(default.engine, self.engine),
            self.chat_template,
            self.tool_format,
            self.prices,
            self.replicas,
            self.prefill_replicas,
        )


class ModelConfig(ModelTerms):
    """Only the config may read a template from a file; an HTTP caller may not."""

    model: Annotated[Source, AfterValidator(located)]
    chat_template: Annotated[TemplateText, BeforeValidator(_read_if_text)] | None = None


def _merged(top: EngineConfig, own: Mapping[str, Any]) -> EngineConfig:
    own = {name: value for name, value in own.items() if value is not None}
    inherited = top.model_dump(exclude_unset=True, exclude={"task"})  # which is of one checkpoint
    for alternatives in {"kv_blocks", "kv_cache"}, {"cache_reuse", "n_cache_reuse"}:
        if alternatives & own.keys():
            inherited = {k: v for k, v in inherited.items() if k not in alternatives}
    try:
        return EngineConfig.model_validate(inherited | own)
    except ValidationError as error:
        path, problem = locate(error.errors())
        raise field_error(".".join(map(str, ["engine", *path])), problem) from None


def name_clashes(
    spec: ModelSpec, others: Iterable[ModelSpec], tenants: Mapping[str, TenantTerms]
) -> Iterator[Problem]:
    """Of a model's names, with those of other models and of adapters."""
    taken = {
        name: f"an adapter of tenant {tenant!r}"
        for tenant, terms in tenants.items()
        for name in terms.adapter_models()
    }
    taken[EVERY_MODEL] = "every model, in allowed_models"
    for other in others:
        owner = f"the model {other.key!r}" if other.key else "the default model"
        taken |= dict.fromkeys(other.names if other.key != spec.key else (), owner)
    for name in filter(taken.__contains__, spec.names):
        yield "name" if name == spec.key else "served_model_name", f"{name!r} names {taken[name]}"


def unknown_models(terms: TenantTerms, models: Mapping[str, ModelSpec]) -> Iterator[Problem]:
    """What a tenant's fields get wrong about the models."""
    keys = {name: spec.key for spec in models.values() for name in spec.names}
    for name in terms.allowed_models:
        if name != EVERY_MODEL and name not in keys:
            yield "allowed_models", f"no model {name!r:.200}" + suggest(name, keys)
    for name in terms.models:
        if name not in keys:
            yield f"models.{name}", f"no model {name!r}" + suggest(name, filter(None, models))
        elif not keys[name]:
            yield f"models.{name}", "is the default model, whose fields are the tenant's own"
        elif keys[name] != name:
            yield f"models.{name}", f"is an alias; write {keys[name]!r}"
    uses = Counter(name for key in ("", *terms.models) for name in terms.of_model(key).adapters)
    for name, key in terms.adapter_models().items():
        where = f"models.{key}.adapters.{name}" if key else f"adapters.{name}"
        if name in keys and (key or keys[name]):  # Its adapter may stand in for the default model.
            yield where, f"{name!r} names a model"
        elif uses[name] > 1:
            yield where, f"{name!r} names an adapter of another model too"
