"""Puts our layers in the place of transformers' own, before it has read any of their weights."""

import re
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from actors.adapters.lora import Lora
from actors.config import UnsupportedModelError
from actors.models.layers.loader import LayerLoader
from actors.models.quantization import is_quantized, is_stored
from actors.models.quantization.parts import Part
from actors.models.support import unsupported

_GATHERED, _SCATTERED = (
    ("colwise_gather_output", "colwise_rep"),
    ("rowwise_split_input", "rowwise_rep"),
)
_HEADS = {"q_proj": "num_attention_heads", "o_proj": "num_attention_heads"}
_HEADS |= dict.fromkeys(("k_proj", "v_proj"), "num_key_value_heads")


class GraftedLinear(nn.Module):
    def __init__(self, loader: LayerLoader, part: Part, biased: bool, style: str) -> None:
        super().__init__()
        self.part, self._loader, self._biased, self._style = part, loader, biased, style
        self.lora: Lora | None = None

    def load(self) -> None:
        self._linear = self._loader.linear(self.part, biased=self._biased)

    def forward(self, x: Tensor) -> Tensor:
        kernels, columns, rows = self._loader.kernels, self.part.columns, x.reshape(-1, x.shape[-1])
        if self._style in _SCATTERED:
            rows = rows[:, columns.start : columns.stop]
        if not len(rows):  # A head may be asked for none.
            return x.new_empty(*x.shape[:-1], self.part.shape[0])
        y = kernels.tensor(self._linear(kernels.array(rows.to(kernels.dtype)), self.lora))
        if self._style in _GATHERED:
            y = self._loader.shard.gather(y, self.part.shape[0])
        return y.view(*x.shape[:-1], -1)


class GraftedExperts(nn.Module):
    """The model's own router, shared experts and activation stay as they are."""

    def __init__(self, loader: LayerLoader, block: str, theirs: Any) -> None:
        super().__init__()
        count, *sizes = theirs.down_proj.shape
        hidden, wide = sizes[::-1] if theirs.is_transposed else sizes
        self._loader, self._block, self._shape = loader, block, (count, hidden, wide)
        self._gate, self._flags = theirs._apply_gate, {"biased": theirs.has_bias}
        self._flags |= {
            "transposed": theirs.is_transposed,
            "interleaved": not theirs.is_concatenated,
        }

    def load(self) -> None:
        kernels = self._loader.kernels

        def activation(gate_up: Any) -> Any:
            return kernels.array(self._gate(kernels.tensor(gate_up)))

        self._experts = self._loader.experts(self._block, self._shape, activation, **self._flags)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self._experts(hidden_states, top_k_index, top_k_weights)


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
    """How transformers' plan splits each projection that it names."""
    if not (plan := model.config.get_text_config().base_model_tp_plan):
        raise unsupported(model.config, "transformers has no plan to split it for tensor_parallel")
    styles, text = {}, set(model.get_decoder().modules())  # and no vision tower's
    for name, module in model.named_modules():
        style = next((how for which, how in plan.items() if fnmatchcase(name, f"*.{which}")), "")
        if style and type(module) is nn.Linear and module in text:
            if style not in ("colwise", "rowwise", *_GATHERED, *_SCATTERED):
                cause = f"{name} is split as {style}, which tensor_parallel can't do"
                raise unsupported(model.config, cause)
            styles[name] = style
    return styles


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
        elif _is_experts(module) and (block := _block(loader, name)):
            model.set_submodule(name, GraftedExperts(loader, block, module))
        elif _is_experts(module) and (loader.quantization or loader.checkpoint.quantization):
            raise UnsupportedModelError(f"{name} is stored in a way that can't be read quantized")


def _linear(model: Any, loader: LayerLoader, name: str, theirs: Any, style: str) -> GraftedLinear:
    if not is_stored(loader.checkpoint, name):
        raise UnsupportedModelError(f"to be split or quantized, {name} must be stored by that name")
    shape, shard, config = (
        (theirs.out_features, theirs.in_features),
        loader.shard,
        loader.checkpoint.config,
    )
    count = shape[style.startswith("row")]
    own, (parent, _, kind) = shard.features(count), name.rpartition(".")
    if kind in _HEADS and style in ("colwise", "rowwise"):
        heads = getattr(config, _HEADS[kind], None) or config.num_attention_heads
        own = shard.heads(heads, count // heads)
        if kind == "k_proj":
            group = len(shard.heads(config.num_attention_heads)) // len(shard.heads(heads))
            model.get_submodule(parent).num_key_value_groups = group
    rows, columns = (own if style.startswith(way) else None for way in ("col", "row"))
    part = loader.part(name, *shape, rows, columns)
    return GraftedLinear(loader, part, theirs.bias is not None, style)


def _is_experts(module: Any) -> bool:
    """Those that follow transformers' common interface, and have nothing beyond it."""
    gated = getattr(module, "has_gate", False) and hasattr(module, "gate_up_proj")
    return gated and not getattr(module, "has_post_expert_norm", False)


def _block(loader: LayerLoader, experts: str) -> str | None:
    own = experts.removesuffix(".experts")
    return next(filter(loader.has_experts, (own, own.replace(".mlp", ".block_sparse_moe"))), None)
