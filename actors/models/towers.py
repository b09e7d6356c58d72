"""Builds a multimodal checkpoint's modules without the towers that won't be used."""

import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from actors.models.hooks import model_class
from actors.models.layers.grafts import GraftedLinear
from actors.models.pixels import describe_vision

_BRIDGE = re.compile("projector|connector")  # from a tower to the language model


def multimodal_class(folder: Path, images: bool = False) -> tuple[Any, Any]:
    """As `model_class`. With `images`, the towers stay if the checkpoint's images are served."""
    theirs, given = model_class(folder)
    sees = images and describe_vision(folder, given)

    def build(self: Any, *args: Any, **options: Any) -> None:
        theirs.__init__(self, *args, **options)
        unread = set(self._keys_to_ignore_on_load_unexpected or ())
        for name in () if sees else _towers(self):
            parent, _, own = name.rpartition(".")
            setattr(self.get_submodule(parent), own, None)
            unread.add(rf"(^|\.){own}\.")
        self._keys_to_ignore_on_load_unexpected = unread

    def initialize(self: Any) -> None:
        """SigLIP's layers would reach for the weights of their projections, if those are ours."""
        for name in _towers(self):
            for module in self.get_submodule(name).modules():
                if any(isinstance(child, GraftedLinear) for child in module.children()):
                    module._is_hf_initialized = True
        theirs.initialize_weights(self)

    # The name is how transformers looks up its rules.
    members = {"__init__": build, "initialize_weights": initialize, "__module__": theirs.__module__}
    return type(theirs.__name__, (theirs,), members), given


def _towers(model: Any) -> list[str]:
    decoder, found = model.get_decoder(), list[str]()
    text = set(decoder.modules())
    for name, module in model.named_modules():
        apart = isinstance(module, PreTrainedModel) or _BRIDGE.search(name)
        within = any(name.startswith(f"{other}.") for other in found)
        if apart and not within and module not in text and decoder not in module.modules():
            found.append(name)
    return found
