"""From a model's last states to an embedding or a score."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from actors.config import UnsupportedModelError
from actors.kernels.transfer import send
from actors.models.checkpoint import Checkpoint
from actors.models.pooling.prompts import answer_tokens
from actors.models.pooling.recipe import Module, Recipe

Stage = Callable[[Tensor], Tensor]


def pool(hidden: Tensor, starts: NDArray[np.int64], modes: Sequence[str]) -> Tensor:
    """Input `n` has the rows from `starts[n]` to `starts[n + 1]`. The modes lie side by side."""
    counts, hidden = np.diff(starts), hidden.float()
    owners = np.repeat(np.arange(len(counts)), counts)
    places = np.arange(len(owners)) - starts[owners] + 1

    def on_device(array: NDArray[np.generic]) -> Tensor:
        return send(torch.from_numpy(array), hidden.device)

    def by(mode: str) -> Tensor:
        if mode in ("cls", "lasttoken"):
            return hidden[on_device(starts[:-1] if mode == "cls" else starts[1:] - 1)]
        if mode == "max":
            return torch.segment_reduce(hidden, "max", offsets=on_device(starts), unsafe=True)
        weights = counts[owners] ** (-1.0 if mode == "mean" else -0.5)
        if mode == "weightedmean":
            weights = places / (counts * (counts + 1) / 2)[owners]
        rows, scales = on_device(np.arange(len(owners))), on_device(weights.astype(np.float32))
        firsts = on_device(starts[:-1])
        return functional.embedding_bag(rows, hidden, firsts, mode="sum", per_sample_weights=scales)

    return torch.cat([*map(by, modes)], dim=1)


class Head:
    """All that follows the model, in float32. It takes pooled states, a classifier's, or logits."""

    def __init__(self, recipe: Recipe, checkpoint: Checkpoint, device: torch.device) -> None:
        self._stages: list[Stage] = []
        weighted = [each for each in recipe.modules if each.kind != "Normalize"]
        self.files = [checkpoint.folder / each.path / "model.safetensors" for each in weighted]
        if recipe.answers:
            yes, no = answer_tokens(recipe.answers, checkpoint)
            self._stages.append(lambda x: x[:, yes, None] - (0 if no is None else x[:, no, None]))
        elif recipe.classifier and recipe.causal:
            matrix = checkpoint.read("score.weight", 1, checkpoint.config.hidden_size)
            bias = (
                checkpoint.read("score.bias", 1) if "score.bias" in checkpoint else torch.zeros(1)
            )
            matrix, bias = (each.to(device, torch.float32) for each in (matrix, bias))
            self._stages.append(partial(functional.linear, weight=matrix, bias=bias))
        self._stages += [_stage(each, checkpoint.folder, device) for each in recipe.modules]
        self._stages.append(getattr(nn, recipe.activation)())

    def __call__(self, x: Tensor) -> Tensor:
        for stage in self._stages:
            x = stage(x)
        return x


def _stage(module: Module, folder: Path, device: torch.device) -> Stage:
    if module.kind == "Normalize":
        return functional.normalize
    config, file, layers = (
        module.config,
        folder / module.path / "model.safetensors",
        nn.Sequential(),
    )
    try:
        if module.kind == "Dense":
            sizes = config["in_features"], config["out_features"]
            layers.add_module("linear", nn.Linear(*sizes, bias=config.get("bias", True)))
            layers.add_module("activation", getattr(nn, config["activation_function"])())
        else:
            layers.add_module("norm", nn.LayerNorm(config["dimension"]))
        layers.load_state_dict(load_file(file))
    except (OSError, KeyError, RuntimeError, SafetensorError) as error:
        raise UnsupportedModelError(f"can't load {file}: {error}") from error
    return layers.requires_grad_(False).to(device)
