"""Products with quantized weights and experts. `scripts/gpu-check` runs Triton's, interpreted."""

import pytest
import torch

from actors.kernels import cuda, load_kernels
from actors.kernels.check import relative_error
from actors.kernels.reference import TorchWeight
from actors.kernels.weights import FORMATS, Quantized, floats_of, quantize
from tests.actors.kernels.test_cuda_compile import compiled  # noqa: F401

CPU = torch.device("cpu")


def every_code(format, outputs, inputs, group):
    generator, bits = torch.Generator().manual_seed(0), int(format[-1])
    codes = torch.randint(256, (outputs, inputs * bits // 8), generator=generator).byte()
    if format == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    scales = torch.rand(outputs, inputs // group, generator=generator).half()
    zeros = torch.randint(16, scales.shape, generator=generator).char()
    return Quantized(format, codes, scales, zeros if format[0] == "i" else None)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("outputs", "inputs", "group"), [(1, 2, 2), (170, 600, 600), (300, 330, 6)]
)
def test_a_cpu_decodes_every_code_and_no_batch_or_thread_changes_a_bit(
    format, outputs, inputs, group
):
    kernels, matrix = (
        load_kernels("cpu", CPU, torch.float32),
        every_code(format, outputs, inputs, group),
    )
    x, bias = torch.randn(130, inputs), torch.randn(outputs)
    weight = kernels.pack(matrix, bias)
    assert torch.from_numpy(weight.rows(torch.arange(outputs).numpy())).equal(matrix.dequantize())
    kernels.use_threads(2)
    together = kernels.tensor(kernels.linear(x.numpy(), weight))
    assert relative_error(together, x @ matrix.dequantize().T + bias) < 1e-5
    kernels.use_threads(1)
    for rows in slice(129, 130), slice(3, 10):
        assert kernels.tensor(kernels.linear(x[rows].numpy(), weight)).equal(together[rows])


def test_fp8_by_rows_quantizes_each_rows_activations_by_themselves(monkeypatch):
    monkeypatch.setattr(cuda, "_check_support", lambda device, dtype: None)
    kernels = cuda.CudaKernels(CPU, torch.bfloat16)
    kernels.multiplies_fp8, generator = True, torch.Generator().manual_seed(0)
    matrix, x = (torch.randn(rows, 256, generator=generator).bfloat16() for rows in (64, 5))
    x[0] *= 1000
    weight = kernels.pack(quantize(matrix, "fp8"), torch.ones(64))
    expected, actual = (
        x.float() @ floats_of(weight.matrix, torch.float32).T + 1,
        kernels.linear(x, weight),
    )
    assert max(map(relative_error, actual, expected)) < 0.1
    assert kernels.linear(x[1:2], weight).equal(actual[1:2])


@pytest.mark.parametrize(
    ("format", "group", "experts"),
    [(None, 0, 128), ("int8", 4096, 0), ("fp8", 128, 8), ("int4", 128, 0), ("fp4", 32, 32)],
)
def test_each_format_compiles_twice_at_most_and_uses_tensor_cores(compiled, format, group, experts):  # noqa: F811
    kernels, outputs = cuda.CudaKernels(CPU, torch.bfloat16), 16 * (experts or 1)
    matrix = (
        every_code(format, outputs, 4096, group)
        if format
        else torch.empty(outputs, 4096).bfloat16()
    )
    weight, ends = TorchWeight(matrix, None), torch.zeros(experts, dtype=torch.int64)
    for rows in 1, 7, 16, 4096, 4099:
        x = torch.empty(rows, 4096, dtype=torch.bfloat16)
        kernels.grouped_linear(x, weight, ends) if experts else kernels.linear(x, weight)
    assert ["mma" in binary.asm["ptx"] for binary in compiled["matmul"]] == [True, True]
