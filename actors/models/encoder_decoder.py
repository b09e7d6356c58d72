"""Encoder-decoders: transformers' own modules, with the decoder's attention reading our pages.

A request's sequence is the encoder's input, padded to whole blocks, and then the decoder's tokens.
In each layer's pages, the input's blocks hold cross-attention's KV, and the rest self-attention's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from actors.adapters.lora import Lora
from actors.config import UnsupportedModelError, export_tokenizer
from actors.kernels.check import relative_error
from actors.kernels.interface import Chunk, ForwardBatch, Variant
from actors.kernels.transfer import send
from actors.models.cross_attention import PagedDecoder, seq2seq_class
from actors.models.interface import AttentionShape, LayerCache
from actors.models.layers.loader import LayerLoader
from actors.models.quantization.parts import Part
from actors.models.support import unsupported
from actors.protocol import SamplingParams
from cache.pages import PageShape, allocate_pages

PROBE_BLOCK = 16  # tokens


class Split:
    """A step's rows, sorted into the encoder's and the decoder's."""

    def __init__(self, batch: ForwardBatch, block_size: int) -> None:
        self.inputs: list[Chunk] = []  # to encode, each with its padding
        self.own: list[Chunk] = []  # the decoder's rows, at its own positions
        self.across: list[Chunk] = []  # each such row alone, at its input's last position
        rows: list[int] = []
        for chunk, end in zip(batch.chunks, batch.query_start_loc[1:].tolist(), strict=True):
            blocks = -(-chunk.encoder_tokens // block_size)
            padded = blocks * block_size
            if chunk.start < padded:
                if chunk.start or chunk.stop < padded:
                    raise ValueError("an encoder's input can't be split between steps")
                self.inputs.append(replace(chunk, stop=padded))
            if (start := max(0, chunk.start - padded)) < (stop := chunk.stop - padded):
                self.own.append(_span(chunk, start, stop, chunk.blocks[blocks:]))
                seen = chunk.encoder_tokens or 1  # A warm-up has no input.
                self.across += [_span(chunk, seen - 1, seen, chunk.blocks)] * (stop - start)
                rows += range(end - (stop - start), end)
        self.rows = np.array(rows, np.int64)  # the decoder's, in the batch


def _span(chunk: Chunk, start: int, stop: int, blocks: Sequence[int]) -> Chunk:
    """For the kernels, which need only its positions."""
    return Chunk(chunk.request_id, range(stop), stop, start, stop, blocks, chunk.sampling)


class EncoderDecoder:
    """Implements `Model`. Every rank has all the weights, and the KV of some of the heads."""

    rope, vision = None, ""
    identity: tuple[str, ...] = ()

    def __init__(self, loader: LayerLoader) -> None:
        self._kernels, self._shard = loader.kernels, loader.shard
        self.linears: Mapping[str, Part] = {}
        self.state_bytes: Sequence[int] = ()
        try:
            self._modules = _load_modules(loader)
            self.decoder_prefix = _decoder_prefix(self._modules)
            self._switch_attention()
        except UnsupportedModelError:
            raise
        except Exception as error:  # Each architecture fails in its own way.
            raise unsupported(loader.checkpoint.config, f"a trial run raised {error!r}") from error

    def forward(
        self, batch: ForwardBatch, pages: Sequence[Any], lora: Lora | None = None
    ) -> Tensor:
        kernels, size, calls = self._kernels, pages[0].shape[3], count()
        split, heads = Split(batch, size), slice(self.kv_heads[0].start, self.kv_heads[0].stop)
        own = ForwardBatch.pack(split.own, size) if split.own else None
        inputs_step, across_step = (
            kernels.prepare(ForwardBatch.pack(chunks, size)) if chunks else None
            for chunks in (split.inputs, split.across)
        )
        own_step = own and kernels.prepare(own)

        def attend(_: Any, *qkv: Tensor, scaling: float, **options: Any) -> Tensor:
            """From `[1, heads, rows, head_dim]` to `[1, rows, heads, head_dim]`."""
            layer, crosses = divmod(next(calls), 2)
            query, key, value = (x[0, heads].transpose(0, 1).to(kernels.dtype) for x in qkv[:3])
            result = qkv[0].new_zeros(1, len(query), *qkv[0].shape[1::2])
            if step := inputs_step if crosses else own_step:
                stored = torch.cat([key, key, value], dim=1).flatten(1)  # Its queries go unused.
                kernels.rope_store(kernels.array(stored), None, pages[layer], step)
            if step := across_step if crosses else own_step:
                bias = options.get("position_bias")
                variant = Variant(bias=None if bias is None else kernels.array(bias[heads]))
                queries = kernels.array(query)
                out = kernels.attend(queries, pages[layer], step, scaling, None, variant)
                result[0, :, heads] = kernels.tensor(out).view(query.shape)
                self._shard.add_up(result)
            return result

        if own:
            tokens = batch.feed(self._send(batch.tokens))[self._send(split.rows)]
            positions = self._send(own.positions)
        else:  # Only the decoder's layers project the keys and values, so they run on a dummy row.
            tokens = positions = self._send(np.zeros(1, np.int64))
        outputs = self._send(np.searchsorted(split.rows, batch.outputs))
        return self._decoder(attend, self._encode(split.inputs), tokens, positions, outputs)

    def _encode(self, inputs: Sequence[Chunk]) -> Tensor:
        """The padding is written too, or its slots would keep another tenant's KV for export."""
        modules, encoded = self._modules, []
        for chunk in inputs:
            tokens = self._send(np.array([chunk.tokens[: chunk.encoder_tokens]], np.int64))
            hidden = modules.get_encoder()(input_ids=tokens)[0][0]
            encoded.append(functional.pad(hidden, (0, 0, 0, chunk.stop - len(hidden))))
        if encoded:
            return torch.cat(encoded)
        table: Tensor = modules.get_input_embeddings().weight
        return table.new_zeros(1, modules.config.hidden_size)

    def _send(self, array: NDArray[np.int64]) -> Tensor:
        return send(torch.from_numpy(array), self._kernels.device)

    @torch.inference_mode()
    def _switch_attention(self) -> None:
        """Then check for state or positions kept outside attention, which packing would corrupt."""
        modules, kernels, config = self._modules, self._kernels, self._modules.config
        ids, given = np.arange(3, 3 + PROBE_BLOCK + 6) % config.vocab_size, PROBE_BLOCK // 2
        source, target = self._send(ids[None, :given]), self._send(ids[None, PROBE_BLOCK:])
        expected = modules(input_ids=source, decoder_input_ids=target, use_cache=False).logits
        self._decoder = PagedDecoder(modules)
        layers, heads, _, head_dim = self._decoder.shape
        if heads % (ranks := self._shard.size):
            raise unsupported(config, f"tensor_parallel is {ranks}, which doesn't divide its heads")
        self.kv_heads, own = (self._shard.heads(heads), heads), heads // ranks
        self.shape = AttentionShape(layers, own, own, head_dim)
        self.caches: Sequence[LayerCache] = [LayerCache(own, head_dim)] * layers

        shape, length = PageShape(layers, own, PROBE_BLOCK, head_dim, kernels.dtype), len(ids)
        pages = [kernels.array(layer) for layer in allocate_pages(shape, 2, kernels.device)]
        chunk = Chunk("check", ids.tolist(), length, 0, 0, [0, 1], SamplingParams())
        for start, stop in (0, length - 1), (length - 1, length):
            chunk = replace(chunk, start=start, stop=stop, encoder_tokens=given)
            logits = self.forward(ForwardBatch.pack([chunk], PROBE_BLOCK), pages)
        tolerance = 1e-4 if kernels.precision == torch.float32 else 0.25
        if not relative_error(logits[0], expected[0, -1]) <= tolerance:
            raise unsupported(config, "over paged attention its logits are not its own")


def _load_modules(loader: LayerLoader) -> Any:
    folder, config = loader.checkpoint.folder, loader.checkpoint.config
    theirs = seq2seq_class(config, loader.quantization)
    has_tokenizer = (folder / "tokenizer_config.json").exists()
    if has_tokenizer and "tokenizer.json" not in export_tokenizer(folder):
        raise unsupported(config, "its tokenizer has no form as a tokenizer.json")
    modules, report = theirs.from_pretrained(
        folder,
        dtype=loader.kernels.dtype,
        use_safetensors=True,
        ignore_mismatched_sizes=True,  # reported below, by name
        output_loading_info=True,
    )
    if missing := report["missing_keys"]:
        raise unsupported(config, f"the checkpoint is missing the tensor {min(missing)}")
    if mismatched := report["mismatched_keys"]:
        raise unsupported(config, f"the shape of {min(mismatched)[0]} is not the config's")
    return modules.to(loader.kernels.device).eval()


def _decoder_prefix(modules: Any) -> tuple[int, ...]:
    """The tokens with which transformers' `generate` starts every answer."""
    generation = modules.generation_config
    starts = generation.decoder_start_token_id, generation.bos_token_id
    if (start := next((id for id in starts if id is not None), None)) is None:
        raise unsupported(modules.config, "its configs have no decoder_start_token_id")
    forced = generation.forced_bos_token_id
    return (start,) if forced is None else (start, forced)
