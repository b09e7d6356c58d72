"""The kernel interface over numpy arrays, which reach compiled code faster than tensors do."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
import torch

from actors.config import UnsupportedModelError
from actors.kernels.cpu import attention, linear, pairs, rowwise
from actors.kernels.cpu.avx512_bf16 import DEPTH, SIDE
from actors.kernels.cpu.linear import PackedExperts, PackedWeight
from actors.kernels.cpu.rowwise import Floats, Pages, first_block
from actors.kernels.cpu.stack import CpuLayer, Stack
from actors.kernels.cpu.tile import WIDENS_FLOAT16
from actors.kernels.interface import PLAIN, ForwardBatch, Variant
from actors.kernels.kv import head_size, store
from actors.kernels.latent import attend_latent
from actors.kernels.weights import Matrix


class CpuStep(NamedTuple):
    batch: ForwardBatch
    tasks: Callable[[int], attention.Tasks]  # for a block size


class CpuKernels:
    """Implements `Kernels`, which documents the methods."""

    layout = "transposed-keys"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        if device.type != "cpu" or dtype not in pairs.TERMS:
            raise UnsupportedModelError(
                f"the cpu kernels take float32 or bfloat16 on a CPU, not in {dtype} on {device}"
            )
        self.device, self.dtype, self.precision = device, torch.float32, dtype
        self._terms = pairs.TERMS[dtype]
        self._threads, self._arena = 1, linear.Arena()

    def use_threads(self, threads: int) -> None:
        # One thread needs no pool, and so nothing spins. With more, Numba's OpenMP calls resolve
        # to the runtime that torch has loaded, and the two share their workers.
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        if self._threads > 1:
            numba.set_num_threads(self._threads)
        torch.set_num_threads(threads)  # second, as starting Numba's pool resets OpenMP's count

    def array(self, tensor: torch.Tensor) -> Floats:
        return tensor.contiguous().view(linear.VIEWS.get(tensor.dtype, tensor.dtype)).numpy()

    def pages(self, tensor: torch.Tensor) -> Floats:
        return tensor.view(linear.VIEWS.get(tensor.dtype, tensor.dtype)).numpy()

    def tensor(self, array: Floats) -> torch.Tensor:
        return torch.from_numpy(array)

    def pack(self, matrix: Matrix, bias: torch.Tensor | None = None) -> PackedWeight:
        if self.precision == torch.bfloat16 and isinstance(matrix, torch.Tensor):
            matrix = matrix.bfloat16()
        return PackedWeight.pack(matrix, bias, self._arena, self._terms)

    def pack_experts(self, weights: Sequence[PackedWeight]) -> PackedExperts:
        return PackedExperts(weights)

    def prepare(self, batch: ForwardBatch) -> CpuStep:
        return CpuStep(batch, cache(partial(attention.plan_tasks, batch)))

    def embed(self, weight: PackedWeight, step: CpuStep) -> Floats:
        return weight.rows(step.batch.tokens)

    def linear(self, x: Floats, weight: PackedWeight) -> Floats:
        x, y = _operand(x, weight), linear.aligned((len(x), len(weight.bias)))
        if self._threads == 1:
            linear.multiply(x, weight.panels, weight.bias, y, 0, 1)
        else:
            linear.multiply_in_parts(x, weight.panels, weight.bias, y, self._threads)
        return y if y.shape[1] == weight.outputs else y[:, : weight.outputs].copy()

    def grouped_linear(self, x: Floats, experts: PackedExperts, ends: Any) -> Floats:
        first = experts.first
        x, y = _operand(x, first), linear.aligned((len(x), len(first.bias)))
        if self._threads == 1:
            linear.multiply_grouped(x, first.panels, experts.addresses, ends, y, 0, 1)
        else:
            arguments = x, first.panels, experts.addresses, ends, y
            linear.multiply_grouped_in_parts(*arguments, self._threads)
        return y if y.shape[1] == first.outputs else y[:, : first.outputs].copy()

    def add_norm(self, residual: Floats, x: Floats | None, gain: Floats, eps: float) -> Floats:
        out = np.empty_like(residual)
        rowwise.add_norm(residual, x, gain, eps, out)
        return out

    def norm_heads(self, qkv: Floats, gains: Floats, eps: float) -> None:
        rowwise.norm_heads(qkv, gains, eps)

    def swiglu(self, gate_up: Floats) -> Floats:
        out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
        rowwise.swiglu(gate_up, out)
        return out

    def rope_store(
        self, qkv: Floats, rotation: Floats | None, pages: Pages, step: CpuStep
    ) -> Floats:
        if not WIDENS_FLOAT16 and pages.dtype.kind == "u":
            raise UnsupportedModelError("engine.kv_dtype float16 and fp8 need a CPU with F16C")
        kv_heads, head_dim = pages.shape[2], head_size(pages.shape, pages.itemsize)
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        queries = np.empty((len(qkv), heads, head_dim), np.float32)
        rowwise.rope_store(qkv, rotation, *first_block(pages), step.batch.slot_mapping, queries)
        return queries

    def attend(
        self,
        queries: Floats,
        pages: Pages,
        step: CpuStep,
        scale: float,
        window: int | None,
        variant: Variant = PLAIN,
    ) -> Floats:
        out = np.empty_like(queries)
        scoring = attention.Scoring.of(scale, window, variant)
        arguments = queries, *first_block(pages), step.tasks(pages.shape[3]), scoring, out
        in_pairs = self._in_pairs(pages)
        if self._threads == 1:
            attention.attend(*arguments, in_pairs, 0, 1)
        else:
            attention.attend_in_parts(*arguments, in_pairs, self._threads)
        return out.reshape(len(out), -1)

    def store_latent(self, latents: Floats, pages: Pages, step: CpuStep) -> None:
        kept = step.batch.slot_mapping >= 0
        slots = torch.from_numpy(step.batch.slot_mapping[kept])
        store(self.tensor(latents[kept, None, None]), _typed(pages), slots)

    def attend_latent(
        self, queries: Floats, pages: Pages, step: CpuStep, scale: float, value_dim: int
    ) -> Floats:
        """In torch: all the heads read one vector, so its matrix products are large."""
        return attend_latent(
            self.tensor(queries), _typed(pages), step.batch, scale, value_dim
        ).numpy()

    def stack(
        self, layers: Sequence[CpuLayer], scale: float, eps: float
    ) -> Callable[[Floats, Floats, Sequence[Pages], CpuStep], Floats] | None:
        if not Stack.suits(layers):
            return None
        stack = Stack(layers, scale, eps)

        def run(
            residual: Floats, rotation: Floats, pages: Sequence[Pages], step: CpuStep
        ) -> Floats:
            tasks = step.tasks(pages[0].shape[3])
            kv = pages, step.batch.slot_mapping, tasks, self._in_pairs(pages[0])
            return stack.run(residual, rotation, *kv, self._threads)

        return run

    def _in_pairs(self, pages: Pages) -> attention.InPairs:
        fits = pages.dtype == np.int16 and pages.shape[3] == SIDE
        return (self._terms == 1 and fits and not pages.shape[4] % DEPTH) or None


def _operand(x: Floats, weight: PackedWeight) -> Any:
    if (operand := weight.operand_for(x)) is not x:
        pairs.split(x, operand)
    return operand


def _typed(pages: Pages) -> torch.Tensor:
    """Undoes `CpuKernels.pages`."""
    tensor, types = torch.from_numpy(pages), {view: own for own, view in linear.VIEWS.items()}
    return tensor.view(types.get(tensor.dtype, tensor.dtype))
