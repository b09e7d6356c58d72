"""The errors that callers see, whichever door they came through."""

import builtins
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar


class RequestError(Exception):
    """A request that can't be served. By default the caller's fault, and `param` names where."""

    status = 400
    type = "invalid_request_error"
    builtin: builtins.type[Exception] = ValueError
    default_headers: ClassVar[Mapping[str, str]] = {}

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code
        self.headers = dict(self.default_headers)

    def __str__(self) -> str:
        return f"{self.param}: {self.args[0]}" if self.param else str(self.args[0])


class UnauthorizedError(RequestError):
    status, type, builtin = 401, "authentication_error", PermissionError
    default_headers: ClassVar = {"www-authenticate": "Bearer"}


class ForbiddenError(RequestError):
    status, type, builtin = 403, "permission_error", PermissionError


class NotFoundError(RequestError):
    status = 404


class TooLargeError(RequestError):
    status = 413


class RateLimitError(RequestError):
    status, type, builtin = 429, "rate_limit_error", RuntimeError

    def __init__(self, message: str, wait: float = 1, headers: Mapping[str, str] = {}) -> None:
        seconds = max(1, math.ceil(wait))
        super().__init__(
            f"rate limit: {message}; retry after {seconds} s", code="rate_limit_exceeded"
        )
        self.headers = {**headers, "retry-after": str(seconds)}


class ServerError(RequestError):
    status, type, builtin = 500, "server_error", RuntimeError


class UnavailableError(ServerError):
    status = 503
    default_headers: ClassVar = {"retry-after": "1"}


@contextmanager
def builtin_errors() -> Iterator[None]:
    """Raise built-in exceptions instead of ours, which a handle's caller couldn't unpickle."""
    try:
        yield
    except RequestError as error:
        plain = error.builtin(str(error))
    else:
        return
    raise plain  # outside the handler, so that it doesn't carry ours as its context
