"""What a caller is told while Redis is away."""

from collections.abc import Iterator
from contextlib import contextmanager

from cache.connection import REDIS_ERRORS
from cluster.errors import UnavailableError


@contextmanager
def reachable(store: str) -> Iterator[None]:
    try:
        yield
    except REDIS_ERRORS as error:
        raise UnavailableError(f"{store} is away: {error}") from None
