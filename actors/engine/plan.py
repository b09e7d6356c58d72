"""The contract between the scheduler, which plans a step, and the runner, which runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from actors.protocol import SamplingParams, TokenLogprobs


class GrammarMatcher(Protocol):
    """One request's grammar."""

    error: str  # set once it can't go on

    def allowed(self, output: Sequence[int]) -> bytes:
        """A bit for each token that may follow `output`, which only ever grows."""


@dataclass(frozen=True, slots=True)
class LoRASlot:
    """An adapter, and the slot on the device where it is or is to be put."""

    slot: int
    digest: str
    weights: object  # on the host


@dataclass(frozen=True, slots=True)
class Shift:
    """Cached blocks whose KV is to be moved to other positions."""

    blocks: Sequence[int]
    position: int  # of their first token, where it was computed


@dataclass(frozen=True, slots=True)
class Chunk:
    """One request's part of a step: compute the KV of `tokens[start:stop]`.

    `tokens` (prompt, then output so far) and `blocks` are the request's own lists. They hold still
    until the step is committed, and the runner only reads them. Position `p` lives in block
    `blocks[p // block_size]`, and positions before `start` are already there. `blocks` is the same
    list for as long as the request runs, and a new one after a preemption.
    """

    request_id: str
    tokens: Sequence[int]
    prompt_length: int
    start: int
    stop: int
    blocks: Sequence[int]
    sampling: SamplingParams
    shift: Shift | None = None  # fills the positions just before `start`, before any chunk runs
    scored: range = range(0)  # the positions whose logits score the prompt's next token
    matcher: GrammarMatcher | None = None
    lora_slot: LoRASlot | None = None
    copied: int | None = None  # a block to copy over the one of `start`, before any chunk runs
    continues: bool = False  # whether its length limit leaves room for a step after this one

    @property
    def samples(self) -> bool:
        """Whether the chunk reaches the request's last token, and so yields the next one."""
        return self.stop == len(self.tokens)

    @property
    def wanted(self) -> list[int]:
        """The positions whose logits are needed."""
        return [*self.scored, self.stop - 1] if self.samples else [*self.scored]


@dataclass(frozen=True, slots=True)
class StepPlan:
    """Decodes and prefill chunks in any order, at most one per request."""

    chunks: Sequence[Chunk]


class StepResult(NamedTuple):
    tokens: Sequence[int] = ()  # one for each chunk that samples, in plan order
    # By request: of its `scored` positions, and then of its sampled token.
    scores: Mapping[str, list[TokenLogprobs]] = {}


class Runner(Protocol):
    def run(self, plan: StepPlan) -> StepResult:
        """Compute every chunk. After a `MemoryError`, the same chunks may be asked for again."""
