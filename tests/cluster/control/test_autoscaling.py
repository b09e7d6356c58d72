import random
from itertools import groupby

import pytest

from actors.protocol import LoadReport
from cluster.config.tenants import Autoscale
from cluster.control.autoscaling import Autoscaler

START_SECONDS = 15


def simulate(loads, limits):
    """`loads` is the work that arrives each second, in replicas. Returns the targets in turn."""
    noise, autoscaler = random.Random(0), Autoscaler(limits.min, 0)
    backlog, targets = 0.0, [limits.min] * START_SECONDS
    for now, load in enumerate(loads):
        ready = min(targets[-START_SECONDS:])
        backlog += load * noise.uniform(0.5, 1.5) * bool(ready)
        done = min(backlog, ready)
        backlog -= done
        latest = [LoadReport(done > 0, backlog / ready, done / ready) for _ in range(ready)]
        targets.append(autoscaler.decide(limits, latest, load > 0, now))
    return [target for target, _ in groupby(targets)]


@pytest.mark.parametrize("peak", [1.3, 2.5, 5])
def test_a_ramp_grows_the_pool_and_shrinks_it_without_flapping(peak):
    ramp = [peak * n / 300 for n in range(300)]
    targets = simulate([*ramp, *[peak] * 1200, *ramp[::-1], *[0] * 400], Autoscale(min=1, max=8))
    top = targets.index(max(targets))
    assert targets == sorted(targets[:top]) + sorted(targets[top:], reverse=True)
    assert (max(targets) > peak, targets[-1]) == (True, 1)


def test_a_short_burst_changes_nothing():
    assert simulate([0.2] * 50 + [2] + [0.2] * 50, Autoscale(min=1, max=4)) == [1]


def test_a_pool_with_no_minimum_starts_for_one_caller_and_goes_when_idle():
    assert simulate([0] * 9 + [0.01] * 300 + [0] * 99, Autoscale(max=4)) == [0, 1, 0]
