"""One of transformers' recurrent modules, run from a state that we keep."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from actors.config import UnsupportedModelError
from actors.models.recurrent.mamba2 import our_scan
from actors.models.support import unsupported

CACHE_NAMES = {"cache", "cache_params", "past_key_values"}  # by version and by family
LAYER_TYPES = {"linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding"}
UNKNOWN = "is of a kind that isn't supported"
MOST_STATES = 4  # of each kind, in a layer of transformers' cache


class State(NamedTuple):
    """It is stored in float32, so its size doesn't depend on the type that the model runs in."""

    kind: str  # `conv` or `recurrent`
    number: int  # among those of its kind
    shape: tuple[int, ...]
    dtype: torch.dtype  # that the module computes it in

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * torch.float32.itemsize


def is_mixer(module: nn.Module) -> bool:
    """Whether it convolves along the sequence, and remembers something between calls."""
    convolves = any(isinstance(child, nn.Conv1d) for child in module.children())
    return convolves and bool(_parameters(module).keys() & {*CACHE_NAMES, "use_cache"})


def find_mixers(decoder: nn.Module, config: Any) -> list[nn.Module]:
    """A layer that the config calls recurrent must have one, or its state would be lost."""
    mixers = [*filter(is_mixer, decoder.modules())]
    found = {getattr(module, "layer_idx", None) for module in mixers}
    for layer, kind in enumerate(getattr(config, "layer_types", None) or ()):
        if kind in LAYER_TYPES and not found & {layer, None}:  # `Mixer` refuses one with none
            own = [each for each in decoder.modules() if getattr(each, "layer_idx", None) == layer]
            name = type(own[-1]).__name__ if own else layer
            raise unsupported(config, f"its recurrent layer {name} {UNKNOWN}")
    return mixers


class Mixer:
    """Raises `UnsupportedModelError` unless the module needs only its input and a cache."""

    def __init__(self, module: Any, config: Any, dtype: torch.dtype) -> None:
        self._module, self._config, self.theirs = module, config, module.forward
        _, *others = _parameters(module).values()
        names = [each.name for each in others if each.name in CACHE_NAMES]
        if not names:
            raise self._refusal("keeps its state to itself")
        self._keyword = names[0]
        for each in others:
            named = each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if named and each.default is each.empty and each.name != self._keyword:
                raise self._refusal(f"needs {each.name}")
        device = next(module.parameters()).device
        with torch.inference_mode(False):
            ramp = torch.linspace(-1, 1, 2 * config.hidden_size, device=device)
            self._sample = ramp.view(1, 2, -1).to(dtype)
        try:
            self._probe(self._sample)
        except UnsupportedModelError:
            raise
        except Exception as error:  # a kind that we don't know may fail in any way
            raise self._refusal(f"raised {error!r} in a trial run") from error

    def __call__(self, hidden: Tensor, states: Sequence[Tensor]) -> Tensor:
        """Mix `[requests, tokens, hidden]`. Each state, `[requests, *shape]`, advances in place."""
        layer: Any = LinearAttentionLayer(number_of_states=MOST_STATES)
        layer.has_previous_state = dict.fromkeys(range(MOST_STATES), True)
        for (kind, number, shape, dtype), state in zip(self.states, states, strict=True):
            getattr(layer, f"{kind}_states")[number] = state.to(dtype)
            getattr(layer, f"is_{kind}_states_initialized")[number] = True
            if kind == "conv":
                layer.conv_kernel_size[number] = shape[-1]
        mixed = self._run(hidden, layer)
        for (kind, number, *_), state in zip(self.states, states, strict=True):
            state.copy_(getattr(layer, f"{kind}_states")[number])
        return mixed

    def check_resuming(self) -> None:
        """Some of transformers' scans start from zero whenever they are given several tokens."""
        meta = self._sample.is_meta  # Without values, only autograd shows what reaches the result.
        self._module.requires_grad_(False)

        def with_ones_in(which: State | None) -> Tensor:
            states = [self._sample.new_zeros(1, *each.shape).float() for each in self.states]
            if which:
                one = states[0].new_ones((), requires_grad=meta)
                states[self.states.index(which)] += one
            return self(self._sample, states)

        with torch.inference_mode(not meta):
            fresh = with_ones_in(None)
            for mixed in map(with_ones_in, self.states):
                if not mixed.requires_grad if meta else torch.equal(mixed, fresh):
                    raise self._refusal("can't continue from its state with several tokens")

    def _run(self, hidden: Tensor, layer: Any) -> Tensor:
        cache = Cache(layers=[layer] * (self._module.layer_idx + 1))
        with our_scan(self._module):
            mixed: Tensor = self.theirs(hidden, **{self._keyword: cache})
        return mixed

    @torch.inference_mode()
    def _probe(self, hidden: Tensor) -> None:
        """Watch what it leaves in a cache, since configs have no common names for the sizes."""
        layer = LinearAttentionLayer(number_of_states=MOST_STATES)
        mixed = self._run(hidden, layer)
        self.states = [
            State(kind, number, tuple(state.shape[1:]), state.dtype)
            for kind in ("conv", "recurrent")
            for number, state in getattr(layer, f"{kind}_states").items()
            if state is not None
        ]
        if not (self.states and isinstance(mixed, Tensor) and mixed.shape == hidden.shape):
            raise self._refusal(UNKNOWN)

    def _refusal(self, cause: str) -> UnsupportedModelError:
        name = type(self._module).__name__
        return unsupported(self._config, f"its recurrent layer {name} {cause}")


def _parameters(module: nn.Module) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(module.forward).parameters)
