"""The CUDA back end equals the reference: on a GPU, and without one under Triton's interpreter.

Triton reads `TRITON_INTERPRET` as it is imported, so one test runs this file again with it set.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch

from actors.config import EngineSettings, UnsupportedModelError
from actors.kernels import load_kernels
from actors.kernels.check import relative_error
from actors.kernels.interface import Chunk, ForwardBatch, Variant
from actors.kernels.kv import decode, split_tiles
from actors.models.building import build_model
from actors.models.checkpoint import Checkpoint
from actors.protocol import SamplingParams
from actors.worker.forward import ForwardPass
from actors.worker.loading import load
from cache.pages import PageShape, allocate_pages
from tests.actors.kernels.variants import CASES, check_latent, check_variant
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is only built for Linux")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
TARGETS = (
    ["cpu-float32", "cpu-float16"]
    if INTERPRETED
    else [pytest.param(f"cuda-{t}", marks=NEEDS_GPU) for t in ("float32", "float16", "bfloat16")]
)

# (start, stop) of each chunk: decodes among a cold prompt, a cached prefix, and a prompt whose last
# span is a single token.
MIXED = [(70, 71), (0, 19), (0, 1), (61, 75), (3, 132), (15, 16)]
SHORT = [(70, 71), (0, 5), (30, 49)]


@pytest.fixture(params=TARGETS)
def kernels(request):
    device, dtype = request.param.split("-")
    torch.manual_seed(0)
    return load_kernels("cuda", torch.device(device), getattr(torch, dtype))


@pytest.fixture
def reference(kernels):
    return load_kernels("reference", kernels.device, kernels.dtype)


def randn(kernels, *shape):
    return torch.randn(shape).to(kernels.device, kernels.dtype)


def assert_close(actual, expected, **options):
    tolerance = TOLERANCE[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, **options)


def scattered(ranges, block_size, first_block=1):
    """A batch whose blocks are shuffled, and none of them the 0 that pads a table."""
    widths = [-(-stop // block_size) for _, stop in ranges]
    blocks = first_block + np.random.default_rng(0).permutation(sum(widths))
    tables = np.split(blocks, np.cumsum(widths)[:-1])
    chunks = [
        Chunk("request", [0] * stop, stop, start, stop, table.tolist(), SamplingParams())
        for (start, stop), table in zip(ranges, tables, strict=True)
    ]
    return ForwardBatch.pack(chunks, block_size)


def poisoned_pages(kernels, batch, kv_heads, block_size, head_dim):
    """Pages that are random where the batch has tokens, and NaN everywhere else."""
    pages = randn(kernels, batch.block_table.max() + 2, 2, kv_heads, block_size, head_dim)
    unused = torch.ones(len(pages), block_size, dtype=torch.bool)
    for table, length in zip(batch.block_table, batch.seq_lens, strict=True):
        positions = np.arange(length)
        unused[table[positions // block_size], positions % block_size] = False
    return pages.masked_fill(unused[:, None, None, :, None].to(kernels.device), torch.nan)


@pytest.mark.skipif(INTERPRETED, reason="this is the interpreted run")
def test_kernels_equal_the_reference_under_the_interpreter(pytestconfig):
    def run(chosen):
        return subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "-p",
                "no:cacheprovider",
                "-k",
                chosen,
                __file__,
            ],
            cwd=pytestconfig.rootpath,
            env=os.environ
            | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": "", "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )

    with ThreadPoolExecutor() as threads:  # The interpreter uses one core.
        runs = list(threads.map(run, ["whole_model", "not whole_model"]))
    printed = "".join(run.stdout + run.stderr for run in runs)
    assert [run.returncode for run in runs] == [0, 0], printed
    assert re.findall(r"(\d+) skipped", printed) == ["1"], printed


@pytest.mark.parametrize(
    ("ranges", "heads", "kv_heads", "head_dim", "block_size", "window"),
    [
        pytest.param(MIXED, 6, 2, 64, 16, None, id="grouped"),
        pytest.param(MIXED, 2, 2, 8, 5, None, id="small-heads-odd-blocks"),
        pytest.param(MIXED, 1, 1, 16, 16, 7, id="window-under-a-tile"),
        pytest.param(MIXED, 2, 1, 16, 4, 66, id="window-over-a-tile"),
        pytest.param(SHORT, 2, 1, 16, 4, 1, id="window-of-one"),
        pytest.param(SHORT, 2, 1, 16, 4, 2**40, id="window-past-int32"),
        pytest.param(SHORT, 19, 1, 20, 1, None, id="group-over-a-tile"),
        pytest.param(SHORT, 4, 1, 128, 256, None, id="large-blocks"),
        pytest.param(SHORT, 2, 1, 256, 16, None, id="large-heads"),
        pytest.param([(20, 21), (0, 5)], 2, 1, 512, 16, None, id="largest-heads"),
        pytest.param([(63, 64), (64, 65)], 4, 2, 80, 16, None, id="only-decodes"),
        pytest.param([(0, 2), (256, 257), (4, 5)], 2, 1, 20, 16, None, id="split-and-empty-splits"),
        pytest.param([(299, 300)], 4, 2, 16, 5, 140, id="split-window"),
        pytest.param([(0, 130)], 1, 1, 32, 16, None, id="only-prefill"),
    ],
)
def test_attention_equals_the_reference_and_ignores_unused_slots(
    kernels, reference, ranges, heads, kv_heads, head_dim, block_size, window
):
    batch = scattered(ranges, block_size)
    pages = poisoned_pages(kernels, batch, kv_heads, block_size, head_dim)
    queries, scale = randn(kernels, len(batch.tokens), heads, head_dim), head_dim**-0.5
    actual = kernels.attend(queries, pages, kernels.prepare(batch), scale, window)
    assert_close(actual, reference.attend(queries, pages, reference.prepare(batch), scale, window))


@pytest.mark.parametrize("case", ["earlier", "together"] if INTERPRETED else CASES)
def test_a_variant_follows_its_definition_and_reads_no_stale_block(kernels, case):
    dtype = torch.int8 if case == "earlier" else kernels.dtype
    check_variant(kernels, [(5, 6), (21, 34)], dtype, **CASES[case])


def test_a_sink_counts_once_however_many_splits_there_are(kernels, reference):
    batch = scattered([(139, 140)], block_size=16)
    pages, queries = poisoned_pages(kernels, batch, 1, 16, 16), randn(kernels, 1, 2, 16)
    options = 0.25, None, Variant(sinks=kernels.array(torch.tensor([5.0, -1.0])))
    expected = reference.attend(queries, pages, reference.prepare(batch), *options)
    assert_close(kernels.attend(queries, pages, kernels.prepare(batch), *options), expected)


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [(576, 512, None), (28, 20, torch.int8), (28, 12, torch.uint8), (100, 8, None)],
    ids=["deepseek", "int8", "fp8", "in-torch"],
)
def test_latent_attention_follows_its_definition(kernels, dim, value_dim, dtype):
    check_latent(kernels, [(18, 19), (3, 9)], dtype or kernels.dtype, 3, dim, value_dim)


def test_splits_grow_to_cover_a_context_when_there_are_few(kernels, reference, monkeypatch):
    monkeypatch.setattr("actors.kernels.cuda.launches.count_splits", lambda *_: 2)
    batch = scattered([(290, 291)], block_size=16)
    pages, queries = poisoned_pages(kernels, batch, 1, 16, 16), randn(kernels, 1, 2, 16)
    expected = reference.attend(queries, pages, reference.prepare(batch), 0.25, None)
    assert_close(kernels.attend(queries, pages, kernels.prepare(batch), 0.25, None), expected)


def test_attention_never_reads_blocks_behind_the_window(kernels, reference):
    batch = scattered([(40, 41), (40, 60)], block_size=4)
    pages = poisoned_pages(kernels, batch, 1, 4, 16)
    queries = randn(kernels, 21, 2, 16)
    expected = reference.attend(queries, pages, reference.prepare(batch), 0.25, 9)
    pages[batch.block_table[:, :8].flatten()] = torch.nan
    assert_close(kernels.attend(queries, pages, kernels.prepare(batch), 0.25, 9), expected)


def test_attention_survives_scores_that_overflow_an_exponential(kernels):
    batch = scattered([(139, 140)], block_size=16)
    pages = poisoned_pages(kernels, batch, 1, 16, 16)
    key, value = pages[batch.block_table[0, 4], :, 0, 3]
    key *= 100
    actual = kernels.attend(key.view(1, 1, 16), pages, kernels.prepare(batch), 1.0, None)
    assert_close(actual[0], value)


def test_pages_may_hold_more_than_2_to_the_31_elements(kernels, reference):
    def store_and_attend(kernels, first_block):
        pages = allocate_pages(PageShape(1, 1, 16, 16, kernels.dtype), first_block + 2, qkv.device)
        step = kernels.prepare(scattered([(0, 20)], 16, first_block))
        queries = kernels.rope_store(qkv.clone(), None, pages[0], step)
        return kernels.attend(queries, pages[0], step, 0.25, None), pages[0, first_block:].clone()

    qkv = randn(kernels, 20, 3 * 16)
    actual, stored = store_and_attend(kernels, first_block=2**31 // (2 * 16 * 16))
    expected, expected_stored = store_and_attend(reference, first_block=0)
    assert_close(actual, expected)
    assert_close(stored, expected_stored)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "rotates"),
    [(9, 3, 64, 16, True), (2, 1, 6, 5, True), (10, 2, 80, 1, True), (3, 3, 7, 4, False)],
)
def test_rope_store_equals_the_reference_and_writes_only_its_slots(
    kernels, reference, heads, kv_heads, head_dim, block_size, rotates
):
    batch = scattered([(17, 18), (0, 3), (14, 19)], block_size)
    pages = poisoned_pages(kernels, batch, kv_heads, block_size, head_dim)
    expected_pages = pages.clone()
    qkv = randn(kernels, 9, (heads + 2 * kv_heads) * head_dim)
    angles = 10 * torch.rand(9, head_dim // 2)
    rotation = kernels.array(torch.cat([angles.cos(), angles.sin()], 1)) if rotates else None
    actual = kernels.rope_store(qkv.clone(), rotation, pages, kernels.prepare(batch))
    expected = reference.rope_store(qkv, rotation, expected_pages, reference.prepare(batch))
    assert_close(actual, expected)
    assert_close(pages, expected_pages, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, torch.uint8], ids=str)
def test_kv_of_another_type_is_stored_and_read_as_the_reference_does(kernels, reference, dtype):
    batch, shape = scattered([(0, 1), (0, 19)], 5), PageShape(1, 2, 5, 20, dtype)
    pages = allocate_pages(shape, 7, kernels.device)[0]
    pages.view(torch.uint8).fill_(255)  # NaN
    qkv, expected_pages = randn(kernels, 20, 8 * 20), pages.clone()
    qkv[3], qkv[4, ::2] = 0, qkv[4, ::2] / 2e4  # no peak, and fp8's subnormals
    queries = kernels.rope_store(qkv.clone(), None, pages, kernels.prepare(batch))
    reference.rope_store(qkv, None, expected_pages, reference.prepare(batch))
    stored, expected = (decode(split_tiles(p), torch.float32) for p in (pages, expected_pages))
    # A tie may be rounded the other way, and the interpreter rounds bfloat16 towards zero.
    rounding = 1e-2 if INTERPRETED and dtype == torch.bfloat16 else 1e-5
    assert torch.equal(stored.isnan(), expected.isnan())
    assert (~stored.isclose(expected, rounding, 0, equal_nan=True)).sum() < 8
    actual = kernels.attend(queries, pages, kernels.prepare(batch), 0.25, None)
    assert_close(actual, reference.attend(queries, pages, reference.prepare(batch), 0.25, None))


@pytest.mark.parametrize("width", [1, 576, 4096])
@pytest.mark.parametrize("adds", [True, False])
def test_add_norm_equals_the_reference(kernels, reference, width, adds):
    residual, gain = randn(kernels, 3, width), randn(kernels, width)
    residual[1] *= 1000  # its squares overflow float16
    residual[2] = 0
    x = randn(kernels, 3, width) if adds else None
    expected_residual = residual.clone()
    expected = reference.add_norm(expected_residual, x, gain, 1e-5)
    assert_close(kernels.add_norm(residual, x, gain, 1e-5), expected)
    assert torch.equal(residual, expected_residual)


@pytest.mark.parametrize(("heads", "head_dim"), [(3, 6), (20, 128)])
def test_norm_heads_equals_the_reference_and_leaves_values_alone(
    kernels, reference, heads, head_dim
):
    qkv, gains = randn(kernels, 3, (heads + 1) * head_dim), randn(kernels, heads, head_dim)
    expected = qkv.clone()
    kernels.norm_heads(qkv, gains, 1e-6)
    reference.norm_heads(expected, gains, 1e-6)
    assert_close(qkv, expected)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("width", [1, 1536])
def test_swiglu_equals_the_reference(kernels, reference, width):
    gate_up = 4 * randn(kernels, 3, 2 * width)
    gate_up[:2, 0] = torch.tensor([-200, 200])
    assert_close(kernels.swiglu(gate_up), reference.swiglu(gate_up))


@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {}), ("qwen3", {}), ("mistral", {"sliding_window": 6}), ("gpt2", {})],
    ids=["llama", "qk-norm", "window", "gpt2"],
)
def test_a_whole_model_gives_the_reference_logits(kernels, tmp_path, monkeypatch, family, config):
    def logits(backend):
        settings = EngineSettings(
            device=kernels.device.type,
            kernels=backend,
            dtype=str(kernels.dtype).removeprefix("torch."),
            block_size=4,
            kv_blocks=8,
        )
        runner, _ = load(tmp_path, settings)
        return torch.cat([runner.logits(plan) for plan in plans])

    def chunk(length, start, stop, blocks):
        tokens = range(10, 10 + length)
        return Chunk(str(blocks[0]), tokens, length, start, stop, blocks, SamplingParams())

    if INTERPRETED and family != "llama":  # Interpreted, the check at start outlasts the model.
        monkeypatch.setattr("actors.worker.loading.check_kernels", lambda *_: None)
    save_tiny_model(tmp_path, family, **config)
    plans = [
        [chunk(9, 0, 9, [5, 1, 3]), chunk(13, 0, 6, [2, 7])],
        [chunk(13, 6, 13, [2, 7, 0, 4]), chunk(10, 9, 10, [5, 1, 3])],
    ]
    assert relative_error(logits("cuda"), logits("reference")) < 2 * TOLERANCE[kernels.dtype]


def test_padded_replays_equal_eager_steps_and_write_only_their_own_slots(kernels, tmp_path):
    from actors.worker.graphs import CudaCapture, DecodeGraphs, Graphs, PiecewiseGraphs

    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = build_model(Checkpoint(save_tiny_model(tmp_path, **sizes)), kernels)
    pages = randn(kernels, 1, 8, 2, 1, 4, 24)
    expected_pages, capture = pages.clone(), (lambda w: w) if INTERPRETED else CudaCapture()
    graphs = Graphs(model, pages, EngineSettings(max_running=4, max_model_len=200))
    for kind, size in (DecodeGraphs, 4), (PiecewiseGraphs, 7):
        graphs.kinds.append(kind(model, pages, graphs.tables.tensor, None, [size], capture))
    replayed = ForwardPass(model, kernels, pages, graphs)
    # The second step pads the row that the first one used for block 6. The third has prefills.
    steps = [[5, 1, 3], [2], [4], [6]], [[2], [5, 1, 3], [4, 0]], [[4, 0], [2]]
    for tables, count in zip(steps, (1, 1, 3), strict=True):
        lengths = [4 * len(table) - len(tables) + 1 for table in tables]
        chunks = [
            Chunk(str(table[0]), range(9, 9 + n), n, n - count, n, table, SamplingParams())
            for n, table in zip(lengths, tables, strict=True)
        ]
        expected = model.forward(ForwardBatch.pack(chunks, 4), list(expected_pages))
        with patch.object(model, "forward", None):
            assert relative_error(replayed.logits(chunks), expected) < 2 * TOLERANCE[kernels.dtype]
        assert_close(pages, expected_pages)
        pages[:, 6] = expected_pages[:, 6] = 0


def test_a_strided_array_is_refused(kernels):
    with pytest.raises(ValueError, match="contiguous"):
        kernels.swiglu(randn(kernels, 3, 16)[:, :8])


def test_heads_too_large_for_shared_memory_are_refused(kernels):
    batch = scattered([(0, 1)], 16)
    pages = poisoned_pages(kernels, batch, 1, 16, 528)
    with pytest.raises(UnsupportedModelError, match="up to 512, not 528"):
        kernels.attend(randn(kernels, 1, 1, 528), pages, kernels.prepare(batch), 1.0, None)


@pytest.mark.parametrize(
    ("interpret", "dtype", "cause"),
    [
        ("0", torch.float16, "need a CUDA device"),
        ("1", torch.bfloat16, "bfloat16"),
        ("1", torch.float64, "float64"),
    ],
)
def test_a_device_or_dtype_that_cannot_run_is_refused(monkeypatch, interpret, dtype, cause):
    from actors.kernels.cuda import CudaKernels  # before Triton can see the variable

    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(UnsupportedModelError, match=cause):
        CudaKernels(torch.device("cpu"), dtype)
