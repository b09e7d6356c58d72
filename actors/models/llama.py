"""The forward pass of the Llama family and its mixtures of experts, over the kernel interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from actors.adapters.lora import Lora
from actors.kernels.interface import Array, ForwardBatch, Kernels, Layer, Stacking, Step, Weight
from actors.models.interface import AttentionShape, LayerCache
from actors.models.layers.experts import MLP, FusedMoE
from actors.models.layers.linear import Linear
from actors.models.layers.loader import LayerLoader
from actors.models.layers.vocabulary import Vocabulary
from actors.models.quantization import is_stored
from actors.models.rope import Rope
from actors.models.support import layer_window

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    attention_gain: Any
    qkv: Linear
    head_gains: Any
    window: int | None
    out: Linear
    mlp_gain: Any
    mlp: MLP | FusedMoE

    def plain(self) -> Layer[Any, Any] | None:
        """If it is four products and nothing more."""
        if not isinstance(self.mlp, MLP):
            return None
        qkv, out, *mlp = (
            each.plain for each in (self.qkv, self.out, self.mlp.gate_up, self.mlp.down)
        )
        attention = self.attention_gain, qkv, self.head_gains, self.window, out
        return Layer(*attention, self.mlp_gain, *mlp) if all([qkv, out, *mlp]) else None


class Llama(Generic[Array, Weight, Step]):
    """Implements `Model`.

    A forward pass is `embed`, then `queries` and `attend` for each layer, and then `logits`. These
    are public so that graphs can capture them, together or apart.
    """

    identity: tuple[str, ...] = ()
    vision = ""
    decoder_prefix: tuple[int, ...] = ()

    def __init__(self, loader: LayerLoader) -> None:
        config, shard = loader.checkpoint.config, loader.shard
        heads, hidden = config.num_attention_heads, config.hidden_size
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        self.kv_heads = shard.heads(config.num_key_value_heads), config.num_key_value_heads
        self.shape = AttentionShape(
            config.num_hidden_layers, len(shard.heads(heads)), len(self.kv_heads[0]), head_dim
        )
        self.caches: Sequence[LayerCache] = [LayerCache(*self.shape[2:])] * self.shape.layers
        self.state_bytes: Sequence[int] = ()
        self.kernels: Kernels[Array, Weight, Step] = loader.kernels
        self.linears, self._eps = loader.adaptable, float(config.rms_norm_eps)
        self.vocab_size: int = hidden if loader.headless else config.vocab_size  # of `logits`
        self.hidden_size: int = hidden
        self.rope = Rope(config, head_dim, self.kernels.device)
        self._scale, self._embedded, self._added, self._divisor = head_dim**-0.5, 1.0, 1.0, 1.0
        if config.model_type.startswith("granite"):
            self._scale, self._embedded = (
                float(config.attention_multiplier),
                config.embedding_multiplier,
            )
            self._added = config.residual_multiplier
            self._divisor = 1.0 if loader.headless else config.logits_scaling
        # The largest matrices go first, while there is little else in memory beside their copies.
        self._vocabulary = Vocabulary(loader)
        self._layers = [self._load_layer(loader, index) for index in range(self.shape.layers)]
        self._final_gain = self._gain(loader.checkpoint.read("model.norm.weight", hidden))
        self._stack, plain = None, list(filter(None, (layer.plain() for layer in self._layers)))
        if (
            isinstance(self.kernels, Stacking)
            and len(plain) == len(self._layers)
            and self._added == 1
        ):
            self._stack = self.kernels.stack(plain, self._scale, self._eps)

    def forward(
        self, batch: ForwardBatch, pages: Sequence[Array], lora: Lora | None = None
    ) -> torch.Tensor:
        step = self.kernels.prepare(batch)
        return self.run(step, torch.from_numpy(batch.positions), pages, batch.outputs, lora)

    def run(
        self,
        step: Step,
        positions: torch.Tensor,
        pages: Sequence[Array],
        outputs: NDArray[np.int64] | None,
        lora: Lora | None,
    ) -> torch.Tensor:
        (residual, rotation), x = self.embed(step, positions), None
        if self._stack and not lora:
            x = self._stack(residual, rotation, pages, step)
        else:
            for index, kv in enumerate(pages):
                queries = self.queries(index, residual, x, rotation, kv, step, lora)
                x = self.attend(index, queries, kv, step)
        assert x is not None
        return self.logits(residual, x, outputs, lora)

    def embed(self, step: Step, positions: torch.Tensor) -> tuple[Array, Array]:
        """The residual stream, and the rotation."""
        residual = _times(self._vocabulary.embed(step), self._embedded)
        return residual, self.kernels.array(self.rope.rotation(positions))

    def queries(
        self,
        index: int,
        residual: Array,
        x: Array | None,
        rotation: Array,
        pages: Array,
        step: Step,
        lora: Lora | None,
    ) -> Array:
        """From `x`, the result of the attention before, up to layer `index`'s. Stores its KV."""
        kernels, layer = self.kernels, self._layers[index]
        if x is not None:
            x = self._feed_forward(self._layers[index - 1], residual, x, lora)
        x = kernels.add_norm(residual, x, layer.attention_gain, self._eps)
        qkv = layer.qkv(x, lora)
        if layer.head_gains is not None:
            kernels.norm_heads(qkv, layer.head_gains, self._eps)
        return kernels.rope_store(qkv, rotation, pages, step)

    def attend(self, index: int, queries: Array, pages: Array, step: Step) -> Array:
        return self.kernels.attend(queries, pages, step, self._scale, self._layers[index].window)

    def logits(
        self, residual: Array, x: Array, outputs: NDArray[np.int64] | None, lora: Lora | None
    ) -> torch.Tensor:
        """From the last attention's result: for the `outputs` rows, or if None for all."""
        kernels = self.kernels
        if outputs is not None:  # All KV is stored, so only the rows that sample still matter.
            if not len(outputs):
                return torch.empty(0, self.vocab_size, device=kernels.device)
            rows = kernels.tensor(kernels.array(torch.from_numpy(outputs)))
            x, residual = (kernels.array(kernels.tensor(a)[rows]) for a in (x, residual))
            lora = lora.only(outputs) if lora else None
        x = self._feed_forward(self._layers[-1], residual, x, lora)
        x = kernels.add_norm(residual, x, self._final_gain, self._eps)
        return _times(self._vocabulary.logits(x), 1 / self._divisor)

    def _feed_forward(
        self, layer: DecoderLayer, residual: Array, x: Array, lora: Lora | None
    ) -> Any:
        """The rest of a layer, from its attention's result."""
        x = _times(layer.out(x, lora), self._added)
        x = self.kernels.add_norm(residual, x, layer.mlp_gain, self._eps)
        return _times(layer.mlp(x, lora), self._added)

    def _gain(self, tensor: torch.Tensor) -> Array:
        return self.kernels.array(tensor.to(self.kernels.dtype))

    def _load_layer(self, loader: LayerLoader, index: int) -> DecoderLayer:
        config, layer, hidden = loader.checkpoint.config, f"model.layers.{index}", self.hidden_size
        family, (_, heads, kv_heads, head_dim) = config.model_type, self.shape
        out_bias = not family.startswith(("mi", "qwen2")) and config.attention_bias
        qkv_bias = out_bias or family == "qwen2" or (family == "qwen2_moe" and config.qkv_bias)

        def gain(name: str, size: int) -> torch.Tensor:
            return loader.checkpoint.read(f"{layer}.{name}.weight", size)

        def of_heads(name: str, count: int) -> Any:
            own = loader.shard.heads(count, head_dim)
            return loader.part(f"{layer}.self_attn.{name}_proj", count * head_dim, hidden, own)

        q, head_gains = of_heads("q", config.num_attention_heads), None
        k, v = (of_heads(name, config.num_key_value_heads) for name in "kv")
        out = loader.part(f"{layer}.self_attn.o_proj", hidden, q.shape[0], columns=q.rows)
        if family.startswith("qwen3"):
            q_gain, k_gain = (gain(f"self_attn.{part}_norm", head_dim) for part in "qk")
            head_gains = self._gain(torch.stack([q_gain] * heads + [k_gain] * kv_heads))
        return DecoderLayer(
            attention_gain=self._gain(gain("input_layernorm", hidden)),
            qkv=loader.linear(q, k, v, biased=qkv_bias),
            head_gains=head_gains,
            window=layer_window(config, index),
            out=loader.linear(out, biased=out_bias),
            mlp_gain=self._gain(gain("post_attention_layernorm", hidden)),
            mlp=_load_feed_forward(loader, index),
        )


