"""The kernels in plain torch, for any device and dtype. The other back ends must agree with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from actors.kernels.interface import PLAIN, ForwardBatch, Variant
from actors.kernels.kv import decode, head_size, split_tiles, store
from actors.kernels.latent import attend_latent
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
        self.dtype = self.precision = dtype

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
        kv_heads, head_dim = pages.shape[2], head_size(pages.shape, pages.itemsize)
        heads = qkv.view(len(qkv), -1, head_dim)
        if rotation is not None:
            cos, sin = rotation[:, None].chunk(2, dim=2)
            low, high = heads[:, :-kv_heads].chunk(2, dim=2)
            heads[:, :-kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], 2)
        self._store(heads[:, -2 * kv_heads :].unflatten(1, (2, kv_heads)), pages, step)
        return heads[:, : -2 * kv_heads].contiguous()

    def store_latent(self, latents: Tensor, pages: Tensor, step: TorchStep) -> None:
        self._store(latents[:, None, None], pages, step)

    def _store(self, kv: Tensor, pages: Tensor, step: TorchStep) -> None:
        slots = step.slot_mapping
        if not (kept := step.batch.slot_mapping >= 0).all():
            rows = self.array(torch.from_numpy(np.flatnonzero(kept)))
            kv, slots = kv[rows], slots[rows]
        store(kv, pages, slots)

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        step: TorchStep,
        scale: float,
        window: int | None,
        variant: Variant = PLAIN,
    ) -> Tensor:
        batch, block_size, parts = step.batch, pages.shape[3], split_tiles(pages)
        result, own = torch.empty_like(queries), batch.positions
        first = (own + 1 - window).clip(0) if window else np.zeros_like(own)
        first = np.maximum(first, own - own % variant.chunk) if variant.chunk else first
        bounds = self.array(torch.from_numpy(np.stack([first, own, batch.last_seen])))
        for chunk, row in enumerate(batch.table_rows.tolist()):
            rows = slice(*batch.query_start_loc[chunk : chunk + 2].tolist())
            start, stop = int(first[rows].min()), int(batch.last_seen[rows].max()) + 1
            positions = torch.arange(start, stop, device=self.device)
            blocks = step.block_table[row, positions // block_size].long()
            stored = [part[blocks, :, :, positions % block_size] for part in parts]
            keys, values = decode(stored, self.dtype).permute(1, 2, 0, 3)
            lowest, at, highest = bounds[:, rows, None]
            seen, heads = (
                (positions >= lowest) & (positions <= highest),
                queries[rows].transpose(0, 1),
            )
            if variant.softcap or variant.sinks is not None or variant.bias is not None:
                scores = _by_group(heads, keys.mT) * scale
                mixed = _by_group(_weights(scores, seen, at - positions, variant), values)
            else:
                mixed = functional.scaled_dot_product_attention(
                    heads[None], keys[None], values[None], seen, scale=scale, enable_gqa=True
                )[0]
            result[rows] = mixed.transpose(0, 1)
        return result.flatten(1)

    def attend_latent(
        self, queries: Tensor, pages: Tensor, step: TorchStep, scale: float, value_dim: int
    ) -> Tensor:
        return attend_latent(queries, pages, step.batch, scale, value_dim)


def _by_group(left: Tensor, right: Tensor) -> Tensor:
    """Each head's `[rows, n]` times its KV head's `[n, m]`, in float32."""
    product = left.reshape(len(right), -1, left.shape[2]).float() @ right.float()
    return product.view(*left.shape[:2], -1)


def _weights(scores: Tensor, seen: Tensor, distances: Tensor, variant: Variant) -> Tensor:
    if variant.softcap:
        scores = variant.softcap * torch.tanh(scores / variant.softcap)
    if variant.bias is not None:
        scores += variant.bias[:, distances.clamp(0, variant.bias.shape[1] - 1)]
    scores.masked_fill_(~seen, -torch.inf)
    if variant.sinks is None:
        return scores.softmax(2)
    sinks = variant.sinks[:, None, None].expand(*scores.shape[:2], 1)
    return torch.cat([scores, sinks], 2).softmax(2)[..., :-1]


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    wide = x.float()  # squares overflow float16
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * gain
