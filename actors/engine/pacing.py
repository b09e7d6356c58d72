"""Sizes steps by measured time, so that a newcomer never waits behind a long prefill."""

import math

from actors.engine.plan import StepPlan

MIN_TOKENS = 8  # that a step computes however slow it is
FULL_STEP_TOKENS = 16  # from which a step's speed says something about the replica's


class Pacer:
    """Work is counted in tokens, and a token costs more the longer its context."""

    def __init__(self, step_seconds: float, double_cost_context: int) -> None:
        self.enabled = False
        self.tokens_per_second = math.inf  # of full steps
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
        tokens = plan.tokens
        if tokens >= FULL_STEP_TOKENS:
            spent = 1 / self.tokens_per_second or seconds / tokens
            self.tokens_per_second = 1 / (spent + 0.1 * (seconds / tokens - spent))
        if tokens <= MIN_TOKENS:
            self._fastest = min(self._fastest or seconds, seconds)
        work = sum(self.work(chunk.start, chunk.stop) for chunk in plan.scheduled)
        # Where just reading the weights nears the limit, smaller steps would only be wasteful.
        limit = max(self._step_seconds, 2 * self._fastest)
        if work >= self._budget / 2 or (seconds > limit and tokens >= FULL_STEP_TOKENS):
            self._budget = max(MIN_TOKENS, (self._budget + work * limit / seconds) / 2)
