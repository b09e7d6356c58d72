"""Other decoders: transformers' own modules, with their attention reading our pages."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from actors.adapters.lora import Lora
from actors.config import UnsupportedModelError
from actors.kernels.check import relative_error
from actors.kernels.interface import Chunk, ForwardBatch
from actors.kernels.transfer import send
from actors.models.hooks import attending, model_class, run, take_over_attention
from actors.models.interface import AttentionShape, LayerCache
from actors.models.layers.grafts import GraftedExperts, GraftedLinear, grafted, split_sinks
from actors.models.layers.loader import LayerLoader
from actors.models.layout import Layout
from actors.models.quantization.parts import Part
from actors.models.recurrent import Recurrence
from actors.models.support import (
    all_head_counts,
    context_length,
    fix_longrope,
    layer_windows,
    unsupported,
)
from actors.protocol import SamplingParams

PROBE_TOKENS = 8
MOST_CHECKED_WINDOW = 128  # The check at the start goes past windows up to this size.


class ModuleModel:
    """Implements `Model`. The modules see a packed batch as one sequence with given positions."""

    rope, vision = None, ""
    decoder_prefix: tuple[int, ...] = ()

    def __init__(self, loader: LayerLoader) -> None:
        self._config, self._kernels = loader.checkpoint.config, loader.kernels
        self._lora: Lora | None = None
        self._headless = False  # until its logits have been checked
        try:
            theirs, given = self._model_class(loader.checkpoint.folder)
            # What changes its KV, though the checkpoint and the KV's type are the same.
            self.identity = fix_longrope(given.get_text_config(), loader.max_model_len)
            self._modules = _load_modules(loader, theirs, given)
            self._switch_attention(loader)
            self._headless = loader.headless
        except UnsupportedModelError:
            raise
        except Exception as error:  # hundreds of architectures, each failing in its own way
            raise unsupported(self._config, f"a trial run raised {error!r}") from error

    def forward(
        self, batch: ForwardBatch, pages: Sequence[Any], lora: Lora | None = None
    ) -> Tensor:
        kernels, layers, batches = self._kernels, iter(self._layers), self._layer_batches(batch)
        steps = {key: kernels.prepare(each) for key, each in {id(b): b for b in batches}.items()}
        arrays = batch.tokens, batch.positions, batch.outputs
        tokens, positions, outputs = (send(torch.from_numpy(a), kernels.device) for a in arrays)

        def attend(
            module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
        ) -> Tensor:
            """From `[1, heads, rows, head_dim]` to `[1, rows, heads, head_dim]`."""
            layer = next(layers)
            if layer.temperature:
                query = (query * layer.temperature(positions)[:, None]).to(query.dtype)
            q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
            step = steps[id(batches[layer.index])]
            return layer.attend(kernels, (q, k, v), pages[layer.index], step)[None].contiguous()

        with attending(attend), self._recurrence.stepping(batch, lora) as self._lora:
            for each in self._grafts:
                each.lora = self._lora if each.part.name in self.linears else None
            return self._logits(batch, batch.feed(tokens), positions, outputs)

    def _model_class(self, folder: Path) -> tuple[Any, Any]:
        """Transformers' class, and the config to build it from."""
        return model_class(folder)

    def _layer_batches(self, batch: ForwardBatch) -> Sequence[ForwardBatch]:
        """What the layers that use each of the `caches` see. Each object is prepared once."""
        return batch.layers or [batch] * len(self.caches)

    def _logits(
        self, batch: ForwardBatch, tokens: Tensor, positions: Tensor, outputs: Tensor
    ) -> Tensor:
        """Call the modules, with the batch's arrays on the device."""
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        if self._headless:
            hidden: Tensor = self._modules.base_model(**inputs, use_cache=False)[0]
            return hidden[0, outputs]
        return run(self._modules, outputs, **inputs)

    def _open_to_adapters(self, loader: LayerLoader) -> dict[str, Part]:
        def adapt(name: str, _: Any, inputs: tuple[Tensor, ...], result: Tensor) -> None:
            if self._lora:
                x, y = inputs[0].flatten(0, -2), result.view(-1, result.shape[-1])
                self._lora.add(x, y, {name: slice(None)})

        linears, head = {}, self._modules.get_output_embeddings()
        for name, module in self._modules.named_modules():
            # The head and an expert see only some rows, so which adapter each has isn't known.
            if module is head or "experts" in name:
                continue
            if isinstance(module, GraftedLinear):
                linears[name] = module.part
            elif type(module) in (nn.Linear, Conv1D):
                matrix = module.weight.T if isinstance(module, Conv1D) else module.weight
                linears[name] = loader.part(name, *matrix.shape)
                module.register_forward_hook(partial(adapt, name))
        return linears

    @torch.inference_mode()
    def _switch_attention(self, loader: LayerLoader) -> None:
        config, kernels = self._config, self._kernels
        short = (n for n in layer_windows(config) if n and n <= MOST_CHECKED_WINDOW)
        length = PROBE_TOKENS + max(short, default=0)
        length = min(length, context_length(config) or length)
        tokens = torch.arange(3, 3 + length, device=kernels.device) % config.vocab_size
        expected = self._modules(input_ids=tokens[None], use_cache=False).logits[0, -1]
        self._recurrence = Recurrence(self._modules)
        self._layers = take_over_attention(self._modules, tokens[:PROBE_TOKENS])
        for layer in self._layers:
            layer.load(kernels)
        self.caches: Sequence[LayerCache] = [each.cache for each in self._layers if each.stores]
        self.state_bytes: Sequence[int] = self._recurrence.state_bytes
        heads = max(layer.heads for layer in self._layers)
        self.shape = AttentionShape(
            len(self.caches), heads, *max(self.caches, key=itemgetter(1))[:2]
        )
        self.kv_heads = range(self.shape.kv_heads), self.shape.kv_heads
        if loader.shard.size > 1 and heads < max(counts := all_head_counts(config))[0]:
            count = max(kv_heads for _, kv_heads in counts)
            self.kv_heads = loader.shard.heads(count), count
        self._grafts = [m for m in self._modules.modules() if isinstance(m, GraftedLinear)]
        self.linears = self._open_to_adapters(loader)
        self._check(tokens.tolist(), expected)

    def _check(self, tokens: list[int], expected: Tensor) -> None:
        """Catch state or positions kept outside attention, which packing would silently corrupt."""
        kernels, length = self._kernels, len(tokens)
        layout = Layout(self, PROBE_TOKENS, kernels.dtype)
        blocks = [*range(-(-length // PROBE_TOKENS))]
        pages = layout.trial_pages(len(blocks), kernels.device)
        for start, stop in (0, length - 1), (length - 1, length):
            chunk = layout.furnish(
                Chunk("check", tokens, length, start, stop, blocks, SamplingParams())
            )
            layout.complete(batch := ForwardBatch.pack([chunk], PROBE_TOKENS), pages)
            logits = self.forward(batch, layout.arrays(pages, kernels))
        tolerance = 1e-4 if kernels.precision == torch.float32 else 0.25
        if not relative_error(logits[0], expected) <= tolerance:
            raise unsupported(self._config, "over paged attention its logits are not its own")


def _load_modules(loader: LayerLoader, theirs: Any, given: Any) -> Any:
    checkpoint, kernels, config = loader.checkpoint, loader.kernels, loader.checkpoint.config
    loaded = grafted(theirs, loader).from_pretrained(
        checkpoint.folder,
        config=given,
        dtype=kernels.dtype,
        attn_implementation="eager",
        use_safetensors=True,
        ignore_mismatched_sizes=True,  # reported below, by name
        output_loading_info=True,
    )
    modules, report = loaded
    if missing := set(report["missing_keys"]) - ({"lm_head.weight"} if loader.headless else set()):
        raise unsupported(config, f"the checkpoint is missing the tensor {min(missing)}")
    if mismatched := report["mismatched_keys"]:
        raise unsupported(config, f"the shape of {min(mismatched)[0]} is not the config's")
    if unread := [key for key in report["unexpected_keys"] if ".weight_scale" in key]:
        raise unsupported(config, f"{min(unread)} is the scale of a layer that can't be quantized")
    for module in modules.modules():
        if isinstance(module, GraftedLinear | GraftedExperts):
            module.load()
    split_sinks(modules, loader)
    return modules.to(kernels.device).eval()
