"""Bucketing, static inputs and the check at start. `test_cuda.py` replays the real kernels."""

import sys
from dataclasses import replace

import pytest
import torch

if sys.platform != "linux":
    pytest.skip("Triton is only built for Linux", allow_module_level=True)

from actors.adapters.files import AdapterFiles
from actors.adapters.lora import LoRASlot, read_weights
from actors.config import EngineSettings
from actors.kernels.check import relative_error
from actors.kernels.cuda.static import NO_SLOT, StaticInputs
from actors.kernels.cuda.tiles import cut_spans
from actors.kernels.interface import Chunk
from actors.kernels.reference import ReferenceKernels, TorchStep
from actors.kernels.tables import BlockTables
from actors.models.building import build_model
from actors.models.checkpoint import Checkpoint
from actors.protocol import SamplingParams
from actors.worker.forward import Fed, ForwardPass
from actors.worker.graphs import DECODE_SIZES, buckets, capture_graphs, random_adapter
from actors.worker.loading import load
from cache.pages import PageShape, allocate_pages
from tests.tiny import save_tiny_adapter, save_tiny_model

CPU = torch.device("cpu")
SETTINGS = EngineSettings(max_running=6, max_step_tokens=40, max_model_len=64, max_adapter_rank=8)


class PaddingKernels(ReferenceKernels):
    """Read what the cuda kernels read, and far sooner than their interpreter."""

    def rope_store(self, qkv, rotation, pages, step):
        spare = torch.cat([pages, pages[:1]])  # The last block takes what has no slot.
        queries = super().rope_store(qkv, rotation, spare, step)
        pages.copy_(spare[:-1])
        return queries

    def attend(self, queries, pages, step, *options):
        if type(step) is TorchStep:
            spans = [span for kind in cut_spans(step.batch) for span in kind.tolist()]
        else:
            spans = step.decodes.tolist()
        result = torch.zeros_like(queries).flatten(1)
        for table, row, start, count in filter(lambda span: span[3], spans):
            own = chunk("", start, start + count, step.block_table[table].tolist())
            alone = self.prepare(BlockTables(4, CPU).pack([own]))
            rows = slice(row, row + count)
            result[rows] = super().attend(queries[rows], pages, alone, *options)
        return result


