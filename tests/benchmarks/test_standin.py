import pytest

from actors.config import EngineSettings
from actors.kernels.interface import Chunk, ForwardBatch
from actors.protocol import SamplingParams
from benchmarks import standin
from tests.fakes import Overlap, make_request, make_scheduler, output_of, run_all
from tests.tiny import save_tiny_model


@pytest.mark.parametrize(
    ("requests", "start", "stop", "milliseconds"),
    [(1, 0, 1, 5.6), (256, 999, 1000, 19.0), (1, 0, 8192, 222.4)],
    ids=["weights", "KV", "products"],
)
def test_a_step_costs_what_its_bound_says(requests, start, stop, milliseconds):
    chunk = Chunk("", [0] * stop, stop, start, stop, [0] * stop, SamplingParams())
    batch = ForwardBatch.pack([chunk] * requests, 16)
    assert 1000 * standin.step_seconds(batch) == pytest.approx(milliseconds, rel=0.01)


def test_it_serves_any_tokens_with_a_gpus_limits_and_counts_its_steps(tmp_path):
    runner, info = standin.load(save_tiny_model(tmp_path), EngineSettings(kv_blocks=64))
    assert (info.settings.max_running, info.settings.kv_blocks) == (256, 64)
    sampling = SamplingParams(top_p=0.9, repetition_penalty=1.1)
    asked = make_request("a", range(200, 220), 10, sampling=sampling, stop_ids=info.eos_ids)
    (request,) = run_all(make_scheduler(), runner, asked, step=Overlap())
    assert (len(output_of(request)), request.finish_reason) == (10, "length")
    assert runner.busy_seconds == pytest.approx(10 * 0.0056, rel=0.01)
