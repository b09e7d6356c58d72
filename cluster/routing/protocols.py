"""What routing plugins see and do. The data is fetched beforehand, so plugins need no I/O."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from cache.keys import BlockHash


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    tenant: str
    prompt_tokens: int
    max_tokens: int
    block_size: int
    keys: Sequence[BlockHash]
    affinity: str = ""  # the caller's `prompt_cache_key`
    anchors: Sequence[int] = ()  # only with chunk reuse
    adapter: str = ""  # its digest
    recomputes: bool = False  # whatever is cached, as prompt logprobs do
    double_cost_context: float = math.inf  # the position at which a token costs twice the first

    def work(self, cached_tokens: int) -> float:
        """What computing the rest of the prompt costs, in tokens at the start of one."""
        middle = (cached_tokens + self.prompt_tokens) / 2
        return (self.prompt_tokens - cached_tokens) * (1 + middle / self.double_cost_context)


@dataclass(frozen=True, slots=True)
class Candidate:
    """A replica, as it stands for one request."""

    id: str
    cached_tokens: int = 0  # of this prompt: held there, or being computed there
    queued_tokens: int = 0  # of other prompts, still to be computed
    requests: int = 0  # in flight
    coming_tokens: int = 0  # of `cached_tokens`, those that aren't there yet
    host_tokens: int = 0  # and those in its host and disk tiers
    disk_tokens: int = 0
    movable_tokens: int = 0  # beyond them, an estimate of what chunk reuse would find
    has_adapter: bool = False  # the request's, on its device
    passable_tokens: int = 0  # of `queued_tokens`, what its tenant's longer prompts have beyond it
    seen_tokens: int = 0  # of this prompt, that it has computed, though perhaps with no checkpoint
    evicted_tokens: int = 0  # of its tenant's own cache there, for want of room in its share
    # The rest are from the replica's measured rates.
    slowness: float = 1.0  # the time of its prefill, over that of the pool's average replica
    host_cost: float | None = None  # the time to fetch a token, over the time to compute one
    disk_cost: float | None = None
    # By how much `queued_tokens` and `passable_tokens` understate their `Request.work` that is
    # left. They count neither attention nor what has been computed by now.
    queued_extra: float = 0.0
    passable_extra: float = 0.0

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def held_tokens(self) -> int:
        return self.cached_tokens - self.coming_tokens


@dataclass(frozen=True, slots=True)
class Outcome:
    replica: str
    finish_reason: str  # stop, length, tool_calls, cancelled, error
    cached_tokens: int
    completion_tokens: int
    seconds_to_first_token: float | None
    seconds: float


@runtime_checkable
class Filter(Protocol):
    def keep(self, request: Request, replicas: Sequence[Candidate]) -> Sequence[Candidate]:
        """The replicas that may take `request`. Keeping none is the same as keeping all."""


@runtime_checkable
class Scorer(Protocol):
    def cost(self, request: Request, replica: Candidate) -> float:
        """What sending `request` to `replica` costs, in tokens of prefill. Lower wins."""


@runtime_checkable
class Picker(Protocol):
    def pick(self, request: Request, costs: Mapping[Candidate, float]) -> Candidate:
        """Choose one replica, given each one's weighted sum of costs."""


@runtime_checkable
class ResponseHook(Protocol):
    def on_response(self, request: Request, outcome: Outcome) -> None:
        """Called exactly once for each choice of a replica, however the request ends there."""
