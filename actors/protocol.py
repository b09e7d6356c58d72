"""What a replica tells a gateway. Importing this needs neither Ray nor torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypedDict

from actors.config import ModelInfo, ModelSource
from cache.keys import BlockHash

POOL_APP_PREFIX = "warmfront-pool-"
SHARED = "shared"
_PREFILL = ".prefill"  # No tenant's name has a dot.


PRIORITY, DEFAULT, FLEX = range(3)  # service tiers


PROTOCOL_VERSION = 2  # Raise it with any change to what gateways and replicas send each other.
HEARTBEAT_SECONDS = 4.0
LONGEST_HEARTBEAT_SECONDS = 64.0


FinishReason = Literal["stop", "length", "cancelled", "expired", "grammar", "error"]


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How to draw a token. A draw depends only on (seed, choice, output position)."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt and the output
    presence_penalty: float = 0.0  # these two count the output alone
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0  # any integer, negative ones too
    choice: int = 0
    logprobs: int | None = None  # how many of the likeliest tokens to report; None scores nothing

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-10 or self.top_k == 1


class TokenLogprobs(NamedTuple):
    """By the model's own distribution, before any penalty, mask or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Peer(NamedTuple):
    """Another replica, which has more of a prompt."""

    pool: str
    replica: str
    blocks: int
    prefilled: bool = False  # for this very request, so fetch whatever the rates say


class Adapter(NamedTuple):
    source: str  # an absolute path, or a hub id with its commit after an @
    digest: str  # of its files


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One sequence to generate. It is enough to start the work, or to resume it anywhere."""

    id: str
    tenant: str
    prompt: list[int]
    root: BlockHash  # the start of the chain of `keys`
    keys: list[BlockHash]  # of the prompt's full blocks
    max_tokens: int  # counts `output`
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_ids: frozenset[int] = frozenset()
    output: tuple[int, ...] = ()  # generated before, on another replica
    generation: str = ""  # the tenant's, as in `root`
    service_tier: int = DEFAULT
    queue_seconds: float = math.inf  # that it may wait before it first runs
    keep_seconds: float = 0  # that its blocks should outrank others
    cache_reuse: int = 0  # the shortest run that may be reused at another position; 0 for none
    affinity: str = ""  # for the router
    peer: Peer | None = None
    scores_prompt: bool = False
    grammar: str = ""  # in llguidance's Lark
    adapter: Adapter | None = None
    suspect: bool = False  # A replica was lost while it had this order.


def call_of(order_id: str) -> str:
    """An order's id is its call's, its choice's number and its attempt's, joined by hyphens."""
    return order_id.rsplit("-", 2)[0]


class RefusedError(ValueError):
    """This engine can never run the order."""


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    held_blocks: int = 0
    cached_blocks: int = 0


@dataclass(frozen=True)
class ReplicaInfo:
    id: str
    node: str
    pid: int
    source: ModelSource
    model: ModelInfo
    load: Load
    tiers: dict[str, dict[str, int]]  # below the device: total and cached blocks
    adapters: int  # on the device


class EngineOutput(NamedTuple):
    """The tokens since the last message, which may be none."""

    replica: str
    tokens: list[int]
    cached_tokens: int | None  # known from the first token on
    finish_reason: str | None
    scores: Sequence[TokenLogprobs] = ()  # of more of the prompt, and then of `tokens`

    def next_within(self, last: float) -> float:
        """How long a healthy replica may now leave the call silent, given how long it just could.

        It doubles while a request waits, since a long queue's heartbeats would slow the engine.
        """
        return HEARTBEAT_SECONDS if self.tokens else min(2 * last, LONGEST_HEARTBEAT_SECONDS)


class Running(TypedDict):
    """One choice of a call."""

    id: str
    tenant: str
    replica: str
    state: str
    seconds: float
    prompt_tokens: int
    completion_tokens: int


class Fork(NamedTuple):
    token: int  # the first position at which a prompt differs from an earlier sequence
    instead: list[int]  # how that went on


class Reading(NamedTuple):
    """For metrics. Hits and preempts are those since the last reading."""

    tenants: Mapping[str, tuple[int, int, int]]  # running requests, waiting ones, and blocks
    tiers: Mapping[str, tuple[int, int]]  # used and total blocks
    held_blocks: int
    hits: Mapping[tuple[str, str], int]  # tokens, by tenant and source
    preempts: Mapping[str, int]


class WrongReplicaError(RuntimeError):
    """The call was meant for another replica, or its tokens and keys for another model."""


class UnfitRequestError(Exception):
    """An order's grammar or adapter can't be used. The arguments: whose fault, and what."""


class ReplicaLostError(Exception):
    """The replica died, fell silent or was never reached."""


def prefill_of(pool: str) -> str:
    return pool + _PREFILL


def base_of(pool: str) -> str:
    return pool.removesuffix(_PREFILL)
