"""Sizes steps by measured time, so that a newcomer never waits behind a long prefill."""

import math

from actors.engine.plan import StepPlan

MIN_TOKENS = 8  # that a step computes however slow it is
TILE_ROWS = 6  # A CPU multiplies so many rows at once, and the rest of a step's at a higher cost.
CONTENDED_SHARE = 0.25  # of a step's time
FULL_STEP_TOKENS = 16  # from which a step's speed says something about the replica's


class Pacer:
    """Work is counted in tokens, and a token costs more the longer its context."""

    def __init__(self, step_seconds: float, double_cost_context: int) -> None:
        self.enabled = False
        self.contended = False  # Steps are then shorter still.
        self.tokens_per_second = math.inf  # of prefill
        self.prefill_seconds = self.prefill_work = 0.0  # since the start
        self.busy_seconds = 0.0  # in steps. One with few tokens leaves room, and counts in part.
        self._decodes, self._decode_seconds = 1, 0.0  # of the last step that had nothing else
        self._step_seconds, self._context = step_seconds, double_cost_context
        self._budget = 4.0 * MIN_TOKENS
        self._fastest = 0.0  # of the smallest steps

    @property
    def budget(self) -> float:
        return self._budget if self.enabled else math.inf

    def work(self, start: int, stop: int) -> float:
        return (stop - start) * (1 + start / self._context)

    def observe(self, plan: StepPlan, seconds: float) -> None:
        seconds = max(seconds, 1e-6)
        sizes = [chunk.stop - chunk.start - len(chunk.draft) for chunk in plan.scheduled]
        tokens, decodes = sum(sizes), sizes.count(1)
        self.busy_seconds += seconds * min(1, tokens / FULL_STEP_TOKENS)
        if plan.drafted:  # which only fill spare room, and are neither decodes nor a prefill
            return
        works = [self.work(chunk.start, chunk.stop) for chunk in plan.scheduled]
        if tokens == decodes > 0:
            self._decodes, self._decode_seconds = decodes, seconds
        elif tokens - decodes >= FULL_STEP_TOKENS:
            prefill = sum(work for work, size in zip(works, sizes, strict=True) if size > 1)
            self._observe_prefill(tokens - decodes, prefill, decodes, seconds)
        if tokens <= MIN_TOKENS:
            self._fastest = min(self._fastest or seconds, seconds)
        work = sum(works)
        # Where just reading the weights nears the limit, smaller steps would only be wasteful.
        limit = max(self._step_seconds, 2 * self._fastest)
        if self.contended:
            limit = min(limit, max(CONTENDED_SHARE * self._step_seconds, 3 * self._fastest))
        if work >= self._budget / 2 or (seconds > limit and tokens >= FULL_STEP_TOKENS):
            self._budget = max(MIN_TOKENS, (self._budget + work * limit / seconds) / 2)

    def _observe_prefill(self, tokens: int, work: float, decodes: int, seconds: float) -> None:
        """The prefill took what the step's decodes wouldn't have taken alone."""
        own = seconds - self._decode_seconds * min(1, decodes / self._decodes)
        # A decode costs at least what a prompt's token does. The lower bound is against noise.
        most = seconds / (tokens + decodes)
        each = min(max(own / tokens, most / 4), most)
        spent = 1 / self.tokens_per_second or each
        self.tokens_per_second = 1 / (spent + 0.1 * (each - spent))
        self.prefill_seconds += each * tokens
        self.prefill_work += work
