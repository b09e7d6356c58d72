"""A model's modules on torch's meta device, where they have their shapes and take no memory."""

from pathlib import Path
from typing import Any

import torch
from transformers.integrations.awq import AWQ_SCALES_MAPPINGS
from transformers.pytorch_utils import Conv1D

from actors.config import EngineSettings, UnsupportedModelError
from actors.models.checkpoint import read_whole_config
from actors.models.hooks import NO_INTERFACE, model_class, take_over_attention
from actors.models.interface import LayerCache
from actors.models.layers.grafts import experts_of, split_styles
from actors.models.recurrent import Recurrence
from actors.models.schemes import is_reordered
from actors.models.support import has_vision, unsupported
from actors.models.towers import multimodal_class


class Skeleton:
    """Raises `UnsupportedModelError` if the model's attention can't be ours."""

    def __init__(self, folder: Path, quantization: dict[str, Any]) -> None:
        multimodal = has_vision(read_whole_config(folder))
        theirs, given = multimodal_class(folder, images=True) if multimodal else model_class(folder)
        self.config, self._quantization = given.get_text_config(), quantization
        if not theirs._can_set_attn_implementation():
            raise unsupported(self.config, NO_INTERFACE)
        try:
            with torch.device("meta"):
                self.modules = theirs._from_config(given, attn_implementation="eager").eval()
        except Exception as error:  # hundreds of architectures, each failing in its own way
            raise unsupported(self.config, f"building it raised {error!r}") from error
        self.experts = experts_of(self.modules)
        self.state_bytes = Recurrence(self.modules).state_bytes
        self.caches = self._attention()

    def check(self, settings: EngineSettings) -> None:
        """Raises if its layers can't be split or quantized as they would have to be."""
        config, quantization = self.config, self._quantization
        if self.experts and is_reordered(quantization):
            raise unsupported(config, "activation ordering (desc_act) can't go with experts")
        if quantization and any(isinstance(each, Conv1D) for each in self.modules.modules()):
            raise unsupported(config, "its Conv1D layers can't be read quantized")
        if quantization.get("quant_method") == "awq" and config.model_type in AWQ_SCALES_MAPPINGS:
            raise unsupported(config, "AWQ has scaled its activation function")
        if settings.reuses_chunks and any(hasattr(m, "sinks") for m in self.modules.modules()):
            raise unsupported(config, "engine.cache_reuse (chunk reuse) can't go with sinks")
        if settings.tensor_parallel > 1:
            split_styles(self.modules)

    @torch.inference_mode()
    def _attention(self) -> list[LayerCache] | None:
        """None if the model looks at values on its way, so that only its weights can tell."""
        for module in self.modules.modules():
            if hasattr(module, "has_gate"):  # Experts do look, and keep the shape.
                module.forward = lambda hidden_states, *_, **__: hidden_states
        try:
            layers = take_over_attention(self.modules, torch.arange(8, device="meta"))
        except UnsupportedModelError:
            raise
        except Exception:
            return None
        return [layer.cache for layer in layers if layer.stores]
