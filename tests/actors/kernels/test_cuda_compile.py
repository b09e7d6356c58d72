"""The Triton kernels compile for real GPUs, with the arguments that the back end gives them."""

import sys
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

if sys.platform != "linux":
    pytest.skip("Triton is only built for Linux", allow_module_level=True)

from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from actors.kernels import cuda
from actors.kernels.interface import Chunk, ForwardBatch, Variant
from actors.protocol import SamplingParams

SHARED_MEMORY = 99 * 1024  # what sm_86 and sm_89 allow; sm_80 and sm_90 allow more


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch):
    """Makes each launch stop after `triton.compile`. Holds the distinct binaries, by kernel."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",  # Triton keys its binaries by this
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    binaries, run = defaultdict(set), jit.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        binary = run(kernel, *args, warmup=True, **options)
        assert binary.asm["cubin"]
        assert binary.metadata.target.arch == request.param
        assert binary.metadata.shared <= SHARED_MEMORY
        binaries[binary.name].add(binary)

    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(jit.JITFunction, "run", compile_only)
    monkeypatch.setattr(cuda, "_check_support", lambda device, dtype: None)
    return binaries


def prepare(dtype, ranges, block_size=16):
    kernels = cuda.CudaKernels(torch.device("cpu"), dtype)
    chunks = [Chunk("request", [0] * b, b, a, b, range(b), SamplingParams()) for a, b in ranges]
    return kernels, kernels.prepare(ForwardBatch.pack(chunks, block_size))


def attend(dtype, heads, kv_heads, head_dim, block_size):
    kernels, step = prepare(dtype, [(0, 1), (0, 2)], block_size)
    queries = torch.empty(3, heads, head_dim, dtype=dtype)
    pages = torch.empty(1, 2, kv_heads, block_size, head_dim, dtype=dtype)
    kernels.attend(queries, pages, step, 1.0, None)


def run_layer(ranges, window=None):
    """Every kernel, at the sizes of an 8B model."""
    kernels, step = prepare(torch.bfloat16, ranges)
    rows, empty = len(step.tokens), torch.empty(0, dtype=torch.bfloat16).new_empty
    qkv, pages = empty(rows, 48 * 128), empty(1, 2, 8, 16, 128)
    kernels.add_norm(empty(rows, 4096), None, empty(4096), 1e-5)
    kernels.add_norm(empty(rows, 4096), empty(rows, 4096), empty(4096), 1e-5)
    kernels.norm_heads(qkv, empty(40, 128), 1e-6)
    kernels.rope_store(qkv, None, pages, step)
    queries = kernels.rope_store(qkv, torch.empty(rows, 128), pages, step)
    kernels.attend(queries, pages, step, 128**-0.5, window)
    kernels.swiglu(empty(rows, 2 * 14336))


def test_every_kernel_compiles_and_no_batch_compiles_it_again(compiled):
    variants = {"add_norm": 2, "norm_heads": 1, "rope_store": 2, "swiglu": 1}
    variants |= {"attend": 2, "merge": 1}
    run_layer([(0, 1), (0, 2)])
    assert {name: len(binaries) for name, binaries in compiled.items()} == variants
    run_layer([(0, 1)], window=1)
    run_layer([(9999, 10000)])
    run_layer([(255, 256)] * 16, window=4096)
    run_layer([(0, 300), (40, 41), (7, 9)], window=7)
    assert {name: len(binaries) for name, binaries in compiled.items()} == variants


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size"),
    [(9, 3, 64, 16), (8, 4, 256, 16), (2, 2, 6, 5)],
)
def test_attention_fits_shared_memory_and_uses_tensor_cores(
    compiled, heads, kv_heads, head_dim, block_size
):
    attend(torch.bfloat16, heads, kv_heads, head_dim, block_size)
    assert ["mma" in binary.asm["ptx"] for binary in compiled["attend"]] == [True, True]


def test_float32_attention_fits_shared_memory_and_is_not_rounded_to_tf32(compiled):
    attend(torch.float32, 8, 4, 256, 16)
    assert [".tf32" in binary.asm["ptx"] for binary in compiled["attend"]] == [False, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_variant_at_once_fits_shared_memory_with_the_largest_heads(compiled, dtype):
    kernels, step = prepare(dtype, [(0, 1), (0, 2)])
    step = kernels.prepare(replace(step.batch, visible=step.batch.positions))
    pages = torch.empty(2, 3, 2, 2, 16, 512, dtype=dtype)[:, 1]
    queries = kernels.rope_store(torch.empty(3, 12 * 512, dtype=dtype), None, pages, step)
    variant = Variant(64, 50.0, torch.empty(8), torch.empty(8, 129))
    kernels.attend(queries, pages, step, 1.0, 128, variant)
    assert len(compiled["attend"]) == 2


def test_latent_attention_fits_shared_memory_and_uses_tensor_cores(compiled):
    kernels, step = prepare(torch.bfloat16, [(0, 1), (0, 2)])
    queries = torch.empty(3, 16, 576, dtype=torch.bfloat16)
    pages = torch.empty(1, 1, 1, 16, 576, dtype=torch.bfloat16)
    kernels.store_latent(queries[0, :3], pages, step)
    kernels.attend_latent(queries, pages, step, 1.0, 512)
    assert ["mma" in binary.asm["ptx"] for binary in compiled["attend"]] == [True, True]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=["int8", "fp8"])
def test_eight_bit_kv_compiles_and_uses_tensor_cores(compiled, dtype):
    kernels, step = prepare(torch.bfloat16, [(0, 1), (0, 2)])
    qkv = torch.empty(3, 48 * 128, dtype=torch.bfloat16)
    pages = torch.empty(1, 2, 8, 16, 132, dtype=dtype)
    kernels.attend(kernels.rope_store(qkv, torch.empty(3, 128), pages, step), pages, step, 1, None)
    assert ["mma" in binary.asm["ptx"] for binary in compiled["attend"]] == [True, True]
