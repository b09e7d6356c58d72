"""Rotary position embeddings: the angles by which a step's queries and keys turn."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from actors.kernels.transfer import send

SCALINGS = ("default", "linear", "llama3", "yarn")


class Rope:
    def __init__(self, config: Any, head_dim: int, device: torch.device) -> None:
        scaling = config.rope_parameters["rope_type"]
        if scaling == "default":
            exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
            frequencies, self._gain = 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, self._gain = ROPE_INIT_FUNCTIONS[scaling](config)
        self._frequencies: torch.Tensor = frequencies.to(device)

    def rotation(self, positions: torch.Tensor) -> torch.Tensor:
        """Float32 `[rows, head_dim]`, as `Kernels.rope_store` takes it."""
        angles = send(positions, self._frequencies.device)[:, None] * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self._gain

    def turn(self, keys: torch.Tensor, distance: int) -> torch.Tensor:
        """Rotated `[..., head_dim]` keys, as they would be `distance` positions later."""
        angles = distance * self._frequencies.double()
        cos, sin = angles.cos().float(), angles.sin().float()
        low, high = keys.float().chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(keys.dtype)
