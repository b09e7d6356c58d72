"""The Numba kernels against the reference, on shapes that don't fit their tiles."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from actors.config import UnsupportedModelError
from actors.kernels import load_kernels
from actors.kernels.cpu import pairs
from actors.kernels.interface import Chunk, ForwardBatch
from actors.protocol import SamplingParams
from cache.pages import PageShape, allocate_pages

CPU, BF16 = torch.device("cpu"), torch.bfloat16
STORED = [torch.bfloat16, torch.float16, torch.float32]
SMALL_KV = [torch.bfloat16, torch.float16, torch.int8, torch.uint8]


@pytest.fixture(params=[1, 2], ids=["one-thread", "two-threads"])
def cpu(request):
    torch.manual_seed(0)
    kernels = load_kernels("cpu", CPU, torch.float32)
    kernels.use_threads(request.param)
    return kernels


@pytest.fixture
def reference():
    return load_kernels("reference", CPU, torch.float32)


def batch_of(tokens, spans, tables, block_size):
    pairs = zip(spans, tables, strict=True)
    chunks = [Chunk("", tokens, 1, *span, table, SamplingParams()) for span, table in pairs]
    return ForwardBatch.pack(chunks, block_size)


def attention(kernels, qkv, shape, cuts, window):
    """Store and attend to one sequence piece by piece, in scattered pages full of NaN."""
    blocks = -(-len(qkv) // shape.block_size)
    table = random.Random(0).sample(range(1, 2 * blocks + 1), blocks)
    layer = allocate_pages(shape, 2 * blocks + 1, CPU)[0]
    layer.view(torch.uint8).fill_(255)
    pages = kernels.array(layer)
    results = []
    for start, stop in zip([0, *cuts], [*cuts, len(qkv)], strict=True):
        step = kernels.prepare(batch_of([0] * stop, [(start, stop)], [table], shape.block_size))
        angles = torch.arange(start, stop)[:, None] / torch.arange(1, shape.head_dim // 2 + 1)
        rotation = kernels.array(torch.cat([angles.cos(), angles.sin()], dim=1))
        queries = kernels.rope_store(kernels.array(qkv[start:stop].clone()), rotation, pages, step)
        results.append(kernels.tensor(kernels.attend(queries, pages, step, 0.4, window)))
    return torch.cat(results)


@pytest.mark.parametrize("stored", STORED)
def test_linear_equals_the_reference_at_every_tile_height(cpu, reference, stored):
    for outputs, inputs in (1, 1), (37, 48), (64, 37), (257, 3000):
        matrix, bias = (torch.randn(outputs, inputs) / inputs**0.5).to(stored), torch.randn(outputs)
        for rows in *range(1, 8), 13, 61:
            x = torch.randn(rows, inputs)
            actual = cpu.linear(cpu.array(x), cpu.pack(matrix, bias))
            expected = reference.linear(x, reference.pack(matrix, bias))
            assert_close(cpu.tensor(actual), expected, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("stored", STORED)
def test_linear_gives_a_lone_row_the_same_bits_as_a_batch(cpu, stored):
    x = cpu.array(torch.randn(6, 39))
    for outputs in range(1, 700, 16):
        weight = cpu.pack(torch.randn(outputs, 39).to(stored), torch.randn(outputs))
        assert np.array_equal(cpu.linear(x[:1], weight), cpu.linear(x, weight)[:1])


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_packing_keeps_every_sixteen_bit_value(cpu, stored):
    values = torch.arange(-(2**15), 2**15).short().view(stored).nan_to_num(0, 0, 0)
    if pairs.TERMS[torch.float32] and stored == BF16:  # AMX takes subnormal numbers as zero.
        values[values.abs() < torch.finfo(BF16).tiny] = 0
    values = values.view(-1, 32)
    weight = cpu.pack(values)
    assert weight.panels.nbytes == values.nbytes
    assert cpu.tensor(cpu.linear(np.eye(32, dtype=np.float32), weight)).T.equal(values.float())


@pytest.mark.parametrize("stored", STORED)
def test_embedding_reads_exact_rows_from_the_packed_matrix(cpu, stored):
    matrix, tokens = torch.randn(70, 13).to(stored), list(range(69, -1, -1))
    step = cpu.prepare(batch_of(tokens, [(0, 70)], [[0]], block_size=70))
    assert cpu.tensor(cpu.embed(cpu.pack(matrix), step)).equal(matrix[tokens].float())


def test_swiglu_is_accurate_from_tiny_to_huge_gates(cpu, reference):
    gates = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-1e30, -1e4, 1e-30, 1e30])])
    gate_up = torch.cat([gates, torch.randn_like(gates)])[None]
    actual = cpu.tensor(cpu.swiglu(cpu.array(gate_up)))
    assert_close(actual, reference.swiglu(gate_up), atol=1e-12, rtol=1e-5)


@pytest.mark.parametrize("size", [1, 7, 67])
def test_norms_equal_the_reference(cpu, reference, size):
    inputs = torch.randn(5, size), torch.randn(5, size), torch.randn(5, 4 * size)
    gains = torch.randn(3, size)

    def run(kernels):
        residual, x, qkv = (kernels.array(tensor.clone()) for tensor in inputs)
        normed = kernels.add_norm(residual, x, kernels.array(gains[0]), 1e-3)
        kernels.norm_heads(qkv, kernels.array(gains), 1e-3)
        return [kernels.tensor(array) for array in (normed, residual, qkv)]

    assert_close(run(cpu), run(reference))


@pytest.mark.parametrize("window", [None, 1, 5, 270])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "block_size", "head_dim"),
    [(9, 3, 16, 64), (2, 2, 1, 8), (7, 1, 5, 12), (4, 2, 40, 24), (2, 1, 300, 16)],
)
def test_attention_equals_the_reference_and_ignores_chunking(
    cpu, reference, heads, kv_heads, block_size, head_dim, window
):
    shape = PageShape(1, kv_heads, block_size, head_dim, torch.float32)
    qkv = torch.randn(590, (heads + 2 * kv_heads) * head_dim)
    chunked = attention(cpu, qkv, shape, [1, 2, 19, 255, 256, 257, 530, 589], window)
    assert_close(chunked, attention(reference, qkv, shape, [], window), atol=5e-5, rtol=1e-5)
    assert chunked.equal(attention(cpu, qkv, shape, [], window))


@pytest.mark.parametrize("dtype", SMALL_KV, ids=str)
def test_attention_over_small_kv_equals_the_reference_and_ignores_chunking(reference, dtype):
    cpu = load_kernels("cpu", CPU, torch.float32)
    torch.manual_seed(0)
    for heads, kv_heads, block_size, head_dim, window in (9, 3, 16, 64, None), (2, 1, 21, 20, 270):
        shape = PageShape(1, kv_heads, block_size, head_dim, dtype)
        qkv = torch.randn(590, (heads + 2 * kv_heads) * head_dim)
        qkv[7] = 0
        chunked = attention(cpu, qkv, shape, [1, 2, 19, 255, 256, 257, 530, 589], window)
        errors = (chunked - attention(reference, qkv, shape, [], window)).abs()
        assert errors.mean() < 1e-4  # A rare key is turned to the other side of a rounding.
        assert errors.max() < 0.5
        assert chunked.equal(attention(cpu, qkv, shape, [], window))


@pytest.mark.parametrize("dtype", SMALL_KV, ids=str)
def test_small_kv_is_rounded_as_torch_rounds_it(reference, dtype):
    """A first token attends only to itself, so the result is its stored value."""
    torch.manual_seed(1)  # It gives no tie, which a scale's last bit could send either way.
    value = 1e5 * torch.randn(1024).sign() * torch.rand(1024).mul(-16).exp()  # past float16's
    qkv, shape = value.repeat(3)[None], PageShape(1, 1, 1, len(value), dtype)
    qkv[0, : len(value)] = 0
    actual = attention(load_kernels("cpu", CPU, torch.float32), qkv, shape, [], None)
    assert_close(actual, attention(reference, qkv, shape, [], None), atol=0, rtol=1e-6)


@pytest.mark.parametrize("window", [None, 5, 40, 270])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 64), (2, 2, 32), (8, 1, 160)])
def test_attention_in_bfloat16_is_near_the_reference_and_ignores_chunking(
    reference, heads, kv_heads, head_dim, window
):
    cpu, shape = load_kernels("cpu", CPU, BF16), PageShape(1, kv_heads, 16, head_dim, BF16)
    torch.manual_seed(0)
    qkv = torch.randn(590, (heads + 2 * kv_heads) * head_dim) / 2
    chunked = attention(cpu, qkv, shape, [1, 2, 19, 57, 58, 255, 256, 257, 530, 589], window)
    assert_close(chunked, attention(reference, qkv, shape, [], window), atol=0.02, rtol=0)
    assert chunked.equal(attention(cpu, qkv, shape, [], window))


@pytest.mark.parametrize("precision", [torch.float32, BF16], ids=str)
def test_pairs_round_inputs_to_the_precision_and_no_further(precision):
    if not pairs.TERMS[precision]:
        pytest.skip("the processor lacks the instructions")
    cpu = load_kernels("cpu", CPU, precision)
    torch.manual_seed(0)
    matrix, x = torch.randn(70, 4100).to(BF16), torch.randn(123, 4100)
    weight, exact = cpu.pack(matrix), x.to(precision).double() @ matrix.double().T
    whole = cpu.linear(cpu.array(x), weight)
    tolerance = 1e-5 if precision == BF16 else 1e-6  # Vectors add the terms one after another.
    assert (cpu.tensor(whole) - exact).abs().max() < tolerance * exact.abs().max()
    for rows in 1, 7, 15, 16, 17, 33, 50:
        assert np.array_equal(cpu.linear(cpu.array(x[-rows:]), weight), whole[-rows:])


def test_float16_arithmetic_is_refused():
    with pytest.raises(UnsupportedModelError, match="float32 or bfloat16"):
        load_kernels("cpu", CPU, torch.float16)


def test_of_two_processes_starting_at_once_only_one_compiles(tmp_path):
    script = (
        "import numpy as np; from actors.kernels.cpu.rowwise import exp;"
        "print(round(exp(np.float32(1)), 3), len(exp.stats.cache_misses))"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": ":".join(sys.path)}
    command = [sys.executable, "-c", script]
    children = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in "ab"]
    assert sorted(child.communicate()[0] for child in children) == [b"2.718 0\n", b"2.718 1\n"]
