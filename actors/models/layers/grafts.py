"""Puts our layers in the place of transformers' own, before it has read any of their weights."""

import re
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from actors.adapters.lora import Lora
from actors.config import UnsupportedModelError
from actors.models.layers.loader import LayerLoader
from actors.models.quantization import is_quantized, is_stored
from actors.models.quantization.parts import Part
from actors.models.support import head_counts, is_hybrid, unsupported

_GATHERED, _SCATTERED = (
    ("colwise_gather_output", "colwise_rep"),
    ("rowwise_split_input", "rowwise_rep"),
)
_BY_HEADS = "q_proj", "q_b_proj", "kv_b_proj", "o_proj", "k_proj", "v_proj"
# Transformers doesn't split attention that has sinks. `split_sinks` makes it possible.
_WITH_SINKS = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "colwise") | {"o_proj": "rowwise"}


class GraftedLinear(nn.Module):
    def __init__(self, loader: LayerLoader, part: Part, biased: bool, style: str) -> None:
        super().__init__()
        self.part, self._loader, self._biased, self.style = part, loader, biased, style
        self.lora: Lora | None = None

    def load(self) -> None:
        self._linear = self._loader.linear(self.part, biased=self._biased)

    def forward(self, x: Tensor) -> Tensor:
        kernels, columns, rows = self._loader.kernels, self.part.columns, x.reshape(-1, x.shape[-1])
        if self.style in _SCATTERED:
            rows = rows[:, columns.start : columns.stop]
        if not len(rows):  # A head may be asked for none.
            return x.new_empty(*x.shape[:-1], self.part.shape[0])
        y = kernels.tensor(self._linear(kernels.array(rows.to(kernels.dtype)), self.lora))
        if self.style in _GATHERED:
            y = self._loader.shard.gather(y, self.part.shape[0])
        return y.view(*x.shape[:-1], -1)


class GraftedExperts(nn.Module):
    """The model's own router, shared experts and activation stay as they are."""

    def __init__(self, loader: LayerLoader, block: str, theirs: Any) -> None:
        super().__init__()
        self._flags = {"transposed": True}
        if hasattr(theirs, "has_gate"):
            self._flags = {"transposed": theirs.is_transposed, "biased": theirs.has_bias}
            self._flags |= {"gated": theirs.has_gate, "interleaved": not theirs.is_concatenated}
            self._gate = theirs._apply_gate if theirs.has_gate else theirs.act_fn
        else:
            self._gate = partial(_gated, theirs.act_fn)
        count, *sizes = theirs.down_proj.shape
        hidden, wide = sizes[::-1] if self._flags["transposed"] else sizes
        self._loader, self._block, self._shape = loader, block, (count, hidden, wide)

    def load(self) -> None:
        kernels = self._loader.kernels

        def activation(gate_up: Any) -> Any:
            return kernels.array(self._gate(kernels.tensor(gate_up)))

        self._experts = self._loader.experts(self._block, self._shape, activation, **self._flags)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self._experts(hidden_states, top_k_index, top_k_weights)


