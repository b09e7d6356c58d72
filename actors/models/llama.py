"""The Llama family's forward pass, written over the kernel interface."""

from collections.abc import Sequence
from typing import Any, Generic

import numpy as np
import torch
from numpy.typing import NDArray

from actors.adapters.lora import Lora
from actors.kernels.interface import (
    Array,
    ForwardBatch,
    Fused,
    Kernels,
    Layer,
    Stacking,
    Step,
    Weight,
)
from actors.models.checkpoint import Checkpoint
from actors.models.interface import AttentionShape
from actors.models.rope import SCALINGS, Rope
from actors.models.support import layer_window

FAMILY = ("llama", "mistral", "qwen2", "qwen3")


def in_family(config: Any) -> bool:
    return (
        config.model_type in FAMILY
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in SCALINGS
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
    )


class Llama(Generic[Array, Weight, Step]):
    """Implements `Model`.

    A forward pass is `embed`, then `queries` and `attend` for each layer, and then `logits`. These
    are public so that graphs can capture them, together or apart.
    """

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels[Array, Weight, Step]) -> None:
        config = checkpoint.config
        heads, hidden = config.num_attention_heads, config.hidden_size
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        self.shape = AttentionShape(
            config.num_hidden_layers, heads, config.num_key_value_heads, head_dim
        )
        self.kernels = kernels
        self.linears: dict[str, tuple[int, int]] = {}
        self._eps = float(config.rms_norm_eps)
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = hidden
        self.rope = Rope(config, head_dim, kernels.device)
        # The largest matrices go first, while there is little else in memory beside their copies.
        self._embedding, self._head = self._load_vocabulary(checkpoint)
        self._layers = [self._load_layer(checkpoint, index) for index in range(self.shape.layers)]
        self._final_gain = self._gain(checkpoint.read("model.norm.weight", hidden))
        self._stack = None
        if isinstance(kernels, Stacking):
            self._stack = kernels.stack(self._layers, head_dim**-0.5, self._eps)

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
        kernels = self.kernels
        return kernels.embed(self._embedding, step), kernels.array(self.rope.rotation(positions))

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
        qkv = self._project(x, layer.qkv, lora)
        if layer.head_gains is not None:
            kernels.norm_heads(qkv, layer.head_gains, self._eps)
        return kernels.rope_store(qkv, rotation, pages, step)

    def attend(self, index: int, queries: Array, pages: Array, step: Step) -> Array:
        scale, window = self.shape.head_dim**-0.5, self._layers[index].window
        return self.kernels.attend(queries, pages, step, scale, window)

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
        return kernels.tensor(kernels.linear(x, self._head))

    def _feed_forward(
        self, layer: Layer[Array, Weight], residual: Array, x: Array, lora: Lora | None
    ) -> Array:
        """The rest of a layer, from its attention's result."""
        kernels = self.kernels
        x = kernels.add_norm(residual, self._project(x, layer.out, lora), layer.mlp_gain, self._eps)
        x = kernels.swiglu(self._project(x, layer.gate_up, lora))
        return self._project(x, layer.down, lora)

    def _project(self, x: Array, fused: Fused[Weight], lora: Lora | None) -> Array:
        y = self.kernels.linear(x, fused.weight)
        if lora:
            lora.add(self.kernels.tensor(x), self.kernels.tensor(y), fused.columns)
        return y

    def _gain(self, tensor: torch.Tensor) -> Array:
        return self.kernels.array(tensor.to(self.kernels.dtype))

    def _load_vocabulary(self, checkpoint: Checkpoint) -> tuple[Weight, Weight]:
        """The embedding and the output head, which share their memory when they are equal."""
        config, pack = checkpoint.config, self.kernels.pack
        size = config.vocab_size, config.hidden_size
        table = checkpoint.read("model.embed_tokens.weight", *size)
        embedding = pack(table)
        if config.tie_word_embeddings and "lm_head.weight" not in checkpoint:
            return embedding, embedding
        head = checkpoint.read("lm_head.weight", *size)
        return embedding, embedding if head.equal(table) else pack(head)

    def _load_layer(self, checkpoint: Checkpoint, index: int) -> Layer[Array, Weight]:
        config, (_, heads, kv_heads, head_dim) = checkpoint.config, self.shape
        hidden, wide = config.hidden_size, config.intermediate_size
        q, kv = heads * head_dim, kv_heads * head_dim
        family = config.model_type
        out_bias = family in ("llama", "qwen3") and config.attention_bias
        qkv_bias = out_bias or family == "qwen2"
        mlp_bias = family == "llama" and config.mlp_bias

        def read(name: str, *shape: int) -> torch.Tensor:
            return checkpoint.read(f"model.layers.{index}.{name}", *shape)

        def fuse(module: str, inputs: int, biased: bool, **parts: int) -> Fused[Weight]:
            widths = {f"{module}.{part}_proj": width for part, width in parts.items()}
            matrix = torch.cat([read(f"{name}.weight", n, inputs) for name, n in widths.items()])
            biases = [read(f"{name}.bias", n) for name, n in widths.items() if biased]
            columns, start = {}, 0
            for name, width in widths.items():
                self.linears[f"model.layers.{index}.{name}"] = width, inputs
                columns[f"model.layers.{index}.{name}"] = slice(start, start := start + width)
            return Fused(self.kernels.pack(matrix, torch.cat(biases) if biased else None), columns)

        head_gains = None
        if family == "qwen3":
            q_gain, k_gain = (read(f"self_attn.{part}_norm.weight", head_dim) for part in "qk")
            head_gains = self._gain(torch.stack([q_gain] * heads + [k_gain] * kv_heads))
        return Layer(
            attention_gain=self._gain(read("input_layernorm.weight", hidden)),
            qkv=fuse("self_attn", hidden, qkv_bias, q=q, k=kv, v=kv),
            head_gains=head_gains,
            window=layer_window(config, index),
            out=fuse("self_attn", q, out_bias, o=hidden),
            mlp_gain=self._gain(read("post_attention_layernorm.weight", hidden)),
            gate_up=fuse("mlp", hidden, mlp_bias, gate=wide, up=wide),
            down=fuse("mlp", wide, mlp_bias, down=hidden),
        )
