"""What is recorded of each request. It holds no prompt, output or key."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from actors.timing import PHASES

traceparent = ContextVar("traceparent", default="")  # the caller's header


def id_of(response_id: str) -> str:
    """A response's id is the request's, after a prefix such as `chatcmpl-` or `msg_`."""
    return response_id[-32:]


@dataclass
class Summary:
    """Filled in along the request's path."""

    id: str = ""
    tenant: str = ""
    key: str = ""  # its id
    job: str = ""  # that it is a part of
    model: str = ""  # its first name; empty if the request was refused unread
    service_tier: str = ""
    pool: str = ""  # the last one, as is the replica
    replica: str = ""
    status: int = 200  # 499 if the caller left
    limit: str = ""  # that refused it
    inputs: int = 0  # that were embedded or scored
    prompt_length: int = 0  # in tokens, however many of them were computed
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    resumes: int = 0
    routing_seconds: float | None = None
    first_token_seconds: float | None = None
    seconds: float = 0
    started_at: float = field(default_factory=time.time)
    trace_id: str = ""
    _spent: dict[int | None, list[float]] = field(default_factory=dict)

    def spend(self, choice: int | None, seconds: Sequence[float]) -> None:
        """Add to a choice's time in the first `PHASES`, or with None to that of every choice."""
        spent = self._spent.setdefault(choice, [0.0] * len(PHASES))
        for phase, more in enumerate(seconds):
            spent[phase] += more

    @contextmanager
    def queueing(self, choice: int | None = None) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.spend(choice, [time.monotonic() - began])

    def phases(self) -> dict[str, float]:
        """Those of the slowest choice. They add up to `seconds`, as `gateway` has the rest."""
        nothing = [0.0] * len(PHASES)
        choices = (spent for choice, spent in self._spent.items() if choice is not None)
        both = zip(
            self._spent.get(None, nothing), max(choices, key=sum, default=nothing), strict=True
        )
        phases = dict(zip(PHASES, map(sum, both), strict=True))
        return {"gateway": max(0.0, self.seconds - sum(phases.values())), **phases}

    def fields(self) -> dict[str, Any]:
        shown = {name: value for name, value in vars(self).items() if name != "_spent"}
        shown |= {f"{phase}_seconds": seconds for phase, seconds in self.phases().items()}
        return {k: round(v, 4) if isinstance(v, float) else v for k, v in shown.items()}

    @property
    def outcome(self) -> str:
        named = {200: "ok", 409: "cancelled", 499: "cancelled", 429: "limited"}
        return named.get(self.status, "failed" if self.status >= 500 else "invalid")
