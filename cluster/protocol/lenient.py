"""A client's field that we don't know is ignored and reported, unless it looks like a mistake."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import takewhile
from typing import ClassVar, Self
from urllib.parse import quote

from pydantic import PrivateAttr

from cluster.validation import Json, Model, field_error, keys_of

HEADER = "x-ignored-fields"
MAX_NAMED, MAX_NAME = 32, 100
_ignored = ContextVar[dict[str, None] | None]("ignored", default=None)  # None refuses them


class ClientModel(Model):
    PATH: ClassVar = ""  # in a body, without the places in lists

    @classmethod
    def unknown_key(cls, key: str, value: object) -> None:
        if _ignored.get() is None:
            super().unknown_key(key, value)
        if value is not None:
            spelled, known = _plain(key[:MAX_NAME]), _spellings(cls)
            for near in (name for plain, name in known if _is_slip(spelled, plain)):
                raise field_error(key, f"unknown key; did you mean {near!r}?")
            ignore(cls.PATH + key)


class ClientBody(ClientModel):
    _ignored: tuple[str, ...] = PrivateAttr(())

    @classmethod
    def read(cls, data: object, strict: bool = False) -> Self:
        """`parse`, which passes over unknown fields unless it is `strict`."""
        with ignoring(strict) as names:
            body = cls.parse(data)
        body._ignored = tuple(names)
        return body

    @property
    def ignored_header(self) -> dict[str, str]:
        names = (quote(name, errors="replace", safe="") for name in self._ignored)
        return {HEADER: ", ".join(names)} if self._ignored else {}


def ignore(name: str) -> None:
    names = _ignored.get()
    if names is not None and len(names) < MAX_NAMED:
        names[name[:MAX_NAME]] = None


def ignore_others(path: str, given: Json, known: Iterable[str]) -> None:
    """For an object that is read by hand."""
    for key in sorted(given.keys() - {*known})[:MAX_NAMED]:
        if given[key]:
            ignore(path + key)


@contextmanager
def ignoring(strict: bool = False) -> Iterator[dict[str, None]]:
    names: dict[str, None] = {}
    token = _ignored.set(None if strict else names)
    try:
        yield names
    finally:
        _ignored.reset(token)


def _plain(name: str) -> str:
    return re.sub("[-_ ]", "", name).lower()


@cache
def _spellings(model: type[Model]) -> list[tuple[str, str]]:
    return [(_plain(name), name) for name in sorted(keys_of(model))]


def _is_slip(typed: str, meant: str) -> bool:
    """Whether one letter is wrong, missing or extra, or two are swapped."""
    if len(meant) < 4 or abs(len(typed) - len(meant)) > 1:
        return typed == meant
    for _ in "start", "end":
        same = len([*takewhile(bool, map(str.__eq__, typed, meant))])
        typed, meant = typed[same:][::-1], meant[same:][::-1]
    return max(len(typed), len(meant)) <= 1 or (len(typed) == 2 and typed == meant[::-1])
