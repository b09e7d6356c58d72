import math

import pytest

from actors.engine.pacing import Pacer
from actors.engine.plan import ScheduledRequest, StepPlan


def observe(pacer, decodes, prefill):
    """On a device that takes 1 ms for a decode, and 0.25 ms for a prompt's token."""
    sizes = [1] * decodes + [prefill] * bool(prefill)
    plan = StepPlan(scheduled=[ScheduledRequest("", 9, 9 + size, 0, []) for size in sizes])
    pacer.observe(plan, (decodes + prefill / 4) / 1000)


@pytest.mark.parametrize(
    ("contended", "fixed", "seconds"), [(0, 0, 0.2), (1, 0, 0.05), (1, 0.03, 0.114)]
)
def test_contended_steps_are_short_unless_that_would_waste_them(contended, fixed, seconds):
    pacer = Pacer(0.2, 10**9)
    pacer.enabled, pacer.contended = True, contended
    for tokens in [8] + [None] * 40:
        tokens = tokens or int(pacer.budget)
        plan = StepPlan(scheduled=[ScheduledRequest("a", 0, tokens, 0, [])])
        pacer.observe(plan, took := fixed + tokens / 1000)
    assert took == pytest.approx(seconds, rel=0.05)


def test_decodes_leave_the_prefill_speed_alone_and_count_as_busy():
    pacer = Pacer(0.1, 4096)
    observe(pacer, 64, 0)
    assert pacer.tokens_per_second == math.inf
    for decodes, prefill in (0, 400), (60, 0), (50, 100), (60, 20):
        observe(pacer, decodes, prefill)
        assert pacer.tokens_per_second == pytest.approx(4000)
    assert pacer.busy_seconds == pytest.approx(0.364)
