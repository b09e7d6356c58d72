"""What configs and requests share: checked keys, and errors that name the field."""

import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from cluster.errors import RequestError


def _no_booleans(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _seconds(duration: object) -> object:
    if isinstance(duration, str):
        if not (match := re.fullmatch(r"(\d{1,9})([smhd])", duration)):
            raise ValueError("should be like 90s, 30m or 1h")
        return int(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400}[match[2]]
    return duration


Json = dict[str, Any]
Integer = Annotated[int, BeforeValidator(_no_booleans)]
Number = Annotated[float, BeforeValidator(_no_booleans)]
Duration = Annotated[Number, BeforeValidator(_seconds)]
Positive = Annotated[Integer, Field(ge=1)]
# A constraint makes pydantic decode the string, and so refuse lone surrogates.
Text = Annotated[str, StringConstraints(min_length=0)]
Name = Annotated[str, StringConstraints(min_length=1)]
Listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, if any is near."""
    nearest = get_close_matches(str(word)[:100], list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def field_error(field: object, problem: str) -> PydanticCustomError:
    """An error about one field, for a validator of the whole model to raise."""
    context = {"field": str(field)[:100].encode(errors="replace").decode(), "problem": problem}
    return PydanticCustomError("field", "{problem}", context)


def locate(errors: Sequence[Mapping[str, Any]]) -> tuple[list[str | int], str]:
    """The path and the text of the first of pydantic's errors. Never the value: it may be a key."""
    first = errors[0]
    path = [part for part in first["loc"] if part != "[key]"]
    if first["type"] == "field":
        path.append(first["ctx"]["field"])
    return path, first["msg"].removeprefix("Value error, ")


def request_error(path: Sequence[str | int], problem: str) -> RequestError:
    return RequestError(problem, param=".".join(map(str, path)) or None)


@cache
def keys_of(model: type[BaseModel]) -> set[str]:
    return {field.alias or name for name, field in model.model_fields.items()}


class Model(BaseModel):
    """Refuses unknown keys. A null is the same as leaving the key out."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            return {} if data is None else data
        known = keys_of(cls)
        for key, value in data.items():
            if key not in known:
                cls.unknown_key(key, value)
        return {k: v for k, v in data.items() if k in known and v is not None}

    @classmethod
    def unknown_key(cls, key: str, value: object) -> None:
        raise field_error(key, "unknown key" + suggest(key, keys_of(cls)))

    @classmethod
    def parse(cls, data: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise request_error(*locate(error.errors())) from None
