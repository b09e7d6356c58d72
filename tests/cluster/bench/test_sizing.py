from dataclasses import replace
from itertools import islice

import pytest

from cluster.bench.client import Probes
from cluster.bench.loads import Call, Description, read_trace
from cluster.bench.simulator import Machine, Simulator
from cluster.bench.sizing import Sizer, fitted, machine_of

MACHINE = Machine(2000, 1, 512, 0.01, 1000, 4096, seconds_per_output=None, row_seconds=0.001)


def load_of(rate, shared=0, prefixes=1, requests=300):
    return [*islice(Description(rate, 512, shared, prefixes, 16).calls(0), requests)]


def test_probes_of_a_machine_give_that_machine():
    def prefill(length):
        call = Call(0, range(-(-length // 16)), length, 1)
        return Simulator("warmest", 1, MACHINE).run([call])[0].first_token

    probes = Probes({n: prefill(n) for n in (1, 500, 1500)}, 0.2, 0.011, 0.011, 0.018)
    found = machine_of(probes, Machine(2000, 1, 512), step_limit=60)
    assert found.seconds_per_output is None
    expected = replace(MACHINE, latency=0.2, seconds_per_output=0)
    assert vars(replace(found, seconds_per_output=0)) == pytest.approx(vars(expected), rel=0.02)


def test_the_fit_finds_how_much_slower_a_run_was_than_the_probes():
    slow = replace(MACHINE, tokens_per_second=800, step_seconds=0.0125, row_seconds=0.00125)
    load = load_of(2, requests=60)
    found = fitted(MACHINE, 2, load, Simulator("warmest", 2, slow).run(load))
    assert found.tokens_per_second == pytest.approx(800, rel=0.02)


def test_a_load_needs_the_fewest_replicas_that_meet_the_target_and_no_number_may_do():
    sizer = Sizer(MACHINE, load_of(6), target=1.2)
    replicas = sizer.need(2000).replicas
    assert sizer.predict(replicas).p90 <= 1.2 < sizer.predict(replicas - 1).p90
    assert replicas > 6 * 512 / 1000
    assert replace(sizer, target=0.4).need(2000) is None


def test_more_cache_saves_replicas_when_the_prefixes_do_not_fit():
    sizer = Sizer(MACHINE, load_of(6, shared=480, prefixes=12, requests=600), target=0.7)
    small, large = sizer.need(40), sizer.need(4000)
    assert large.replicas < small.replicas
    assert 0.5 < large.replicas * large.cache_tokens / (12 * 480) < 2.5


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("{oops", "malformed"),
        ('{"timestamp": 0}', "input_length"),
        (
            '{"timestamp": 0, "input_length": 513, "output_length": 1, "hash_ids": [1]}',
            "one id for each 512",
        ),
    ],
)
def test_a_traces_bad_line_is_named(tmp_path, line, problem):
    (tmp_path / "trace").write_text(f"\n{line}\n")
    with pytest.raises(ValueError, match=f"line 2: .*{problem}"):
        read_trace(tmp_path / "trace")
