"""Bucketing, static inputs and the check at start. `test_cuda.py` replays the real kernels."""

import sys
from dataclasses import replace

import pytest
import torch

if sys.platform != "linux":
    pytest.skip("Triton is only built for Linux", allow_module_level=True)

from actors.adapters.lora import LoRASlot
from actors.config import EngineSettings
from actors.kernels.check import relative_error
from actors.kernels.cuda.static import NO_SLOT, StaticDecodes
from actors.kernels.interface import Chunk, ForwardBatch
from actors.protocol import SamplingParams
from actors.worker.graphs import buckets, capture_graphs
from actors.worker.loading import load
from tests.tiny import save_tiny_model


class Echo:
    """A model whose logits are its inputs."""

    vocab_size = 3

    def forward(self, batch, pages):
        return torch.stack(
            list(map(torch.tensor, (batch.tokens, batch.positions, batch.slot_mapping))), 1
        )

    def decode(self, step, positions, pages):
        return torch.stack([step.tokens, positions, step.slot_mapping], 1)


def decode(length, blocks, **fields):
    return Chunk(
        "request", range(length), 1, length - 1, length, blocks, SamplingParams(), **fields
    )


def echo_graphs(capture=lambda work: work):
    pages = torch.zeros(1, 3, 2, 1, 4, 2)
    graphs = capture_graphs(Echo(), pages, 20, 12, capture)
    assert not pages.any()
    return graphs


def test_buckets_end_at_the_largest_batch():
    assert [buckets(n) for n in (1, 3, 32)] == [[1], [1, 2, 3], [1, 2, 4, 8, 16, 32]]
    assert buckets(10**6)[-1] == 512


def test_static_inputs_change_in_place_and_pad_rows_that_were_used_before():
    inputs = StaticDecodes(3, 4, torch.device("cpu"))
    step, positions = inputs.step(3)
    assert step.slot_mapping.tolist() == [NO_SLOT] * 3
    inputs.fill(ForwardBatch.pack([decode(9, [1, 2, 3])] * 3, 4))
    inputs.fill(ForwardBatch.pack([decode(6, [7, 5])], 4))
    assert step.tokens.tolist() == positions.tolist() == [5, 0, 0]
    assert step.slot_mapping.tolist() == [21, NO_SLOT, NO_SLOT]
    assert step.decodes.tolist() == [[0, 0, 5, 1], [1, 1, 0, 0], [2, 2, 0, 0]]
    assert step.block_table[0, :2].tolist() == [7, 5]
    assert all(a.data_ptr() % 16 == 0 for a in (step.slot_mapping, step.decodes, step.block_table))


def test_a_step_replays_the_smallest_bucket_that_holds_it_and_owns_its_logits():
    replayed = []
    graphs = echo_graphs(lambda work: lambda: (replayed.append(*work.args), work()))
    replayed.clear()
    logits = [
        graphs.forward(ForwardBatch.pack([decode(n, [0, 1, 2])] * n, 4)) for n in (1, 3, 8, 9)
    ]
    assert replayed == [1, 4, 8, 16]
    assert logits[1].tolist() == [[2, 2, 2]] * 3


def test_only_plain_decodes_are_replayed():
    graphs, plain = echo_graphs(), decode(6, [0, 1])
    assert graphs.covers([plain] * 20)
    assert not graphs.covers([plain] * 21)
    for other in (
        decode(13, range(4)),
        replace(plain, start=4),
        replace(plain, tokens=range(9)),
        replace(plain, scored=range(5, 6)),
        replace(plain, lora_slot=LoRASlot(0, "", None)),
    ):
        assert not graphs.covers([plain, other])


@pytest.mark.parametrize(
    ("capture", "cause"),
    [(lambda work: 1 / 0, "ZeroDivisionError"), (lambda work: (work(), list)[1], "differs")],
    ids=["raises", "replays-nothing"],
)
def test_graphs_that_fail_their_check_are_dropped_with_a_warning(serve_log, capture, cause):
    assert echo_graphs(capture) is None
    assert "CUDA graphs are off" in serve_log.text
    assert cause in serve_log.text


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_loaded_model_gives_the_same_logits_with_graphs_and_never_waits(tmp_path, family):
    def logits(graphs):
        settings = EngineSettings(dtype="float32", kv_blocks=400, cuda_graphs=graphs)
        runner, info = load(tmp_path, settings)
        assert info.settings.cuda_graphs == graphs
        torch.cuda.set_sync_debug_mode("error")
        try:
            return torch.cat([runner.logits(plan) for plan in plans])
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def chunk(row, start, stop):
        tokens = [(row + n) % 257 for n in range(stop)]
        return Chunk(str(row), tokens, stop, start, stop, range(row, 400, 20), SamplingParams())

    save_tiny_model(tmp_path, family)
    plans = [[chunk(row, 0, 300) for row in range(19)]]
    for stop, rows in enumerate([19, 16, 3, 1], 301):
        plans.append([chunk(row, stop - 1, stop) for row in range(rows)])
    assert relative_error(logits(True), logits(False)) < 1e-4
