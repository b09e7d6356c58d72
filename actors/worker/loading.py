"""From a model's folder and the engine's settings to a runner that is ready to serve."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch

from actors.config import EngineSettings, ModelInfo, UnsupportedModelError
from actors.engine.plan import Chunk, StepPlan
from actors.kernels import load_kernels
from actors.kernels.check import check_kernels
from actors.models import build_model
from actors.models.checkpoint import Checkpoint
from actors.models.interface import Model
from actors.models.llama import Llama
from actors.protocol import SamplingParams
from actors.worker.capacity import kv_blocks, usable_cores
from actors.worker.model_runner import ModelRunner
from cache.pages import PageShape, allocate_pages

if TYPE_CHECKING:
    from actors.worker.graphs import DecodeGraphs

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
MAX_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
MAX_STEP_MS = {"cpu": 150, "cuda": 100}
MAX_RUNNING = {"cpu": 64, "cuda": 256}

T = TypeVar("T")


def load(folder: Path, settings: EngineSettings) -> tuple[ModelRunner, ModelInfo]:
    """Resolve the settings on this node, load the model, check the kernels and warm up.

    Raises `UnsupportedModelError` if the model, or the settings for it, can't be served.
    """
    try:
        return _load(Checkpoint(folder), settings)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise UnsupportedModelError(f"no memory for the model and its KV cache: {error}") from error


def _load(checkpoint: Checkpoint, settings: EngineSettings) -> tuple[ModelRunner, ModelInfo]:
    device = _device(settings.device)
    on_gpu = device.type == "cuda"
    dtype = _dtype(settings.dtype, checkpoint.dtype if on_gpu else torch.float32)
    backend = _given(
        settings.kernels, device.type if on_gpu or dtype == torch.float32 else "reference"
    )
    threads = _given(settings.threads, usable_cores())
    max_model_len = _max_model_len(settings.max_model_len, checkpoint.context_length)
    max_step_tokens = _given(settings.max_step_tokens, MAX_STEP_TOKENS[device.type])
    max_running = _given(settings.max_running, MAX_RUNNING[device.type])

    kernels = load_kernels(backend, device, dtype)
    kernels.use_threads(threads)
    model = build_model(checkpoint, kernels)
    layers, heads, kv_heads, head_dim = model.shape
    shape = PageShape(layers, kv_heads, settings.block_size, head_dim, dtype)
    if backend != "reference":
        check_kernels(kernels, shape, heads, checkpoint.dtype)

    # Graphs are tied to their pages, so a trial set takes up their memory while the cache is sized.
    graphed = settings.cuda_graphs and on_gpu and backend == "cuda"
    limits = min(max_running, max_step_tokens), max_model_len
    trial = _graphs(model, allocate_pages(shape, 1, device), *limits) if graphed else None

    # On a GPU the largest step shows how much memory the cache must leave free.
    rows, requests = (max_step_tokens, max_running) if on_gpu else (8, 2)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    scratch = ModelRunner(model, kernels, allocate_pages(shape, 1, device), threads)
    for plan in _warm_up_plans(rows, requests, max_model_len):
        scratch.run(plan)
    del scratch

    per_rank = sum(map(sum, model.linears.values())) * dtype.itemsize
    adapter_bytes = settings.max_adapters * settings.max_adapter_rank * per_rank
    blocks = kv_blocks(settings, shape.block_bytes, adapter_bytes, on_gpu)
    graphed = trial is not None
    del trial
    if on_gpu:
        torch.cuda.empty_cache()
    pages = allocate_pages(shape, blocks, device)
    graphs = _graphs(model, pages, *limits) if graphed else None

    identity = checkpoint.digest(), str(dtype), settings.block_size, kernels.layout
    info = ModelInfo(
        fingerprint=hashlib.sha256(repr(identity).encode()).hexdigest(),
        vocab_size=checkpoint.config.vocab_size,
        eos_ids=checkpoint.eos_ids,
        sampling_defaults=checkpoint.sampling_defaults,
        device=device.type,
        kernels=backend,
        dtype=str(dtype).removeprefix("torch."),
        threads=threads,
        block_size=settings.block_size,
        kv_blocks=blocks,
        kv_cache=blocks * shape.block_bytes,
        max_model_len=max_model_len,
        max_step_tokens=max_step_tokens,
        max_running=max_running,
        max_step_ms=_given(settings.max_step_ms, MAX_STEP_MS[device.type]),
        double_cost_context=6 * heads * head_dim,  # 24 d^2 operations beside 4 d x context
        can_shift=model.rope is not None,
        cuda_graphs=graphs is not None,
        scheduling=settings.scheduling,
        capacity_policy=settings.capacity_policy,
        max_adapters=settings.max_adapters,
        max_adapter_rank=settings.max_adapter_rank,
        linears=dict(model.linears),
    )
    return ModelRunner(model, kernels, pages, threads, graphs), info


def _graphs(model: Model, pages: torch.Tensor, rows: int, longest: int) -> "DecodeGraphs | None":
    from actors.worker.graphs import capture_graphs

    return capture_graphs(model, pages, rows, longest) if isinstance(model, Llama) else None


def _given(value: T | None, default: T) -> T:
    return default if value is None else value


def _device(name: str | None) -> torch.device:
    name = _given(name, "cuda" if torch.cuda.is_available() else "cpu")
    if name not in ("cpu", "cuda"):
        raise UnsupportedModelError(f"unknown device {name!r}: choose from cpu, cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise UnsupportedModelError("the device is cuda, but torch finds no GPU on this node")
    return torch.device(name)


def _dtype(name: str | None, default: torch.dtype) -> torch.dtype:
    if name is not None and name not in DTYPES:
        raise UnsupportedModelError(f"unknown dtype {name!r}: choose from {', '.join(DTYPES)}")
    return default if name is None else DTYPES[name]


def _max_model_len(asked: int | None, limit: int | None) -> int:
    length = _given(asked, limit)
    if length is None:
        raise UnsupportedModelError("the model's config has no context length: set max_model_len")
    if limit is not None and length > limit:
        raise UnsupportedModelError(f"max_model_len is {length}, over the model's {limit}")
    return length


def _warm_up_plans(rows: int, requests: int, longest: int) -> list[StepPlan]:
    """A step that fills these limits, then a lone decode. All their KV lands in block 0."""
    sampling = SamplingParams(top_p=0.9, repetition_penalty=1.1)

    def chunk(start: int, stop: int) -> Chunk:
        return Chunk("warm-up", [0] * stop, stop, start, stop, [0] * stop, sampling)

    chunks: list[Chunk] = []
    while rows > 0 and len(chunks) < requests:
        length = max(1, min(longest, rows - (requests - len(chunks) - 1)))
        chunks.append(chunk(0, length))
        rows -= length
    length = min(2, longest)
    return [StepPlan(chunks), StepPlan([chunk(length - 1, length)])]
