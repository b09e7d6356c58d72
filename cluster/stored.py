"""Records that are kept as JSON, each with the version of its format."""

import json
from typing import ClassVar, Self

from cluster.errors import ServerError


class Stored:
    """The base of a dataclass whose fields are JSON."""

    FORMAT: ClassVar = 1

    def encode(self) -> bytes:
        return json.dumps({"format": self.FORMAT, **vars(self)}, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, stored: bytes) -> Self:
        fields = json.loads(stored)
        if (format := fields.pop("format")) != cls.FORMAT:
            raise ServerError(f"this {cls.__name__} has format {format}, of a newer Warmfront")
        return cls(**fields)
