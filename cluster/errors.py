"""The errors that callers see, whichever door they came through."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar


class RequestError(Exception):
    """A request that can't be served. By default the caller's fault, and `param` names where."""

    status = 400
    type = "invalid_request_error"
    default_headers: ClassVar[Mapping[str, str]] = {}
    final = False  # though its status says to try again
    limit = ""  # the tenant's field that it ran into
    logged = False  # in a request's own line

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code
        self.headers = dict(self.default_headers)

    def __str__(self) -> str:
        return f"{self.param}: {self.args[0]}" if self.param else str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        """Without calling `__init__`, whose arguments differ from class to class."""
        return _blank, (self.__class__, self.args), vars(self)

    @property
    def retry_after(self) -> int | None:
        """Seconds, if trying again may help."""
        seconds = self.headers.get("retry-after")
        return int(seconds) if seconds and not self.final else None

    def envelope(self) -> dict[str, Any]:
        details = {"message": str(self), "type": self.type, "param": self.param, "code": self.code}
        return {"error": details}

    def event(self) -> dict[str, Any]:
        """For a stream whose status has been sent."""
        return {"error": self.envelope()["error"] | {"status": self.status}}


def _blank(kind: type[RequestError], args: tuple[Any, ...]) -> RequestError:
    return kind.__new__(kind, *args)


class UnauthorizedError(RequestError):
    status, type = 401, "authentication_error"
    default_headers: ClassVar = {"www-authenticate": "Bearer"}


class ForbiddenError(RequestError):
    status, type = 403, "permission_error"


class NotFoundError(RequestError):
    status = 404


class ConflictError(RequestError):
    status = 409


class CancelledWorkError(RequestError):
    status = 409


class TooLargeError(RequestError):
    status = 413


class RateLimitError(RequestError):
    status, type = 429, "rate_limit_error"

    def __init__(
        self, limit: str, message: str, wait: float = 1, headers: Mapping[str, str] = {}
    ) -> None:
        seconds = max(1, math.ceil(wait))
        super().__init__(
            f"rate limit: {message}; retry after {seconds} s", code="rate_limit_exceeded"
        )
        self.limit, self.headers = limit, {**headers, "retry-after": str(seconds)}
        self.final = headers.get("x-should-retry") == "false"


class BudgetError(RequestError):
    status, type, limit, final = 429, "insufficient_quota", "budget_per_month", True
    default_headers: ClassVar = {"x-should-retry": "false"}

    def __init__(self, message: str) -> None:
        super().__init__(message, code="insufficient_quota")


class ServerError(RequestError):
    status, type = 500, "server_error"


class InternalError(ServerError):
    """Stands for an exception that nobody expected, and whose text isn't for callers."""

    def __init__(self) -> None:
        super().__init__("an internal error; see the gateway's log")


class UnavailableError(ServerError):
    status = 503
    default_headers: ClassVar = {"retry-after": "1"}


class HopelessError(UnavailableError):
    """Trying again would fail again, or do harm."""

    final = True
    default_headers: ClassVar = {"x-should-retry": "false"}  # which OpenAI's clients obey


class FailedError(HopelessError):
    status = 500


_BUILTINS: dict[int, type[Exception]] = {
    **dict.fromkeys((400, 404, 413), ValueError),
    **dict.fromkeys((401, 403), PermissionError),
    408: TimeoutError,
}


def builtin_error(
    message: str, status: int, code: str | None, retry_after: int | None = None
) -> Exception:
    error = _BUILTINS.get(status, RuntimeError)(message)
    vars(error).update(status=status, code=code, retry_after=retry_after)
    return error


@contextmanager
def builtin_errors() -> Iterator[None]:
    """Raise built-in exceptions instead of ours, which a handle's caller couldn't unpickle."""
    try:
        yield
    except RequestError as error:
        plain = builtin_error(str(error), error.status, error.code, error.retry_after)
    else:
        return
    raise plain  # outside the handler, so that it doesn't carry ours as its context