class Rig:
    """A forward pass whose graphs do their work again, and count how often."""

    def __init__(self, folder, settings=SETTINGS, capture=lambda work: work, kv=torch.float32):
        self.replayed, kernels = [], PaddingKernels(CPU, torch.float32)
        self.model, self.pages = (
            build_model(Checkpoint(folder), kernels),
            allocate_pages(PageShape(2, 2, 4, 12, kv), 40, CPU),
        )

        def counted(work):
            replay = capture(work)
            return lambda: (self.replayed.append(work.args[0]), replay())

        self.graphs = capture_graphs(self.model, self.pages, settings, counted)
        assert not self.pages.any()
        self.forward = ForwardPass(self.model, kernels, self.pages, self.graphs)
        self.eager_pages = self.pages.clone()
        self.eager = ForwardPass(self.model, kernels, self.eager_pages)

    def sizes(self, chunks):
        """Of the graphs that the step replays. It must equal an eager step."""
        self.replayed.clear()
        expected = self.eager.logits([replace(each, synced=0) for each in chunks])
        torch.testing.assert_close(self.forward.logits(chunks), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(self.pages, self.eager_pages, atol=1e-4, rtol=0)
        return self.replayed


def chunk(id, start, stop, blocks=None, **fields):
    blocks = blocks or range(id, 40, 6)
    return Chunk(str(id), range(9, 9 + stop), 1, start, stop, blocks, SamplingParams(), **fields)


def decodes(count, length=1, **fields):
    return [chunk(id, length - 1, length, **fields) for id in range(count)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


def test_a_model_with_experts_is_graphed_too(tmp_path):
    rig = Rig(save_tiny_model(tmp_path, "mixtral", num_local_experts=5))
    assert (len(rig.graphs.kinds), rig.sizes(decodes(3))) == (4, [4])


@pytest.mark.parametrize("kv", [torch.bfloat16, torch.int8, torch.uint8], ids=str)
def test_graphs_compute_in_the_models_type_whatever_the_kvs(folder, kv):
    assert len(Rig(folder, kv=kv).graphs.kinds) == 4  # Each has agreed with an eager step.


def test_buckets_end_at_the_largest_batch():
    sizes = [buckets(DECODE_SIZES, most) for most in (1, 3, 32, 10**6)]
    assert sizes[:3] == [[1], [1, 2, 3], [1, 2, 4, 8, 16, 32]]
    assert sizes[3][-1] == 512


def test_static_inputs_change_in_place_and_pad_rows_that_were_used_before():
    tables = BlockTables(4, CPU, (4, 4))
    inputs = StaticInputs(3, tables.tensor, 4)
    step = inputs.step
    assert step.slot_mapping.tolist() == [NO_SLOT] * 3
    inputs.fill(tables.pack(decodes(3, 9)))
    inputs.fill(batch := tables.pack([chunk(2, 5, 6, [7, 5])]))
    (row,) = batch.table_rows
    assert (step.tokens.tolist(), inputs.positions.tolist()) == ([14, 0, 0], [5, 0, 0])
    assert step.slot_mapping.tolist() == [21, NO_SLOT, NO_SLOT]
    assert step.decodes.tolist() == [[row, 0, 5, 1], [0, 1, 0, 0], [0, 2, 0, 0]]
    assert step.block_table[row, :2].tolist() == [7, 5]
    assert all(a.data_ptr() % 16 == 0 for a in (step.slot_mapping, step.decodes, step.block_table))


def test_a_step_replays_the_smallest_graphs_that_hold_it(folder):
    rig = Rig(folder)
    assert rig.sizes([chunk(id, 0, 7) for id in range(6)]) == []
    assert rig.sizes(decodes(6, 8)) == [6]
    assert rig.sizes(decodes(3, 9)) == [4]
    assert rig.sizes([*decodes(2, 10), chunk(4, 8, 24)]) == [32, 32]  # one for each layer
    assert rig.sizes([chunk(5, 8, 10), *decodes(1, 11)]) == [16, 16]
    assert rig.sizes([replace(chunk(5, 10, 11), tokens=range(20))]) == [16, 16]  # samples nothing
    assert rig.sizes([chunk(5, 11, 12, scored=range(11, 12))]) == [16, 16]
    assert rig.sizes([chunk(0, 64, 65, range(17))]) == []  # longer than the tables


@pytest.mark.parametrize("others", [[], [chunk(3, 0, 5)]], ids=["decodes", "mixed"])
def test_a_replay_takes_fed_tokens_and_owns_its_logits(folder, others):
    rig, chunks = Rig(folder), [*others, *decodes(3)]
    fed = Fed([len(others), len(others) + 2], torch.tensor([70, 80]))
    actual = rig.forward.logits(chunks, fed)
    rig.forward.logits(chunks)
    chunks[-3].tokens, chunks[-1].tokens = [70], [80]
    assert relative_error(actual, rig.eager.logits([replace(c, synced=0) for c in chunks])) < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_replays_with_adapters_equal_peft_as_slots_change_hands(folder, tmp_path):
    configs = [{"r": 8}, {"rank_pattern": {"q_proj": 6}}, {"r": 2, "target_modules": ["v_proj"]}]
    rig, oracles, weights = Rig(folder), [], []
    for number, config in enumerate(configs):
        oracles.append(save_tiny_adapter(tmp_path / str(number), folder, number, **config))
        weights.append(read_weights(AdapterFiles(tmp_path / str(number)), "float32"))
    for by_slot in {0: 0, 3: 1}, {0: 2, 1: 0, 3: 1}:
        slots = [None, *(LoRASlot(slot, str(n), weights[n]) for slot, n in by_slot.items())]
        for start, stop, graphs in (0, 15, 0), (15, 18, 2), (18, 19, 1):
            chunks = [chunk(id, start, stop, lora_slot=slot) for id, slot in enumerate(slots)]
            assert len(rig.sizes(chunks)) == graphs
            for actual, number in zip(
                rig.forward.logits(chunks)[1:], by_slot.values(), strict=True
            ):
                expected = oracles[number](torch.arange(9, 9 + stop)[None]).logits[0, -1]
                assert relative_error(actual, expected.detach()) < 1e-4


def test_an_adapter_that_overflows_spoils_no_other_row(folder):
    rig = Rig(folder)
    weights = random_adapter(rig.model, torch.float32).weights
    huge = {name: (down.sign() * 3e38, up) for name, (down, up) in weights.items()}
    logits = rig.forward.logits([*decodes(2), chunk(2, 0, 1, lora_slot=LoRASlot(1, "huge", huge))])
    assert logits.isfinite().all(1).tolist() == [True, True, False]


def test_steps_of_the_base_model_never_touch_the_adapters(folder):
    rig = Rig(folder)
    rig.graphs.adapters.weights.clear()
    assert rig.sizes([chunk(0, 0, 3)]) and rig.sizes(decodes(1, 4))


def test_with_too_many_slots_to_stack_steps_with_adapters_are_eager(folder):
    rig = Rig(folder, replace(SETTINGS, max_adapters=1024))
    assert rig.sizes(decodes(2, lora_slot=random_adapter(rig.model, torch.float32))) == []
    assert rig.sizes(decodes(2)) == [2]


@pytest.mark.parametrize(
    ("capture", "cause"),
    [(lambda work: 1 / 0, "ZeroDivisionError"), (lambda work: (work(), list)[1], "differs")],
    ids=["raises", "replays-nothing"],
)
def test_graphs_that_fail_their_check_are_dropped_with_a_warning(folder, serve_log, capture, cause):
    assert Rig(folder, capture=capture).graphs is None
    assert "CUDA graphs are off" in serve_log.text
    assert cause in serve_log.text


def test_one_kind_of_graph_that_fails_leaves_the_others(folder, serve_log):
    rig = Rig(folder, capture=lambda work: list if work.args == (32, 1) else work)
    assert (rig.sizes([chunk(0, 0, 3)]), "off for mixed steps" in serve_log.text) == ([], True)
    assert rig.sizes(decodes(1, 4)) == [1]


@pytest.mark.parametrize(("blocks", "tokens"), [(1, 40), (40, 1)])
def test_the_check_passes_with_one_block_or_one_token_a_step(folder, blocks, tokens):
    model = build_model(Checkpoint(folder), PaddingKernels(CPU, torch.float32))
    pages, settings = torch.zeros(2, blocks, 2, 2, 4, 12), replace(SETTINGS, max_step_tokens=tokens)
    assert len(capture_graphs(model, pages, settings, lambda work: work).kinds) == 4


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

    def span(row, start, stop):
        tokens = [(row + n) % 257 for n in range(stop)]
        return Chunk(str(row), tokens, stop, start, stop, range(row, 400, 20), SamplingParams())

    save_tiny_model(tmp_path, family)
    plans = [[span(row, 0, 300) for row in range(19)]]
    for stop, rows in enumerate([19, 16, 3, 1], 301):
        plans.append([span(row, stop - 1, stop) for row in range(rows)])
    plans.append([span(0, 304, 305), span(18, 301, 320)])
    assert relative_error(logits(True), logits(False)) < 1e-4
