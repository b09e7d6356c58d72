"""The part of `gpu-check` that multiplies quantized weights and experts."""

from itertools import product

import torch

from actors.kernels import load_kernels
from actors.kernels.check import TOLERANCES, relative_error
from actors.kernels.weights import FORMATS, Format, Matrix, Quantized, quantize
from scripts.gpu_parts import SMALL, Findings

DEVICE = torch.device("cpu" if SMALL else "cuda")
FP8_TOLERANCE = 0.1  # where the activations are quantized too


def random_matrix(format: Format | None, outputs: int, inputs: int, group: int) -> Matrix:
    if not format:
        return torch.randn(outputs, inputs)
    scales = torch.rand(outputs, inputs // group).half()
    if format[-1] == "8":
        codes = quantize(torch.randn(outputs, inputs), format).codes
    else:
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
    zeros = torch.randint(16, scales.shape, dtype=torch.int8) if format[0] == "i" else None
    return Quantized(format, codes, scales / 16, zeros)


def weights() -> Findings:
    """Against the reference: with a scale for each row or group, alone and as experts."""
    for dtype in [torch.float16] if SMALL else [torch.bfloat16, torch.float16]:
        yield from ((f"{dtype}, {key}", value) for key, value in _products(dtype))


def _products(dtype: torch.dtype) -> Findings:
    torch.manual_seed(0)
    outputs, inputs = (40, 192) if SMALL else (1040, 1152)
    backends = [load_kernels(name, DEVICE, dtype) for name in ("cuda", "reference")]
    cases = [
        (None, inputs),
        ("int8", inputs),
        ("fp8", inputs),
        ("fp8", 64),
        ("int4", 24),
        ("int4", 64 if SMALL else 128),
        ("fp4", 32),
    ]
    assert {format for format, _ in cases} > {*FORMATS}
    for (format, group), rows, experts in product(cases, (3, 70), (0, 3)):
        matrices = [random_matrix(format, outputs, inputs, group) for _ in range(experts or 1)]  # type: ignore[arg-type]
        x, bias, results = torch.randn(rows, inputs).to(DEVICE, dtype), torch.randn(outputs), []
        ends = torch.tensor([rows // 3, rows // 3, rows], device=DEVICE)
        for kernels in backends:
            packed = [kernels.pack(matrix, bias) for matrix in matrices]
            results.append(
                kernels.grouped_linear(x, kernels.pack_experts(packed), ends)
                if experts
                else kernels.linear(x, packed[0])
            )
        name, error = (
            f"{format or 'floats'} by {group}, {rows} rows, {experts} experts",
            relative_error(*results),
        )
        yield name, f"{error:.2g}"
        both = (format, group, experts, SMALL) == ("fp8", inputs, 0, False)
        if not error <= (FP8_TOLERANCE if both else TOLERANCES[dtype]):
            raise RuntimeError(f"{name}: it differs from the reference")
