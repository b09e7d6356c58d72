"""Encoders: transformers' own modules, which see a step's inputs as one sequence."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForSequenceClassification
from transformers.modeling_outputs import BaseModelOutputWithPooling

from actors.adapters.lora import Lora
from actors.config import UnsupportedModelError
from actors.kernels.check import relative_error
from actors.kernels.interface import AnyKernels, Chunk, ForwardBatch
from actors.kernels.transfer import send
from actors.models.checkpoint import Checkpoint
from actors.models.hooks import IMPLEMENTATION, attend, attending
from actors.models.interface import AttentionShape, LayerCache
from actors.models.pooling.attention import Bias, PackedAttention
from actors.models.pooling.head import pool
from actors.models.pooling.recipe import Recipe
from actors.models.quantization.parts import Part
from actors.models.support import unsupported
from actors.protocol import SamplingParams

PROBE_TOKENS = 8


def encoder_class(recipe: Recipe) -> Any:
    return AutoModelForSequenceClassification if recipe.classifier else AutoModel


class Encoder:
    """Implements `Model`, with a row for each input in the place of logits. It keeps no KV."""

    rope, vision = None, ""
    identity: tuple[str, ...] = ()
    decoder_prefix: tuple[int, ...] = ()
    caches: Sequence[LayerCache] = (LayerCache(1, 16),)  # only so that a block has a size
    state_bytes: Sequence[int] = ()
    kv_heads = range(1), 1

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, kernels: AnyKernels) -> None:
        self._config = config = checkpoint.config
        self._kernels, self._modes = kernels, recipe.modes
        self.linears: Mapping[str, Part] = {}
        self.grouped = kernels.device.type != "cpu"
        # Called before each product. It may run other steps, which share nothing with this one.
        self.pause: Callable[[], None] = lambda: None
        heads = config.num_attention_heads
        self.shape = AttentionShape(1, heads, heads, config.hidden_size // heads)
        try:
            self._take_over(_load_modules(checkpoint, recipe, kernels), recipe)
        except UnsupportedModelError:
            raise
        except Exception as error:  # Each architecture fails in its own way.
            raise unsupported(config, f"a trial run raised {error!r}") from error

    def forward(
        self, batch: ForwardBatch, pages: Sequence[Any] = (), lora: Lora | None = None
    ) -> Tensor:
        starts, device, positions = batch.query_start_loc, self._kernels.device, batch.positions
        counts, inputs = np.diff(starts), {"input_ids": batch.tokens}
        if self._typed:
            seconds = [chunk.second_segment or chunk.stop for chunk in batch.chunks]
            inputs["token_type_ids"] = (positions >= np.repeat(seconds, counts)).astype(np.int64)
        if self._packs and self._padding is not None:  # Positions count on from it, and skip it.
            real = batch.tokens != self._padding
            before = np.repeat((real.cumsum() - real)[starts[:-1]], counts)
            positions = (real.cumsum() - before) * real + self._padding
        if self._packs:
            inputs["position_ids"] = positions
        given = {name: send(torch.from_numpy(each[None]), device) for name, each in inputs.items()}
        if self._packs:
            with attending(PackedAttention(starts, device, self.grouped)):
                hidden = self._body(**given)[0][0]
        else:
            each = ({name: x[:, a:b] for name, x in given.items()} for a, b in pairwise(starts))
            hidden = torch.cat([self._body(**own)[0][0] for own in each])
        pooled = pool(hidden, starts, self._modes)
        if not self._classifier:
            return pooled
        states = pooled.to(hidden.dtype)[:, None]
        seen = torch.ones(len(states), 1, dtype=torch.int64, device=device)
        logits: Tensor = self._classifier(inputs_embeds=states, attention_mask=seen).logits
        return logits.float()

    @torch.inference_mode()
    def _take_over(self, modules: Any, recipe: Recipe) -> None:
        """Then check for state or positions kept outside attention, which packing would corrupt."""
        config, kernels, self._body = self._config, self._kernels, modules.base_model
        table = getattr(getattr(self._body, "embeddings", None), "position_embeddings", None)
        self._padding: int | None = getattr(table, "padding_idx", None)
        self.longest = config.max_position_embeddings - (
            0 if self._padding is None else self._padding + 1
        )
        takes = inspect.signature(self._body.forward).parameters
        self._typed = "token_type_ids" in takes and getattr(config, "type_vocab_size", 0) > 1
        past_windows = PROBE_TOKENS + 2 * min(getattr(config, "sliding_window", None) or 0, 512)
        probes = [self._probe(min(n, self.longest)) for n in (PROBE_TOKENS - 3, past_windows)]
        expected = torch.cat([self._alone(modules, each, recipe) for each in probes])

        self._classifier = modules if recipe.classifier else None
        pooler, self._body.pooler = getattr(self._body, "pooler", None), None
        self._packs = self._switch_attention()
        if recipe.classifier:
            setattr(modules, modules.base_model_prefix, _Pooled(pooler))
        for parent in [*self._body.modules()]:
            for name, child in [*parent.named_children()]:
                if type(child) is nn.Linear:
                    setattr(parent, name, _Linear(child, kernels, lambda: self.pause()))
        tolerance = 1e-3 if kernels.precision == torch.float32 else 0.25
        found = self.forward(ForwardBatch.of_inputs(probes))
        if not relative_error(found, expected) <= tolerance:
            raise unsupported(config, "when inputs are packed, its results are not its own")

    def _switch_attention(self) -> bool:
        """Whether it could. If not, the inputs of a step go through the modules one by one."""
        body = self._body
        if body._can_set_attn_implementation() and body._supports_attention_backend:
            body.set_attn_implementation(IMPLEMENTATION)
            return True
        layers = [each for each in body.modules() if all(hasattr(each, name) for name in "qkvo")]
        if not layers or not hasattr(getattr(body, "encoder", None), "compute_position_bias"):
            return False
        # As in MPNet, whose layers share a bias that depends only on the distance.
        whole = body.encoder.compute_position_bias(
            torch.empty(1, self.longest, device=self._kernels.device)
        )
        body.encoder.compute_position_bias = lambda *_, **__: None
        for layer in layers:
            layer.forward = partial(_biased_attention, layer, lambda n: whole[:, :, :n, :n])
        return True

    def _probe(self, length: int) -> Chunk:
        tokens = (np.arange(3, 3 + length) % self._config.vocab_size).tolist()
        chunk = Chunk("check", tokens, length, 0, length, (), SamplingParams())
        chunk.second_segment = 2
        return chunk

    def _alone(self, modules: Any, probe: Chunk, recipe: Recipe) -> Tensor:
        tokens = torch.tensor([probe.tokens], device=self._kernels.device)
        types = torch.arange(probe.stop, device=tokens.device)[None] >= probe.second_segment
        result = modules(
            input_ids=tokens, **{"token_type_ids": types.long()} if self._typed else {}
        )
        if recipe.classifier:
            return torch.as_tensor(result.logits).float()
        return pool(result[0][0], np.array([0, probe.stop]), self._modes)


class _Linear(nn.Module):
    def __init__(self, theirs: nn.Linear, kernels: AnyKernels, pause: Callable[[], None]) -> None:
        super().__init__()
        bias = None if theirs.bias is None else theirs.bias.detach().cpu()
        self._weight = kernels.pack(theirs.weight.detach().cpu(), bias)
        self._kernels, self._pause = kernels, pause

    def forward(self, x: Tensor) -> Tensor:
        self._pause()
        kernels = self._kernels
        y = kernels.linear(kernels.array(x.reshape(-1, x.shape[-1])), self._weight)
        return kernels.tensor(y).view(*x.shape[:-1], -1)


class _Pooled(nn.Module):
    """In the place of a classifier's body, so that its own head takes each input's pooled state."""

    def __init__(self, pooler: nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *_: Any, inputs_embeds: Any, **__: Any) -> BaseModelOutputWithPooling:
        pooled = self.pooler(inputs_embeds) if self.pooler else None
        return BaseModelOutputWithPooling(last_hidden_state=inputs_embeds, pooler_output=pooled)


def _biased_attention(layer: Any, bias: Bias, x: Tensor, *_: Any, **__: Any) -> tuple[Tensor]:
    heads = layer.num_attention_heads, -1
    q, k, v = (each(x).unflatten(2, heads).transpose(1, 2) for each in (layer.q, layer.k, layer.v))
    return (layer.o(attend(layer, q, k, v, bias=bias).flatten(2)),)


def _load_modules(checkpoint: Checkpoint, recipe: Recipe, kernels: AnyKernels) -> Any:
    modules, report = encoder_class(recipe).from_pretrained(
        checkpoint.folder,
        dtype=kernels.dtype,
        use_safetensors=True,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,  # reported below, by name
        output_loading_info=True,
    )
    needed = (key for key in report["missing_keys"] if not key.startswith("pooler."))
    if missing := min(needed, default=None):
        raise unsupported(checkpoint.config, f"the checkpoint is missing the tensor {missing}")
    if mismatched := report["mismatched_keys"]:
        cause = f"the shape of {min(mismatched)[0]} is not the config's"
        raise unsupported(checkpoint.config, cause)
    return modules.to(kernels.device).eval()
