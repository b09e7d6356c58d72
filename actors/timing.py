"""Where a request's time goes on a replica."""

from typing import NamedTuple

PHASES = "queue", "loading", "prefill", "preempted", "decode"
QUEUE, LOADING, PREFILL, PREEMPTED, DECODE = range(len(PHASES))


class Timing(NamedTuple):
    """A replica sends it only now and then, since the gateway can tell how long the phase lasts."""

    phase: int = QUEUE
    began: float = 0  # that phase, by the clock of whoever holds this
    seconds: tuple[float, ...] = (0.0,) * len(PHASES)  # in each phase, before then

    def enter(self, phase: int, now: float) -> "Timing":
        seconds = list(self.seconds)
        seconds[self.phase] += now - self.began
        return Timing(phase, now, tuple(seconds))

    def at(self, now: float) -> "Timing":
        return self.enter(self.phase, now)
