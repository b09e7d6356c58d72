"""Profiles: the lists of plugins that a config names, and how their entries are loaded."""

from pkgutil import resolve_name
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cluster.routing.builtin import PLUGINS
from cluster.routing.protocols import Filter, Picker, ResponseHook, Scorer
from cluster.validation import Model, Number, suggest

PROFILES: dict[str, list[Any]] = {
    "warmest": [
        "overload",
        "queued_prefill",
        # New prefill weighs more than waiting, because it also delays everyone behind it.
        {"plugin": "new_prefill", "weight": 4},
        "eviction",
        {"plugin": "in_flight", "weight": 32},
        {"plugin": "cold_adapter", "weight": 256},
        {"plugin": "cheapest", "options": {"margin": 96, "ratio": 0.1}},
    ],
    "least_loaded": ["in_flight", "in_turn"],
    "round_robin": ["in_turn"],
}


class PluginSpec(Model):
    plugin: str  # a built-in's name, or `module:Class`
    weight: Number = 1.0
    options: dict[str, Any] = Field(default_factory=dict)

    def create(self) -> object:
        if self.plugin not in PLUGINS and not {":", "."} & set(self.plugin):
            raise ValueError(f"no plugin {self.plugin!r}" + suggest(self.plugin, PLUGINS))
        try:
            return (PLUGINS.get(self.plugin) or resolve_name(self.plugin))(**self.options)
        except Exception as error:
            raise ValueError(f"can't load {self.plugin!r}: {error!r}") from error

    @model_validator(mode="after")
    def _loads(self) -> Self:
        plugin = self.create()
        if not isinstance(plugin, Filter | Scorer | Picker | ResponseHook):
            raise ValueError(f"{self.plugin!r} has none of keep, cost, pick and on_response")
        if "weight" in self.model_fields_set and not isinstance(plugin, Scorer):
            raise ValueError(f"{self.plugin!r} is not a scorer, so it takes no weight")
        return self


def _expand(profile: object) -> object:
    if isinstance(profile, str):
        if profile not in PROFILES:
            known = suggest(profile, PROFILES) or f"; there are {', '.join(PROFILES)}"
            raise ValueError(f"no profile {profile!r}{known}")
        profile = PROFILES[profile]
    if not isinstance(profile, list):
        return profile
    return [{"plugin": entry} if isinstance(entry, str) else entry for entry in profile]


def _one_picker(specs: list[PluginSpec]) -> list[PluginSpec]:
    if sum(isinstance(spec.create(), Picker) for spec in specs) > 1:
        raise ValueError("a profile has at most one picker")
    return specs


Profile = Annotated[list[PluginSpec], BeforeValidator(_expand), AfterValidator(_one_picker)]
