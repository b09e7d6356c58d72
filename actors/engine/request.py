"""A request as the engine sees it: what was asked, and how far it is."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from actors.protocol import EngineError, EngineOutput, EngineRequest, FinishReason, TokenLogprobs
from actors.timing import Timing
from cache.blocks import BlockTable
from cache.keys import BlockHash

Missing = Sequence[tuple[BlockHash, int]]  # blocks to fetch, and their places


class Run(NamedTuple):
    """Cached blocks whose tokens a prompt has at `position`."""

    position: int
    keys: list[BlockHash]


@dataclass(slots=True)
class State:
    """That of a request's recurrent layers."""

    position: int = -1  # the tokens that it has taken in, once the planned steps have run
    shared: bool = False  # whether it is a checkpoint, which is never written again
    in_place: bool = False  # whether the runner reads and writes it
    blocks: BlockTable = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class RequestState(EngineRequest):
    """`computed` catches up with `tokens`, which then grows by a draw. `keys` grows with it."""

    arrival: int  # counts up
    arrived_at: float
    longest: int  # tokens, at which it ends
    tokens: list[int] = field(init=False)
    cached_tokens: int = field(init=False)  # of the prompt, never computed for this request
    cached_before: int = field(init=False)  # the same, when it was last preempted
    timing: Timing = field(init=False)
    uncached: int = 0  # tokens, when it arrived
    deadline: float | None = None  # its place in its tenant's queue, which the policy sets
    preparing: bool = False  # It isn't queued until its grammar and its adapter are ready.
    preparation: Future[EngineError | None] | None = None
    started: bool = False
    fetched: list[str] = field(default_factory=list)  # for each block that was, where from
    runs: list[Run] | None = None  # for chunk reuse, once it has been looked for
    publishes: bool = True  # until its tenant's cache is purged
    blocks: BlockTable = field(default_factory=list)
    published: int = 0  # leading blocks
    synced: int | None = None  # leading blocks that the runner knows; None if not the request
    # Beside that chain, for a model with windows or recurrent layers. Positions are in blocks.
    windows: dict[int, BlockTable] = field(default_factory=lambda: defaultdict(list))
    windows_published: int = 0
    windows_synced: int = 0
    state: State = field(default_factory=State)
    spare: State = field(default_factory=State)  # that at the start of the latest block
    checkpoints: set[int] = field(default_factory=set)  # where others may want to resume
    checkpointed: int = 0  # the last of those that it has
    fetchable: int = 0  # where it could resume, with blocks from other tiers or its peer
    missing: Missing = ()  # those, until they are here
    fetch_failed: bool = False
    spoiled: bool = False  # Its state is no good, so it goes back once no step has it.
    lora_slot: int | None = None
    computed: int = 0
    reached: int = 0  # the most that `computed` has been after a step
    scored: int = 0  # positions of the prompt, counting those in flight
    in_flight: int = 0  # tokens after `computed`, in steps that are planned and not committed
    kv_loading: Future[None] | None = None  # the request isn't scheduled until this is done
    late_mask: Future[bytes] | None = None  # nor this, which its last step went without
    forced: Sequence[int] = ()  # the tokens that its grammar says must come next
    finish_reason: FinishReason | None = None
    error: EngineError | None = None
    pooled: bytes = b""

    def __post_init__(self) -> None:
        self.tokens, self.keys = [*self.prompt, *self.output], list(self.keys)
        self.cached_tokens = self.cached_before = len(self.prompt)
        self.timing = Timing(began=self.arrived_at)

    def start_from(self, position: int) -> None:
        """Its blocks already hold this many tokens."""
        self.computed, self.cached_tokens = position, min(position, self.cached_before)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def schedulable(self) -> bool:
        """Whether it has a token to compute. That may be one that a step in flight is sampling."""
        planned, known = self.computed + self.in_flight, len(self.tokens)
        if self.finish_reason or self.spoiled or (self.kv_loading and self.waiting_for_kv):
            return False
        if self.late_mask and (self.in_flight or not self.late_mask.done()):
            return False
        if self.in_flight and self.runs:  # A run is copied from where `computed` stands.
            return False
        return planned < known or planned == known < self.longest - 1

    @property
    def unscored(self) -> range:
        return range(self.scored, len(self.prompt) - 1 if self.scores_prompt else 0)

    @property
    def reusable(self) -> int:
        """The tokens whose KV may come from a cache: it holds no logits."""
        return self.scored if self.unscored else len(self.tokens) - 1

    @property
    def waiting_for_kv(self) -> bool:
        return self.kv_loading is not None and not self.kv_loading.done()

    @property
    def decoding(self) -> bool:
        planned = self.computed + self.in_flight
        return planned >= len(self.prompt) and planned >= len(self.tokens) - 1

    def standing(
        self, token_ids: Sequence[int] = (), logprobs: Sequence[TokenLogprobs] = ()
    ) -> EngineOutput:
        prompt = self.encoder_tokens or len(self.prompt)
        cached, reason = self.cached_tokens, self.finish_reason
        reached = prompt if self.reached > prompt else self.reached  # `min` is slow, for each token
        cached = reached if cached > reached else cached
        computed = reached - cached
        error, pooled = self.error, self.pooled
        return EngineOutput(self.id, token_ids, reason, cached, computed, logprobs, error, pooled)