def _times(array: T, factor: float) -> T:
    """In place."""
    if factor != 1:
        array *= factor  # type: ignore[operator, assignment]
    return array


def _load_feed_forward(loader: LayerLoader, index: int) -> MLP | FusedMoE:
    config, layer = loader.checkpoint.config, f"model.layers.{index}"
    family, hidden = config.model_type, config.hidden_size
    sparse = family in ("mixtral", "granitemoe")
    if family in ("qwen2_moe", "qwen3_moe"):
        sparse = (
            index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
        )
    if not sparse:
        biased = family in ("llama", "granite") and config.mlp_bias
        return _load_mlp(loader, f"{layer}.mlp", config.intermediate_size, biased)
    old = f"{layer}.block_sparse_moe"
    block, qwen = old if loader.has_experts(old) else f"{layer}.mlp", family.startswith("qwen")
    count = config.num_experts if qwen else config.num_local_experts
    routers = (f"{block}.{name}" for name in ("router.layer", "router"))
    router = next((name for name in routers if is_stored(loader.checkpoint, name)), f"{block}.gate")
    wide = config.moe_intermediate_size if qwen else config.intermediate_size
    shared = gate = None
    if family == "qwen2_moe":
        shared = _load_mlp(loader, f"{block}.shared_expert", config.shared_expert_intermediate_size)
        gate = loader.linear(loader.part(f"{block}.shared_expert_gate", 1, hidden), exact=True)
    return FusedMoE(
        loader.linear(loader.part(router, count, hidden), adaptable=False, exact=True),
        loader.experts(block, (count, hidden, wide)),
        config.num_experts_per_tok,
        config.norm_topk_prob if qwen else True,
        shared,
        gate,
    )


def _load_mlp(loader: LayerLoader, name: str, wide: int, biased: bool = False) -> MLP:
    hidden, own = loader.checkpoint.config.hidden_size, loader.shard.features(wide)
    ups = (loader.part(f"{name}.{each}_proj", wide, hidden, own) for each in ("gate", "up"))
    down = loader.part(f"{name}.down_proj", hidden, wide, columns=own)
    return MLP(loader.linear(*ups, biased=biased), loader.linear(down, biased=biased))
