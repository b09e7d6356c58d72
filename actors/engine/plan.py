"""The contract between the scheduler, which plans a step, and the runner, which runs it.

A plan is plain data, and says only what changed. Between steps the runner keeps each running
request's tokens and block table, and adds the tokens that it samples by itself. So a plan may
schedule the token that the step before it, which is still in flight, is about to sample.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

from actors.protocol import EngineError, EngineRequest, SamplingParams, TokenLogprobs


class NewRequest(NamedTuple):
    """One that starts, or resumes after it was preempted."""

    id: str
    tokens: list[int]  # the prompt, and the output so far
    prompt_length: int
    sampling: SamplingParams
    lora_slot: int | None = None
    encoder_tokens: int = 0
    second_segment: int = 0


class ScheduledRequest(NamedTuple):
    """Compute the KV of positions `start` to `stop`. At its last token, sample the next."""

    id: str
    start: int
    stop: int
    kept_blocks: int  # Its block table is that many of those that it had, and then `new_blocks`.
    new_blocks: list[int]
    scored: range = range(0)  # the positions whose logits score the prompt's next token
    window_blocks: Mapping[int, Sequence[int]] = {}  # by place in the tables: each group's new one
    state_blocks: tuple[Sequence[int], Sequence[int]] | None = None  # if changed: from, and to
    # Guessed tokens, which fill its last positions. No step is planned on one that has any.
    draft: Sequence[int] = ()


class CopyBlock(NamedTuple):
    request_id: str
    source: int
    target: int


class ShiftBlocks(NamedTuple):
    """Copy cached KV to other positions of a request."""

    request_id: str
    blocks: list[int]
    source: int  # the position of their first token, where it was computed
    target: int


class ReadBlocks(NamedTuple):
    """Their KV goes to the result's `payloads`."""

    blocks: Sequence[int]


class WriteBlocks(NamedTuple):
    blocks: Sequence[int]
    payloads: Sequence[bytes | memoryview]


KVOperation = CopyBlock | ShiftBlocks | ReadBlocks | WriteBlocks


@dataclass(slots=True)
class StepPlan:
    """Applied in the order of its fields, and after every plan that was submitted before it."""

    finished: list[str] = field(default_factory=list)
    preempted: list[str] = field(default_factory=list)
    new: list[NewRequest] = field(default_factory=list)
    kv_operations: list[KVOperation] = field(default_factory=list)
    scheduled: list[ScheduledRequest] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(each.stop - each.start for each in self.scheduled)

    @property
    def drafted(self) -> int:
        return sum(len(each.draft) for each in self.scheduled)


class RequestResult(NamedTuple):
    token: int | None = None
    logprobs: Sequence[TokenLogprobs] = ()  # of its scored positions, and then of new tokens
    error: EngineError | None = None
    # Its grammar's mask, if the step went on without it. `token` is then void, as is any step that
    # was planned on it, and the request must be sent as new before it is scheduled again.
    late_mask: Future[bytes] | None = None
    void: bool = False  # Its chunk was computed twice, which spoils a state that changes in place.
    pooled: bytes = b""  # as in `EngineOutput`, in the place of `token`
    accepted: int = 0  # leading tokens of its draft, which were drawn before `token`
    forced: Sequence[int] = ()  # by its grammar, after `token`


class StepResult(NamedTuple):
    results: Mapping[str, RequestResult] = {}  # for each scheduled request
    payloads: Sequence[memoryview] = ()
    seconds: float = 0.0  # that the device took, not counting its wait for the step before


class StepFuture(NamedTuple):
    result: Callable[[], StepResult]  # waits for the device
    done: Callable[[], bool] = lambda: True  # whether the step has been computed


class Runner(Protocol):
    def prepare(self, request: EngineRequest, cached: int = 0) -> Future[EngineError | None]:
        """Compile its grammar, and read its adapter and images, off the step loop.

        They are kept until it finishes. `cached` are the prompt's tokens that it may well find.
        If the future is cancelled before its turn, nothing is done.
        """

    def submit(self, plan: StepPlan) -> StepFuture:
        """Launch a step. Of the earlier steps, only the last may have a result yet to be taken.

        After a `MemoryError` the same tokens may be scheduled again, but not from a state
        that the step was to change. Any other error is the end.
        A plan that schedules nothing is no step: any thread may take its result, at any time.
        """


@runtime_checkable
class Interruptible(Protocol):
    """A runner whose steps share no state, so that one can run in the middle of another."""

    def pause_with(self, pause: Callable[[], None]) -> None:
        """Call `pause` often during a step, from `submit`. It may submit other steps."""
