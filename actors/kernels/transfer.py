"""Moves a step's small inputs and results, without waiting for other work on the device."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which from pageable memory would block until the GPU is idle."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def send_list(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    return send(torch.from_numpy(np.array(values)).to(dtype), device)  # numpy reads lists faster


def send_index(indices: Sequence[int], device: torch.device) -> Tensor:
    """To index with in place of the list, which torch would copy and wait for."""
    return send_list(indices, torch.int64, device)


def receive(tensor: Tensor) -> Callable[[], list[Any]]:
    """`tensor.tolist`, which would also wait for whatever is launched after this call."""
    if tensor.is_cpu:
        return tensor.tolist
    host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

    def values() -> list[Any]:
        copied.synchronize()
        return host.tolist()

    return values


class Stopwatch:
    """Follows the work that is launched from now until `stop`. On a CPU that is done by then."""

    def __init__(self) -> None:
        self._began = self._ended = time.monotonic()

    def stop(self) -> None:
        self._ended = time.monotonic()

    def done(self) -> bool:
        return True

    def wait(self) -> float:
        """Returns the seconds that the device took."""
        return self._ended - self._began


class CudaStopwatch(Stopwatch):
    def __init__(self) -> None:
        # A wait that spun would take a core from the processes that serve the tokens.
        self._start, self._end = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in "ab")
        self._start.record()

    def stop(self) -> None:
        self._end.record()

    def done(self) -> bool:
        return bool(self._end.query())

    def wait(self) -> float:
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1000