def _gated(activation: Any, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return up * torch.as_tensor(activation(gate))


def _route_scaled_inputs(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 weighs an expert's input, and its own code runs every expert on every row."""
    x = hidden_states.flatten(0, -2)
    scores, logits = block.router(x)
    chosen = logits.topk(block.top_k).indices
    inputs = (x[:, None] * scores.gather(1, chosen)[..., None]).flatten(0, 1)
    routed = block.experts(inputs, chosen.reshape(-1, 1), x.new_ones(len(inputs), 1))
    return block.shared_expert(x) + routed.unflatten(0, chosen.shape).sum(1), logits


def grafted(theirs: Any, loader: LayerLoader) -> Any:
    """A subclass of `theirs` with the same name, by which transformers looks up its rules."""

    def build(self: Any, *args: Any, **options: Any) -> None:
        theirs.__init__(self, *args, **options)
        _graft(self, loader)
        kinds = GraftedLinear, GraftedExperts
        ours = [name for name, module in self.named_modules() if isinstance(module, kinds)]
        unread = {rf"^{re.escape(name)}\." for name in ours}
        self._keys_to_ignore_on_load_unexpected = unread.union(
            self._keys_to_ignore_on_load_unexpected or ()
        )

    return type(theirs.__name__, (theirs,), {"__init__": build, "__module__": theirs.__module__})


def split_styles(model: Any) -> dict[str, str]:
    """How each projection is split, by transformers' plan. The others are whole on every rank."""
    config = model.config.get_text_config()
    if not (plan := config.base_model_tp_plan or {}) and not is_hybrid(config):
        raise unsupported(model.config, "transformers has no plan to split it for tensor_parallel")
    styles, text = {}, set(model.get_decoder().modules())  # and no vision tower's
    for name, module in model.named_modules():
        if type(module) is not nn.Linear or module not in text:
            continue
        owner, _, kind = name.rpartition(".")
        parent = model.get_submodule(owner)
        style = next((how for which, how in plan.items() if fnmatchcase(name, f"*.{which}")), "")
        if hasattr(parent, "sinks") and dict(parent.named_children()).keys() == _WITH_SINKS.keys():
            style = _WITH_SINKS[kind]
        # Every rank keeps all of a recurrent state, and of a latent.
        if style and style != "mla_kv_a_proj" and not hasattr(parent, "conv1d"):
            if style not in ("colwise", "rowwise", *_GATHERED, *_SCATTERED):
                cause = f"{name} is split as {style}, which tensor_parallel can't do"
                raise unsupported(model.config, cause)
            styles[name] = style
    return styles


def split_sinks(model: Any, loader: LayerLoader) -> None:
    """Once the weights are loaded, leave each attention the sinks of its own heads."""
    for module in model.modules():
        queries = getattr(module, "q_proj", None)
        if isinstance(queries, GraftedLinear) and getattr(module, "sinks", None) is not None:
            own = loader.shard.heads(len(module.sinks))
            if queries.style == "colwise":
                module.sinks.data = module.sinks.data[own.start : own.stop].clone()


def experts_of(model: Any) -> dict[str, Any]:
    """The modules that `GraftedExperts` can stand for."""
    return {
        name: module
        for name, module in model.named_modules()
        if _is_experts(module) or type(module).__name__ == "Llama4TextExperts"
    }


def can_shrink(name: str, linear: Any) -> bool:
    """Whether quantizers take it: it is in a layer, and doesn't route."""
    in_a_layer = any(map(str.isdigit, name.split("."))) and linear.out_features > 1
    return in_a_layer and not name.endswith((".gate", "router", "router.layer"))


def _graft(model: Any, loader: LayerLoader) -> None:
    """A float projection that isn't split is left alone, since a model may read its weight."""
    styles = split_styles(model) if loader.shard.size > 1 else {}
    shrinking = set(model.get_decoder().modules() if loader.quantization else ())
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            style, shrinks = styles.get(name, ""), module in shrinking and can_shrink(name, module)
            if style or shrinks or is_quantized(loader.checkpoint, name):
                model.set_submodule(name, _linear(model, loader, name, module, style))
    for name, module in experts_of(model).items():
        if block := _block(loader, name):
            model.set_submodule(name, GraftedExperts(loader, block, module))
            if not _is_experts(module):
                parent = model.get_submodule(name.removesuffix(".experts"))
                parent.forward = partial(_route_scaled_inputs, parent)
        elif loader.quantization or loader.checkpoint.quantization:
            raise UnsupportedModelError(f"{name} is stored in a way that can't be read quantized")


def _linear(model: Any, loader: LayerLoader, name: str, theirs: Any, style: str) -> GraftedLinear:
    if not is_stored(loader.checkpoint, name):
        raise UnsupportedModelError(f"to be split or quantized, {name} must be stored by that name")
    shape, shard = (theirs.out_features, theirs.in_features), loader.shard
    count = shape[style.startswith("row")]
    own, (owner, _, kind) = shard.features(count), name.rpartition(".")
    parent = model.get_submodule(owner)
    by_heads = kind in _BY_HEADS or (kind == "out_proj" and hasattr(parent, "q_proj"))
    if by_heads and style in ("colwise", "rowwise"):
        heads, kv_heads = head_counts(loader.checkpoint.config, getattr(parent, "layer_idx", None))
        units = kv_heads if kind in ("k_proj", "v_proj") else heads
        own = shard.heads(units, count // units)
        # A layer that reads another's KV has no keys of its own.
        if kind == "k_proj" or (kind == "q_proj" and not hasattr(parent, "k_proj")):
            parent.num_key_value_groups = len(shard.heads(heads)) // len(shard.heads(kv_heads))
    rows, columns = (own if style.startswith(way) else None for way in ("col", "row"))
    part = loader.part(name, *shape, rows, columns)
    return GraftedLinear(loader, part, theirs.bias is not None, style)


def _is_experts(module: Any) -> bool:
    """Those that follow transformers' common interface, and have nothing beyond it."""
    if not hasattr(module, "has_gate"):
        return False
    names = ("gate_up_proj",) if module.has_gate else ("up_proj", "act_fn")
    usual = all(hasattr(module, name) for name in names)
    return usual and not getattr(module, "has_post_expert_norm", False)


def _block(loader: LayerLoader, experts: str) -> str | None:
    own = experts.removesuffix(".experts")
    return next(filter(loader.has_experts, (own, own.replace(".mlp", ".block_sparse_moe"))), None)
