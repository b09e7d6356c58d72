"""What this node has room for: KV blocks, and threads."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import torch

from actors.config import EngineSettings, UnsupportedModelError
from actors.models.layout import Layout

# Left to memory alone, a tiny model would get many millions of blocks, each with its bookkeeping.
MAX_BLOCKS = {"cpu": 1 << 16, "cuda": 1 << 20}
CPU_KV_CACHE = 2 << 30
CPU_MEMORY_SHARE = 0.25  # of what is available, since a node runs several replicas
GPU_MEMORY_SHARE = 0.92  # the rest is for fragmentation
CUDA_CONTEXT = 768 << 20  # what a process takes outside torch's allocator
CPU_NICENESS = 15
_OMP_PAUSE_SOFT = 1


def kv_blocks(settings: EngineSettings, layout: Layout, adapter_bytes: int, on_gpu: bool) -> int:
    block_bytes, spec = layout.block_bytes, layout.spec
    if settings.kv_blocks:  # each with room for all layers, and one request's state beside them
        size = (settings.kv_blocks * (1 + spec.window_groups) + 2 * spec.state_blocks) * block_bytes
    elif settings.kv_cache:
        size = settings.kv_cache
    elif on_gpu:
        spare = _spare_gpu_memory(settings.gpu_fraction) - adapter_bytes
        size = min(MAX_BLOCKS["cuda"] * block_bytes, spare)
    else:
        spare = min(CPU_KV_CACHE, _spare_host_memory()) // settings.tensor_parallel
        size = min(MAX_BLOCKS["cpu"] * block_bytes, spare)
    if size < (least := spec.blocks_to_run(1) * block_bytes):
        raise UnsupportedModelError(
            f"the KV cache has {max(size, 0):,} bytes, and one block takes {least:,}"
        )
    return size // block_bytes


def _spare_gpu_memory(fraction: float) -> int:
    activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    ours = total * fraction - CUDA_CONTEXT - torch.cuda.memory_reserved()
    return int(min(free, ours) * GPU_MEMORY_SHARE) - activations


def _spare_host_memory() -> int:
    available = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    available += [kb << 10 for kb in _numbers("/proc/meminfo", r"MemAvailable:\s+(\d+)")]
    available += _numbers("/sys/fs/cgroup/memory.max", r"(\d+)")
    return int(min(available) * CPU_MEMORY_SHARE)


def usable_cores() -> int:
    """Not torch's own count, which follows the OMP_NUM_THREADS=1 that Ray gives its workers."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if limit := _numbers("/sys/fs/cgroup/cpu.max", r"^(\d+) (\d+)"):
        quota, period = limit
        cores = min(cores or 1, quota // period)
    return cores or 1


def yield_to_others() -> None:
    """Lower this thread's priority, or on a full node requests queue where nothing is fair."""
    if sys.platform == "linux":  # where a priority is a thread's own
        os.nice(max(0, CPU_NICENESS - os.nice(0)))


def dismiss_helpers() -> None:
    """End this thread's OpenMP workers, once another thread has taken the computing over.

    With more workers than cores, even idle ones, they all sleep after each operation instead of
    spinning briefly. Waking them twenty times made a step a third longer.
    """
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def _numbers(path: str, pattern: str) -> list[int]:
    """The groups of a pattern in one of Linux's status files, or nothing."""
    with suppress(OSError):
        if match := re.search(pattern, Path(path).read_text()):
            return [int(group) for group in match.groups()]
    return []
