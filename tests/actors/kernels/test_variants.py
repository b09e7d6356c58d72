"""Attention's variants in the reference and on a CPU. `test_cuda` runs the same cases."""

import numpy as np
import pytest
import torch

from actors.config import UnsupportedModelError
from actors.kernels import check, latent, load_kernels
from cache.pages import PageShape
from tests.actors.kernels.variants import (
    BLOCK,
    CASES,
    KV_TYPES,
    check_latent,
    check_variant,
    pack,
    strided_pages,
)

# The long decodes' stale entries are equal, so the CPU takes them for a shared prefix.
RANGES = [(0, 1), (0, 23), (599, 600), (240, 290), (529, 530), (300, 301), (5, 6)]


@pytest.fixture(params=["reference-1", "cpu-1", "cpu-2"])
def kernels(request):
    name, threads = request.param.split("-")
    kernels = load_kernels(name, torch.device("cpu"), torch.float32)
    kernels.use_threads(int(threads))
    return kernels


@pytest.fixture(params=["reference", "cpu"])
def one_thread(request):
    return load_kernels(request.param, torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("case", CASES)
def test_a_variant_follows_its_definition_and_reads_no_stale_block(kernels, case):
    check_variant(kernels, RANGES, torch.float32, **CASES[case])


@pytest.mark.parametrize("dtype", KV_TYPES[1:], ids=str)
def test_strided_pages_may_be_of_any_type(one_thread, dtype):
    check_variant(one_thread, RANGES, dtype, **CASES["together"])


def test_heads_may_have_512_elements(one_thread):
    check_variant(one_thread, [(0, 20), (40, 41)], torch.float32, 512, softcap=5)


@pytest.mark.parametrize("window", [None, 30, 400])
def test_decodes_that_share_blocks_get_the_same_bits_as_alone(window):
    cpu, ranges = load_kernels("cpu", torch.device("cpu"), torch.float32), [(699, 700), (519, 520)]
    torch.manual_seed(0)
    pages, _ = strided_pages(cpu, 360, 2, 1, 16, torch.float32)
    pages[1:], queries = torch.randn(pages[1:].shape), cpu.array(torch.randn(2, 2, 16))
    batch, alone = pack(ranges), []
    batch.block_table[1, : 512 // BLOCK] = batch.block_table[0, : 512 // BLOCK]
    batch.block_table[:, : (520 - (window or 520)) // BLOCK] = 0
    for row, span in enumerate(ranges):
        own = pack([span])
        own.block_table = batch.block_table[[row]]
        alone.append(cpu.attend(queries[[row]], pages, cpu.prepare(own), 0.3, window))
    step = cpu.prepare(batch)
    assert len(step.tasks(BLOCK).bounds) == 1
    assert np.array_equal(cpu.attend(queries, pages, step, 0.3, window), np.concatenate(alone))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("run", "name", "kv_heads"),
    [(check.check_variants, "attend", 2), (check.check_latent, "attend_latent", 1)],
)
def test_the_check_at_start_passes_only_right_kernels(run, name, kv_heads, dtype, monkeypatch):
    cpu = load_kernels("cpu", torch.device("cpu"), torch.float32)
    shape, right = PageShape(1, kv_heads, 5, 12, dtype), getattr(cpu, name)
    run(cpu, shape, 4)
    monkeypatch.setattr(cpu, name, lambda *args: 1.1 * right(*args))
    with pytest.raises(UnsupportedModelError, match=f"{name} differs"):
        run(cpu, shape, 4)


@pytest.mark.parametrize("dtype", KV_TYPES, ids=str)
def test_latent_attention_follows_its_definition(one_thread, dtype, monkeypatch):
    monkeypatch.setattr(latent, "GROUP_QUERIES", 60)
    check_latent(one_thread, [*RANGES, (500, 530), *((n, n + 1) for n in range(20))], dtype)
