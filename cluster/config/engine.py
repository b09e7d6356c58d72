"""The config's `engine` section: `EngineSettings`, checked, and as people write its values."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, ByteSize, Field, StrictBool, create_model, model_validator

from actors.config import AUTO, EIGHT_BIT_KV, EngineSettings
from cluster.config.tenants import ReuseLength
from cluster.validation import Duration, Integer, Model, Number, field_error

Auto = BeforeValidator(lambda value: None if value == "auto" else value)
_TYPES = {"bytes": ByteSize, "seconds": Duration, int: Integer, float: Number, bool: StrictBool}


def _checked(setting: "dataclasses.Field[Any]") -> tuple[Any, Any]:
    """Its type and its default, which is None for auto."""
    least, most, unit = map(setting.metadata.get, ("least", "most", "unit"))
    kind: Any = Annotated[_TYPES.get(unit or setting.type, setting.type), Field(ge=least, le=most)]
    if setting.default == "auto" or (setting.default == AUTO and least):
        return Annotated[kind | None, Auto], None
    return kind, Field(setting.default, validate_default=True)


if TYPE_CHECKING:
    _Declared = Model
else:
    _fields = {
        each.name: _checked(each) for each in dataclasses.fields(EngineSettings) if each.repr
    }
    _Declared = create_model("_Declared", __base__=Model, **_fields)


class EngineConfig(_Declared):
    cache_reuse: ReuseLength = 0  # the tenants' default, which the engine gets with each request

    @model_validator(mode="before")
    @classmethod
    def _llama_cpps_name(cls, data: object) -> object:
        if not isinstance(data, dict) or "n_cache_reuse" not in data:
            return data
        if "cache_reuse" in data:
            raise field_error("n_cache_reuse", "is another name for cache_reuse; set only one")
        return {"cache_reuse" if k == "n_cache_reuse" else k: v for k, v in data.items()}

    @model_validator(mode="after")
    def _one_cache_size(self) -> Self:
        if self.settings.kv_blocks and self.settings.kv_cache:
            raise field_error("kv_cache", "set either this or kv_blocks, not both")
        return self

    @model_validator(mode="after")
    def _reuse_needs_floats(self) -> Self:
        if self.cache_reuse and (kv_dtype := self.settings.kv_dtype) in EIGHT_BIT_KV:
            raise field_error(
                "cache_reuse", f"needs KV of 16 bits or more, not kv_dtype {kv_dtype}"
            )
        return self

    @model_validator(mode="after")
    def _reuse_needs_whole_windows(self) -> Self:
        if self.cache_reuse and self.settings.sliding_windows == "free":
            raise field_error("cache_reuse", "can't go with sliding_windows: free")
        return self

    @model_validator(mode="after")
    def _whole_gpus_for_ranks(self) -> Self:
        if self.settings.tensor_parallel > 1 and self.settings.gpu_fraction < 1:
            raise field_error(
                "gpu_fraction", "must be 1 with tensor_parallel: each rank takes a GPU"
            )
        return self

    @property
    def settings(self) -> EngineSettings:
        given = self.model_dump(exclude={"cache_reuse"}, exclude_none=True)
        return EngineSettings(**given, reuses_chunks=self.cache_reuse > 0)

    def explained(self, effective: EngineSettings) -> dict[str, dict[str, object]]:
        """Each setting's value on a replica, and where that came from."""
        values = dataclasses.asdict(effective) | {"cache_reuse": self.cache_reuse}
        del values["reuses_chunks"]
        origins = dict.fromkeys(self.model_fields_set, "config")
        origins |= {name: "auto" for name, value in self if value is None}
        return {k: {"value": v, "from": origins.get(k, "default")} for k, v in values.items()}
