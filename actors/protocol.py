"""What crosses the wire between a gateway and a replica. It needs neither Ray nor torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypedDict

from actors.config import ModelInfo, ModelSource
from actors.timing import Timing
from cache.keys import BlockHash

PROTOCOL_VERSION = 9  # Raise it with any change to this module's types.
PRIORITY, DEFAULT, FLEX = range(3)  # service tiers
POOL_APP_PREFIX, POOL_DEPLOYMENT, SHARED = "warmfront-pool-", "Replica", "shared"
_PREFILL = ".prefill"  # Prefill replicas are deployed as a pool. No tenant's name has a dot.

FinishReason = Literal["stop", "length", "aborted", "error"]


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
    # Left out of the repr, from which stored results' keys are made.
    min_tokens: int = field(default=0, repr=False)
    early_bans: tuple[int, ...] = field(default=(), repr=False)  # not drawn before `min_tokens`

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-10 or self.top_k == 1


class TokenLogprobs(NamedTuple):
    """By the model's own distribution, before any penalty, mask or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class LinkAddress(NamedTuple):
    url: str
    key: str  # which only Ray, behind its token, and authenticated links carry

    def __repr__(self) -> str:
        return self.url


class Hello(NamedTuple):
    """What Serve tells everyone of a replica. Only `protocol_version` is in every version."""

    protocol_version: int
    address: LinkAddress
    fingerprint: str


class Peer(NamedTuple):
    """Another replica, which has more of a prompt."""

    address: LinkAddress
    blocks: int
    prefilled: bool = False  # for this very request, so fetch whatever the rates say


class Adapter(NamedTuple):
    source: str  # an absolute path, or a hub id with its commit after an @
    digest: str  # of its files


class Image(NamedTuple):
    start: int  # Its embeddings go to the image tokens among these positions of the prompt.
    stop: int
    digest: bytes  # of `data`, and in the key of every block from `start` on
    data: bytes  # the file, as it was sent

    def __repr__(self) -> str:
        return f"image {self.digest.hex()}"


@dataclass(eq=False)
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
    priority: int = 0  # lower goes first, among its tenant's requests of its tier
    queue_seconds: float = math.inf  # that it may wait before it first runs
    keep_seconds: float = 0  # that its blocks should outrank others; if negative, be outranked
    cache_reuse: int = 0  # the shortest run that may be reused at another position; 0 for none
    affinity: str = ""  # for the router
    peer: Peer | None = None
    scores_prompt: bool = False
    grammar: str = ""  # in llguidance's Lark
    adapter: Adapter | None = None
    suspect: bool = False  # A replica was lost while it had this request.
    seen_blocks: int = 0  # that some replica has of `keys`, though perhaps with no checkpoint
    images: tuple[Image, ...] = ()
    encoder_tokens: int = 0  # The prompt starts with so many, which are the encoder's input.
    # The starts and stops of runs whose tokens see each other, so that no step may end in one.
    unsplit: tuple[tuple[int, int], ...] = ()
    second_segment: int = 0  # where a cross-encoder's document starts, if it has token types


def parent_of(request_id: str) -> str:
    """An id is the caller's request's, its choice's number and its attempt's, joined by hyphens."""
    return request_id.rsplit("-", 2)[0]


class EngineError(NamedTuple):
    """A request's own error would recur anywhere. After a replica's, it can go on elsewhere."""

    scope: Literal["request", "replica"]
    # Of a replica: `failed` in a step with this request, `lost`, or `refused` to run it.
    code: Literal[
        "grammar", "adapter", "image", "cancelled", "expired", "failed", "lost", "refused"
    ]
    message: str = ""


@dataclass(slots=True)
class EngineOutput:
    """What became of a request since its last output. Exactly one has a `finish_reason`."""

    request_id: str
    token_ids: Sequence[int] = ()
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # of the prompt so far, as are the next
    computed_tokens: int = 0
    logprobs: Sequence[TokenLogprobs] = ()  # of more of the prompt, and then of `token_ids`
    error: EngineError | None = None
    pooled: bytes = b""  # little-endian float32: an embedding, or a reranker's one score
    timing: Timing | None = field(default=None, compare=False)

    @classmethod
    def failure(cls, request_id: str, error: EngineError) -> "EngineOutput":
        return cls(request_id, finish_reason="error", error=error)


class EngineClient(Protocol):
    """One replica's engine. Use it from the event loop."""

    address: LinkAddress

    def add(self, request: EngineRequest, on_output: Callable[[EngineOutput], None]) -> None:
        """`on_output` must not raise. It always gets a last output, also if the replica is lost."""

    def abort(self, request_id: str) -> None:
        """The last output then tells how much was computed."""

    async def rpc(self, method: str, *args: object) -> Any:
        """One of `link.RPCS`. Raises `ReplicaLostError` if the replica is lost first."""


class ReplicaLostError(Exception):
    """The replica died, fell silent or was never reached."""


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    held_blocks: int = 0
    cached_blocks: int = 0


@dataclass(frozen=True)
class ReplicaInfo:
    id: str
    node: str
    pid: int  # of the Serve replica
    engine_pid: int
    source: ModelSource
    model: ModelInfo
    rank_pids: list[int] = field(default_factory=list)  # The first is the engine's.
    load: Load = field(default_factory=Load)
    tiers: dict[str, dict[str, int]] = field(default_factory=dict)  # below the device
    adapters: int = 0  # on the device


class Running(TypedDict):
    """One choice of a request."""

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


class LoadReport(NamedTuple):
    requests: int
    wait_seconds: float  # that a new request could expect to queue
    utilization: float  # of its time or its slots, whichever is more


class Reading(NamedTuple):
    """For metrics. Hits and all that follows are those since the last reading."""

    tenants: Mapping[str, tuple[int, int, int]]  # running requests, waiting ones, and blocks
    tiers: Mapping[str, tuple[int, int]]  # used and total blocks
    held_blocks: int
    hits: Mapping[tuple[str, str], int]  # tokens, by tenant and source
    preemptions: Mapping[str, int]
    drafted: Mapping[str, int]  # tokens, by tenant, as are those of them that were accepted
    accepted: Mapping[str, int]


def prefill_of(pool: str) -> str:
    return pool + _PREFILL


def base_of(pool: str) -> str:
    return pool.removesuffix(_PREFILL)


def pool_name(model: str, owner: str) -> str:
    """`model` is its key in the catalog, which for the default model is empty."""
    return f"{model}/{owner}" if model else owner


def model_of(pool: str) -> str:
    return pool.rpartition("/")[0]


def owner_of(pool: str) -> str:
    """A tenant, or `SHARED`."""
    return base_of(pool).rpartition("/")[2]
