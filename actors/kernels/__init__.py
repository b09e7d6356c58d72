"""One small interface to a decoder layer's arithmetic, and the back ends that implement it."""

from importlib import import_module

import torch

from actors.config import UnsupportedModelError
from actors.kernels.interface import AnyKernels

# By module and class, so that a node imports only the compiler that it uses.
BACKENDS = {"reference": "ReferenceKernels", "cpu": "CpuKernels", "cuda": "CudaKernels"}


def load_kernels(name: str, device: torch.device, dtype: torch.dtype) -> AnyKernels:
    """Build a back end. It raises `UnsupportedModelError` for a device or dtype it can't run."""
    if name not in BACKENDS:
        raise UnsupportedModelError(f"unknown kernels {name!r}: choose from {', '.join(BACKENDS)}")
    backend = getattr(import_module(f"actors.kernels.{name}"), BACKENDS[name])
    kernels: AnyKernels = backend(device, dtype)
    return kernels
