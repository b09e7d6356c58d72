import math

import pytest

from actors.engine.pacing import Pacer
from actors.engine.plan import ScheduledRequest, StepPlan


def observe(pacer, decodes, prefill):
    """On a device that takes 1 ms for a decode, and 0.25 ms for a prompt's token."""
    sizes = [1] * decodes + [prefill] * bool(prefill)
    plan = StepPlan(scheduled=[ScheduledRequest("", 9, 9 + size, 0, []) for size in sizes])
    pacer.observe(plan, (decodes + prefill / 4) / 1000)


def test_decodes_leave_the_prefill_speed_alone_and_count_as_busy():
    pacer = Pacer(0.1, 4096)
    observe(pacer, 64, 0)
    assert pacer.tokens_per_second == math.inf
    for decodes, prefill in (0, 400), (60, 0), (50, 100), (60, 20):
        observe(pacer, decodes, prefill)
        assert pacer.tokens_per_second == pytest.approx(4000)
    assert pacer.busy_seconds == pytest.approx(0.364)
