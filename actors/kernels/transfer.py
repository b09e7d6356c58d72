"""Moves a step's small inputs and results, without waiting for other work on the device."""

from collections.abc import Callable, Sequence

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


def receive(tensor: Tensor) -> Callable[[], list[int]]:
    """`tensor.tolist`, which would also wait for whatever is launched after this call."""
    if tensor.is_cpu:
        return tensor.tolist
    host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

    def values() -> list[int]:
        copied.synchronize()
        return host.tolist()

    return values
