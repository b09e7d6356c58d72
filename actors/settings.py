"""What a replica's engine is asked for, and what it turned out to be."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class EngineSettings:
    """The config's `engine` section. None means auto: resolved on the replica's own node."""

    device: str | None = None  # cpu, cuda
    kernels: str | None = None  # reference, cpu, cuda
    dtype: str | None = None  # float32, float16, bfloat16
    threads: int | None = None
    block_size: int = 16
    kv_blocks: int | None = None
    kv_cache: int | None = None  # bytes; an alternative to kv_blocks
    host_cache: int = 0  # bytes, as is the next
    disk_cache: int = 0
    gpu_fraction: float = 1.0
    cuda_graphs: bool = True  # where they apply: the Llama family, on the cuda kernels
    max_model_len: int | None = None
    max_step_tokens: int | None = None
    max_running: int | None = None
    max_step_ms: float | None = None
    step_timeout: float = 300  # seconds; far above one step of a large model on a CPU
    scheduling: str = "fair"  # fcfs
    capacity_policy: str = "max_utilization"  # guaranteed_no_evict
    max_adapters: int = 4  # on the device at once
    max_adapter_rank: int = 64
    adapter_cache: int = 2 << 30  # bytes of host memory


@dataclass(frozen=True)
class ModelCard:
    """A loaded model and its engine's effective limits."""

    fingerprint: str  # equal only where KV is interchangeable: weights, config, dtype, layout
    vocab_size: int
    eos_ids: frozenset[int]
    sampling_defaults: Mapping[str, float]  # `Sampling` fields that the generation config sets
    device: str
    kernels: str
    dtype: str
    threads: int
    block_size: int
    kv_blocks: int
    kv_cache: int
    max_model_len: int
    max_step_tokens: int
    max_running: int
    max_step_ms: float
    double_cost_context: int  # at which a token's attention costs as much as the rest of it
    scheduling: str
    capacity_policy: str
    can_shift: bool = False  # whether chunk reuse works with this model
    cuda_graphs: bool = False  # whether decode steps are replayed
    max_adapters: int = 4
    max_adapter_rank: int = 64
    linears: Mapping[str, tuple[int, int]] = field(default_factory=dict, repr=False)


class UnsupportedModelError(ValueError):
    """The model, or the settings for it, can't be served. The message names the cause."""
