"""Records that are kept as versioned JSON, and what a caller is told while their store is away."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Self

from cache.connection import REDIS_ERRORS
from cluster.errors import ServerError, UnavailableError


class Stored:
    """The base of a dataclass whose fields are JSON."""

    FORMAT: ClassVar = 1

    def encode(self) -> bytes:
        fields = {"format": self.FORMAT, **vars(self)}
        return json.dumps(fields, separators=(",", ":"), default=list).encode()

    @classmethod
    def decode(cls, stored: bytes) -> Self:
        fields = json.loads(stored)
        if (format := fields.pop("format")) != cls.FORMAT:
            raise ServerError(f"this {cls.__name__} has format {format}, of a newer Warmfront")
        return cls(**fields)

    @classmethod
    def decode_all(cls, stored: Iterable[bytes]) -> list[Self]:
        return list(map(cls.decode, stored))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.decode(path.read_bytes())
        except (ValueError, KeyError, TypeError):
            raise ServerError(
                f"{path.name} in state_dir is damaged; restore or remove it"
            ) from None

    def save(self, path: Path) -> None:
        """Whole or not at all, also through a power cut."""
        with (draft := path.with_suffix(".draft")).open("wb") as file:
            file.write(self.encode())
            file.flush()
            os.fsync(file)
        draft.replace(path)


@contextmanager
def reachable(store: str) -> Iterator[None]:
    try:
        yield
    except REDIS_ERRORS as error:
        raise UnavailableError(f"{store} is away: {error}") from None
