import pytest

from actors.config import EngineSettings
from actors.protocol import SamplingParams
from actors.worker.loading import load
from tests.fakes import Overlap, make_request, make_scheduler, output_of, run_all, step
from tests.tiny import save_tiny_model


def test_a_seeded_request_draws_the_same_alone_batched_and_preempted(tmp_path):
    runner, _ = load(save_tiny_model(tmp_path), EngineSettings(kv_blocks=64, threads=1))

    def last_output(blocks, seeds):
        penalties = {"frequency_penalty": 0.5, "repetition_penalty": 1.2, "top_p": 0.9}
        orders = [
            make_request(
                str(seed), [seed] * 10, 110, sampling=SamplingParams(seed=seed, **penalties)
            )
            for seed in seeds
        ]
        return output_of(run_all(make_scheduler(blocks), runner, *orders)[-1])

    # Each request grows to 8 blocks, so with 12 the last to arrive is preempted.
    assert last_output(64, [7]) == last_output(64, [3, 4, 7]) == last_output(12, [3, 4, 7])


def test_a_copied_last_block_gives_the_output_of_a_cold_run(tmp_path):
    runner, _ = load(save_tiny_model(tmp_path), EngineSettings(kv_blocks=64, threads=1))
    scheduler, order = (
        make_scheduler(),
        make_request("a", range(42), 30, sampling=SamplingParams(seed=1)),
    )
    (cold,), (warm,) = run_all(scheduler, runner, order), run_all(scheduler, runner, order)
    assert (warm.cached_tokens, warm.tokens) == (41, cold.tokens)


@pytest.fixture
def runner(tmp_path):
    return load(save_tiny_model(tmp_path), EngineSettings(kv_blocks=64, threads=1))[0]


@pytest.mark.parametrize(
    "fault", [{"prompt": [5, 9999]}, {"sampling": SamplingParams(logit_bias={9999: 1})}]
)
@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_that_makes_a_step_raise_ends_alone(runner, fault, overlap):
    def bystanders():
        return [
            make_request(str(n), [n] * 9, 20, sampling=SamplingParams(seed=n)) for n in range(5)
        ]

    expected = list(map(output_of, run_all(make_scheduler(), runner, *bystanders())))
    asked = bystanders()
    asked.insert(2, make_request("culprit", **{"prompt": [5]} | fault, tenant="other"))
    requests = run_all(
        make_scheduler(budget=12), runner, *asked, step=Overlap() if overlap else step
    )
    assert requests.pop(2).error == ("request", "failed", "IndexError")
    assert list(map(output_of, requests)) == expected


def test_a_device_that_runs_nothing_is_no_requests_fault(runner, monkeypatch):
    monkeypatch.setattr(runner._model, "forward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_all(make_scheduler(), runner, make_request("a", [1]))
