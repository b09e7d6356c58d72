"""Finds an encoder-decoder's class, and hooks into its decoder. It needs no weights."""

import copy
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING

from actors.config import UnsupportedModelError
from actors.models.checkpoint import read_whole_config
from actors.models.hooks import IMPLEMENTATION, NO_INTERFACE, attending
from actors.models.interface import AttentionShape
from actors.models.schemes import quantization_of
from actors.models.support import unsupported

_OPTIONS = {"softcap": "soft-capping", "s_aux": "sinks", "sliding_window": "a sliding window"}


def seq2seq_class(config: Any, quantization: str | None = None) -> Any:
    """Or raise, for what the config and `engine.quantization` show that we can't serve."""
    theirs: Any = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING.get(type(config), None)
    if not theirs or theirs.main_input_name != "input_ids":
        raise unsupported(config, "it is an encoder-decoder whose input isn't text")
    if config.sub_configs:
        raise unsupported(config, "its encoder and its decoder are models of their own")
    if not theirs._can_set_attn_implementation():
        raise unsupported(config, NO_INTERFACE)
    if hasattr(config, "num_experts"):
        raise unsupported(config, "its experts drop tokens, depending on what else is in a step")
    if quantization or quantization_of(config.to_dict()):
        cause = "engine.quantization" if quantization else "a quantized checkpoint"
        raise unsupported(config, f"{cause} can't go with an encoder-decoder")
    return theirs


def seq2seq_skeleton(folder: Path, quantization: str | None = None) -> tuple[Any, AttentionShape]:
    """Its modules on the meta device, and the shape of its decoder's attention."""
    theirs = seq2seq_class(config := read_whole_config(folder), quantization)
    try:
        with torch.device("meta"):
            modules = theirs._from_config(config).eval()
        return modules, PagedDecoder(modules).shape
    except UnsupportedModelError:
        raise
    except Exception as error:  # Each architecture fails in its own way.
        raise unsupported(config, f"a trial run raised {error!r}") from error


class PagedDecoder:
    """Changes the modules so that the decoder runs on packed rows. The encoder stays as it is."""

    def __init__(self, modules: Any) -> None:
        self._modules, decoder = modules, modules.get_decoder()
        config = copy.deepcopy(decoder.config)  # which the encoder may share
        config._attn_implementation = IMPLEMENTATION
        for module in decoder.modules():
            if hasattr(module, "config"):
                module.config = config
            if hasattr(module, "compute_bias"):
                _bias_by_distance(module)
        if table := getattr(decoder, "embed_positions", None):
            if "position_ids" not in inspect.signature(table.forward).parameters:
                raise unsupported(config, "its decoder can't be told its tokens' positions")
            table.register_forward_pre_hook(self._place, with_kwargs=True)
        modules.get_output_embeddings().register_forward_pre_hook(self._select)
        self.shape = self._watch()

    def __call__(
        self,
        attend: Callable[..., Tensor],
        encoded: Tensor,
        tokens: Tensor,
        positions: Tensor,
        outputs: Tensor,
    ) -> Tensor:
        """The logits of the rows `outputs`. Each layer calls `attend` twice: self, then cross.

        The keys and values of the second call are those of `encoded`, `[rows, hidden]`.
        """
        self._positions, self._outputs = positions, outputs
        with attending(attend):
            logits: Tensor = self._modules(
                encoder_outputs=(encoded[None],), decoder_input_ids=tokens[None], use_cache=False
            ).logits[0]
        return logits

    def _place(self, _: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, options | {"position_ids": self._positions}

    def _select(self, _: Any, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0][:, self._outputs]

    @torch.inference_mode()
    def _watch(self) -> AttentionShape:
        config, device, calls = self._modules.config, self._modules.device, []

        def watch(_: Any, query: Tensor, key: Tensor, *__: Any, **options: Any) -> Tensor:
            for option, feature in _OPTIONS.items():
                if options.get(option) is not None:
                    raise unsupported(config, f"it is an encoder-decoder with {feature}")
            calls.append((key.shape[2], query.shape[1], key.shape[1], key.shape[3]))
            return torch.zeros_like(query).transpose(1, 2)

        encoded = torch.zeros(3, config.hidden_size, dtype=self._modules.dtype, device=device)
        rows = torch.arange(2, device=device)
        logits = self(watch, encoded, rows, rows, rows)
        if not calls:
            raise unsupported(config, NO_INTERFACE)
        layers, (_, heads, _, head_dim) = len(calls) // 2, calls[0]
        if calls != [(keys, heads, heads, head_dim) for keys in (2, 3)] * layers:
            raise unsupported(config, "its layers aren't each self- and cross-attention alike")
        if logits.shape[1] != config.vocab_size:
            raise unsupported(config, "its encoder and its decoder have different vocabularies")
        return AttentionShape(layers, heads, heads, head_dim)


def _bias_by_distance(attention: Any) -> None:
    """Have T5's attention pass on `[heads, distances]`, or None, and not a bias for every pair."""
    table = None
    if attention.has_relative_attention_bias:
        distances = attention.relative_attention_max_distance + 1
        table = attention.compute_bias(distances, distances)[0, :, -1].flip(1).float().detach()
    attention.has_relative_attention_bias = True
    attention.compute_bias = lambda *_, **__: table
