"""Sends a step's small inputs to the device without waiting for the work queued there."""

from collections.abc import Sequence

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which from pageable memory would block until the GPU is idle."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def send_list(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    return send(torch.tensor(values, dtype=dtype), device)


def send_index(indices: Sequence[int], device: torch.device) -> Tensor:
    """To index with in place of the list, which torch would copy and wait for."""
    return send_list(indices, torch.int64, device)
