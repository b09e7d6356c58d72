"""The kernels in plain torch, for any device and dtype. The other back ends must agree with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from actors.kernels.interface import ForwardBatch
from actors.kernels.kv import decode, encode, split_tiles
from actors.kernels.transfer import send
from actors.kernels.weights import Matrix, Quantized, floats_of, stack_rows


class TorchWeight(NamedTuple):
    matrix: Matrix  # of experts, each one's under the last
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class TorchStep:
    """A batch, with the arrays that kernels index by copied to the device."""

    batch: ForwardBatch
    tokens: Tensor
    slot_mapping: Tensor
    block_table: Tensor  # int32


class ReferenceKernels:
    """Implements `Kernels`, which documents the methods."""

    layout = "token-major"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def use_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def array(self, tensor: Tensor) -> Tensor:
        return send(tensor.contiguous(), self.device)

    def pages(self, tensor: Tensor) -> Tensor:
        return tensor

    def tensor(self, array: Tensor) -> Tensor:
        return array

    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> TorchWeight:
        bias = None if bias is None else bias.to(self.device, self.dtype)
        if isinstance(matrix, Quantized):
            return TorchWeight(matrix.map(lambda each: each.contiguous().to(self.device)), bias)
        return TorchWeight(matrix.to(self.device, self.dtype).contiguous(), bias)

    def pack_experts(self, weights: Sequence[TorchWeight]) -> TorchWeight:
        biases = [weight.bias for weight in weights if weight.bias is not None]
        matrix = stack_rows([weight.matrix for weight in weights])
        return TorchWeight(matrix, torch.cat(biases) if biases else None)

    def prepare(self, batch: ForwardBatch) -> TorchStep:
        arrays = batch.tokens, batch.slot_mapping
        tokens, slots = (self.array(torch.from_numpy(array)) for array in arrays)
        return TorchStep(batch, batch.feed(tokens), slots, self._tables(batch))

    def _tables(self, batch: ForwardBatch) -> Tensor:
        if batch.resident:
            return batch.resident.tables
        return self.array(torch.from_numpy(batch.block_table).int())

    def embed(self, weight: TorchWeight, step: TorchStep) -> Tensor:
        return floats_of(weight.matrix[step.tokens], self.dtype)

    def linear(self, x: Tensor, weight: TorchWeight) -> Tensor:
        return functional.linear(x, floats_of(weight.matrix, self.dtype), weight.bias)

    def grouped_linear(self, x: Tensor, experts: TorchWeight, ends: Tensor) -> Tensor:
        (matrix, bias), outputs, results = experts, experts.matrix.shape[0] // len(ends), []
        for number, rows in enumerate(x.tensor_split(ends[:-1].tolist())):
            if len(rows):
                own = slice(number * outputs, (number + 1) * outputs)
                weight = TorchWeight(matrix[own], None if bias is None else bias[own])
                results.append(self.linear(rows, weight))
        return torch.cat(results)

    def add_norm(self, residual: Tensor, x: Tensor | None, gain: Tensor, eps: float) -> Tensor:
        if x is not None:
            residual += x
        return _rms_norm(residual, gain, eps)

    def norm_heads(self, qkv: Tensor, gains: Tensor, eps: float) -> None:
        heads = qkv[:, : gains.numel()].unflatten(1, gains.shape)
        heads.copy_(_rms_norm(heads, gains, eps))

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return functional.silu(gate) * up

    def rope_store(
        self, qkv: Tensor, rotation: Tensor | None, pages: Tensor, step: TorchStep
    ) -> Tensor:
        parts = split_tiles(pages)
        _, _, kv_heads, block_size, head_dim = parts[0].shape
        heads = qkv.view(len(qkv), -1, head_dim)
        if rotation is not None:
            cos, sin = rotation[:, None].chunk(2, dim=2)
            low, high = heads[:, :-kv_heads].chunk(2, dim=2)
            heads[:, :-kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], 2)
        kv = heads[:, -2 * kv_heads :].unflatten(1, (2, kv_heads))
        for part, stored in zip(parts, encode(kv, pages.dtype), strict=True):
            part[step.slot_mapping // block_size, :, :, step.slot_mapping % block_size] = stored
        return heads[:, : -2 * kv_heads].contiguous()

    def attend(
        self, queries: Tensor, pages: Tensor, step: TorchStep, scale: float, window: int | None
    ) -> Tensor:
        batch, block_size, parts = step.batch, pages.shape[3], split_tiles(pages)
        result = torch.empty_like(queries)
        for chunk, row in enumerate(batch.table_rows.tolist()):
            length = int(batch.seq_lens[chunk])
            start, stop = batch.query_start_loc[chunk : chunk + 2].tolist()
            positions = torch.arange(length, device=self.device)
            blocks = step.block_table[row, positions // block_size].long()
            stored = [part[blocks, :, :, positions % block_size] for part in parts]
            keys, values = decode(stored, self.dtype).permute(1, 2, 0, 3)
            distance = positions[start - stop :, None] - positions
            result[start:stop] = functional.scaled_dot_product_attention(
                queries[start:stop].transpose(0, 1)[None],
                keys[None],
                values[None],
                attn_mask=(distance >= 0) & (distance < (window or length)),
                scale=scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
        return result.flatten(1)


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    wide = x.float()  # squares overflow float16
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * gain
