"""A request as the engine sees it: what was asked, how far it is, and what it reports."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from actors.engine.plan import Chunk, GrammarMatcher, LoRASlot, Shift
from actors.protocol import EngineRequest, FinishReason, TokenLogprobs
from cache.blocks import BlockTable
from cache.keys import BlockHash


class Run(NamedTuple):
    """Cached blocks whose tokens a prompt has at `position`."""

    position: int
    keys: list[BlockHash]


class Equipment(NamedTuple):
    """What a replica builds for an order before the step loop sees it."""

    matcher: GrammarMatcher | None = None
    weights: object = None  # of its adapter


class Update(NamedTuple):
    """What became of a request in one step."""

    request_id: str
    token: int | None
    finish_reason: FinishReason | None
    cached_tokens: int
    scores: Sequence[TokenLogprobs] = ()  # of prompt tokens, in order, and then of `token`


@dataclass(eq=False, slots=True)
class RequestState:
    """An order in progress. `computed` catches up with `tokens`, which then grows by one."""

    order: EngineRequest
    arrival: int  # counts up
    arrived_at: float
    longest: int  # tokens, at which it ends
    equipment: Equipment = field(default_factory=Equipment)
    tokens: list[int] = field(init=False)
    keys: list[BlockHash] = field(init=False)
    cached_tokens: int = field(init=False)  # of the prompt, never computed for this request
    cached_before: int = field(init=False)  # the same, when it was last preempted
    uncached: int = 0  # tokens, when it arrived
    deadline: float | None = None  # its place in its tenant's queue, which the policy sets
    started: bool = False
    fetched: list[str] = field(default_factory=list)  # for each block that was, where from
    runs: list[Run] | None = None  # for chunk reuse, once it has been looked for
    publishes: bool = True  # until its tenant's cache is purged
    blocks: BlockTable = field(default_factory=list)
    lora_slot: LoRASlot | None = None
    computed: int = 0
    scored: int = 0  # positions of the prompt
    in_flight: int = 0  # tokens in a step that was scheduled and not yet committed
    kv_loading: Future[None] | None = None  # the request isn't scheduled until this is done
    finish_reason: FinishReason | None = None

    def __post_init__(self) -> None:
        self.tokens = [*self.order.prompt, *self.order.output]
        self.keys = list(self.order.keys)
        self.cached_tokens = self.cached_before = len(self.order.prompt)

    def start_from(self, position: int) -> None:
        """Its blocks already hold this many tokens."""
        self.computed, self.cached_tokens = position, min(position, self.cached_before)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.order.prompt)

    @property
    def continues(self) -> bool:
        """Whether the token that it samples next may need KV of its own."""
        return len(self.tokens) + 1 < self.longest

    @property
    def unscored(self) -> range:
        return range(self.scored, len(self.order.prompt) - 1 if self.order.scores_prompt else 0)

    @property
    def reusable(self) -> int:
        """The tokens whose KV may come from a cache: it holds no logits."""
        return self.scored if self.unscored else len(self.tokens) - 1

    @property
    def waiting_for_kv(self) -> bool:
        return self.kv_loading is not None and not self.kv_loading.done()

    @property
    def decoding(self) -> bool:
        return self.generated > 0 and self.computed == len(self.tokens) - 1

    def chunk(self, shift: Shift | None, copied: int | None) -> Chunk:
        """Its tokens in flight."""
        order, stop = self.order, self.computed + self.in_flight
        return Chunk(
            order.id,
            self.tokens,
            len(order.prompt),
            self.computed,
            stop,
            self.blocks,
            order.sampling,
            shift,
            range(self.scored, min(stop, self.unscored.stop)),
            self.equipment.matcher,
            self.lora_slot,
            copied,
            self.continues,
        )
