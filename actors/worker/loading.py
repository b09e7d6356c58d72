"""From a model's folder and the engine's settings to a runner that is ready to serve."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from actors.config import (
    AUTO,
    EngineSettings,
    ModelInfo,
    Pooling,
    UnsupportedModelError,
    digest_files,
    export_tokenizer,
)
from actors.kernels import load_kernels
from actors.kernels.check import check_kernels, check_latent, check_variants
from actors.kernels.interface import AnyKernels, Chunk
from actors.models.building import build_model
from actors.models.checkpoint import Checkpoint
from actors.models.interface import Model
from actors.models.layout import Layout
from actors.models.llama import Llama
from actors.models.pooling.head import Head
from actors.models.pooling.prompts import longest_input, pair_template
from actors.models.pooling.recipe import Recipe, read_recipe
from actors.models.shard import Shard
from actors.models.support import check_settings, unsupported
from actors.protocol import SamplingParams
from actors.worker.capacity import kv_blocks, usable_cores
from actors.worker.model_runner import ModelRunner
from actors.worker.pooling import EncoderRunner, PoolingRunner
from actors.worker.preprocessor import RequestPreprocessor
from cache.pages import PageShape

if TYPE_CHECKING:
    from actors.worker.graphs import Graphs

ON_CPU: dict[str, Any] = {"device": "cpu", "kernels": "cpu", "dtype": "float32"}
ON_CPU |= {"max_step_tokens": 512, "max_running": 64, "max_step_ms": 150}
ON_GPU: dict[str, Any] = {"device": "cuda", "kernels": "cuda"}
ON_GPU |= {"max_step_tokens": 8192, "max_running": 256, "max_step_ms": 100}


class Parts(NamedTuple):
    """What one rank's runner is made of."""

    model: Model
    kernels: AnyKernels
    pages: torch.Tensor
    graphs: "Graphs | None"
    settings: EngineSettings  # with nothing left on auto
    layout: Layout


def load(source: Path | Checkpoint, settings: EngineSettings) -> tuple[ModelRunner, ModelInfo]:
    """Resolve the settings on this node, load the model, check the kernels and warm up.

    Raises `UnsupportedModelError` if the model, or the settings for it, can't be served.
    """
    if isinstance(source, Path) and (recipe := read_recipe(source, settings)):
        return _load_pooling(Checkpoint(source, generates=False), settings, recipe)
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source)
    model, kernels, pages, graphs, settings, layout = parts = load_parts(
        checkpoint, settings, Shard()
    )
    runner = ModelRunner(model, kernels, pages, settings.threads, graphs, layout)
    return describe(runner, checkpoint, parts)


def _load_pooling(
    checkpoint: Checkpoint, asked: EngineSettings, recipe: Recipe
) -> tuple[ModelRunner, ModelInfo]:
    template = pair_template(recipe, checkpoint)
    parts = load_parts(checkpoint, replace(asked, task=recipe.task), Shard(), recipe)
    model, kernels, pages, graphs, settings, layout = parts
    head = Head(recipe, checkpoint, kernels.device)
    kind = PoolingRunner if recipe.causal else EncoderRunner
    runner = kind(head, model, kernels, pages, settings.threads, graphs, layout)
    probe = layout.furnish(Chunk("probe", [0], 1, 0, 1, [0], SamplingParams()))
    try:
        pooled = runner.step([probe])["probe"].pooled
    except (IndexError, RuntimeError) as error:
        raise unsupported(checkpoint.config, f"its modules don't fit it: {error}") from error
    if not pooled:
        raise unsupported(checkpoint.config, f"in {settings.dtype} its results aren't finite")
    pooling = Pooling(
        recipe.task,
        len(pooled) // 4,
        recipe.causal,
        normalized=any(each.kind == "Normalize" for each in recipe.modules[-1:]),
        prompts={} if template else recipe.prompts,
        default_prompt="" if template else recipe.default_prompt,
        lowercase=recipe.lowercase,
        template=template,
    )
    info = describe(runner, checkpoint, parts)[1]
    # So that replicas whose results differ never share a pool's requests.
    identity = info.fingerprint, recipe, template, digest_files(head.files)
    fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()
    return runner, replace(info, fingerprint=fingerprint, pooling=pooling)


def load_parts(
    checkpoint: Checkpoint, settings: EngineSettings, shard: Shard, recipe: Recipe | None = None
) -> Parts:
    """All ranks call it at once."""
    assert shard.size == settings.tensor_parallel, "several ranks are loaded by actors.parallel"
    try:
        if recipe and not recipe.causal:
            return _load_encoder(checkpoint, settings, recipe)
        if recipe and not settings.max_model_len:
            settings = replace(settings, max_model_len=longest_input(recipe, checkpoint))
        return _load(checkpoint, resolve(settings, checkpoint), shard, recipe)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise UnsupportedModelError(f"no memory for the model and its KV cache: {error}") from error


def _load_encoder(checkpoint: Checkpoint, asked: EngineSettings, recipe: Recipe) -> Parts:
    """Its pages are nominal, and as many as make its `capacity` that of one input."""
    settings = resolve(asked, checkpoint)
    device, dtype = torch.device(settings.device), getattr(torch, settings.dtype)
    kernels = load_kernels(settings.kernels, device, dtype)
    kernels.use_threads(settings.threads)
    from actors.models.pooling.encoder import Encoder  # imports transformers' modeling code

    model = Encoder(checkpoint, recipe, kernels)
    # A cap, since the top-level `engine` may have set it for a model that generates.
    length = min(asked.max_model_len or longest_input(recipe, checkpoint), model.longest)
    layout, blocks = Layout(model, settings.block_size, dtype), -(-length // settings.block_size)
    settings = _with_speculation(settings, checkpoint, model)
    unused: dict[str, Any] = {"kv_cache": 0, "host_cache": 0, "disk_cache": 0, "cuda_graphs": False}
    running = asked.max_running or settings.max_step_tokens
    settings = replace(
        settings, max_model_len=length, max_running=running, kv_blocks=blocks, **unused
    )
    return Parts(model, kernels, layout.allocate(blocks, device), None, settings, layout)


def _load(
    checkpoint: Checkpoint, settings: EngineSettings, shard: Shard, recipe: Recipe | None
) -> Parts:
    device, dtype = torch.device(settings.device), getattr(torch, settings.dtype)
    on_gpu, threads = device.type == "cuda", settings.threads_per_rank

    kernels = load_kernels(settings.kernels, device, dtype)
    kernels.use_threads(threads)
    model = build_model(
        checkpoint, kernels, shard, settings, headless=bool(recipe and not recipe.answers)
    )
    layout, settings = Layout.of(model, settings), _with_speculation(settings, checkpoint, model)
    if settings.kernels != "reference":
        _check(kernels, model, layout, checkpoint.dtype)

    # Graphs are tied to their pages, so a trial set takes up their memory while the cache is sized.
    graphed = settings.cuda_graphs and on_gpu and settings.kernels == "cuda"
    trial = _graphs(model, layout.allocate(1, device), settings) if graphed else None
    # On a GPU the largest step shows how much memory the cache must leave free.
    rows, requests = (settings.max_step_tokens, settings.max_running) if on_gpu else (8, 2)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    scratch = ModelRunner(model, kernels, layout.trial_pages(1, device), threads, None, layout)
    for chunks in _warm_up_steps(rows, requests, settings.max_model_len):
        scratch.step([*map(layout.furnish, chunks)])
    del scratch

    per_rank = (
        sum(len(each.rows) + len(each.columns) for each in model.linears.values()) * dtype.itemsize
    )
    adapter_bytes = settings.max_adapters * settings.max_adapter_rank * per_rank
    if trial and trial.adapters:  # Their memory is taken already.
        adapter_bytes = 0
    blocks = kv_blocks(settings, layout, adapter_bytes, on_gpu)
    blocks = -int(shard.largest(torch.tensor(-blocks, device=device)))  # the least of all ranks
    graphed = trial is not None
    del trial
    if on_gpu:
        torch.cuda.empty_cache()
    pages = layout.allocate(blocks, device)
    graphs = _graphs(model, pages, settings) if graphed else None
    size = blocks * layout.block_bytes
    settings = replace(settings, kv_blocks=blocks, kv_cache=size, cuda_graphs=bool(graphs))
    return Parts(model, kernels, pages, graphs, settings, layout)


def _with_speculation(
    asked: EngineSettings, checkpoint: Checkpoint, model: Model
) -> EngineSettings:
    """Off for a model that can never verify a draft."""
    if asked.task != "generate":
        cause = "it generates no tokens"
    elif model.state_bytes:
        cause = "its recurrent layers can't take back a draft"
    elif model.decoder_prefix:
        cause = "it is an encoder-decoder"
    else:
        return asked
    if asked.speculation == "ngram":
        raise unsupported(checkpoint.config, f"engine.speculation is ngram, but {cause}")
    return replace(asked, speculation=False)


def _check(kernels: AnyKernels, model: Model, layout: Layout, stored: torch.dtype) -> None:
    heads = model.shape.heads
    for kv_heads, head_dim, latent in {(*cache[:2], cache.latent) for cache in model.caches}:
        shape = PageShape(1, kv_heads, layout.block_size, head_dim, layout.dtype)
        if latent:
            check_latent(kernels, shape, heads)
        elif not (layout.is_plain and isinstance(model, Llama)):
            check_variants(kernels, shape, heads)
        check_kernels(kernels, replace(shape, head_dim=64) if latent else shape, heads, stored)


def describe(
    runner: ModelRunner, checkpoint: Checkpoint, parts: Parts
) -> tuple[ModelRunner, ModelInfo]:
    """The whole model, the same for any number of ranks. The runner can then prepare requests."""
    model, kernels, pages, _, settings, layout = parts
    heads = (
        checkpoint.config.num_attention_heads if settings.tensor_parallel > 1 else model.shape.heads
    )
    identity: tuple[object, ...]
    identity = checkpoint.digest(), str(kernels.precision), settings.block_size, kernels.layout
    # Only what isn't the default, so that stored blocks keep their keys.
    identity += (settings.quantization,) if settings.quantization != "auto" else ()
    identity += (f"kv {settings.kv_dtype}",) if layout.dtype != kernels.precision else ()
    identity += () if layout.is_plain else (layout.places, settings.tensor_parallel)
    identity += (*filter(None, [model.vision]), *model.identity)
    info = ModelInfo(
        fingerprint=hashlib.sha256(repr(identity).encode()).hexdigest(),
        vocab_size=checkpoint.config.vocab_size,
        eos_ids=checkpoint.eos_ids,
        sampling_defaults=checkpoint.sampling_defaults,
        settings=settings,
        double_cost_context=6 * heads * model.shape.head_dim,  # 24 d^2 beside 4 d x context
        can_shift=model.rope is not None and pages.is_floating_point(),
        linears={name: part.shape for name, part in model.linears.items()},
        cache=layout.spec,
        decoder_prefix=model.decoder_prefix,
        vision=model.vision,
    )
    runner.preprocessor = RequestPreprocessor(info, partial(export_tokenizer, checkpoint.folder))
    return runner, info


def resolve(asked: EngineSettings, checkpoint: Checkpoint) -> EngineSettings:
    """All that is on auto, but for the cache's size."""
    if asked.device == "cuda" and not torch.cuda.is_available():
        raise UnsupportedModelError("the device is cuda, but torch finds no GPU on this node")
    check_settings(checkpoint.config, checkpoint.quantization, asked)
    on_gpu = asked.device != "cpu" and torch.cuda.is_available()
    length = asked.max_model_len or checkpoint.context_length
    if on_gpu and (ranks := asked.tensor_parallel) > (found := torch.cuda.device_count()):
        raise UnsupportedModelError(f"tensor_parallel is {ranks}, but torch finds {found} GPUs")
    usual = ON_GPU | {"dtype": str(checkpoint.dtype).removeprefix("torch.")} if on_gpu else ON_CPU
    usual = usual | {"threads": usable_cores(), "max_model_len": length, "task": "generate"}
    usual["kv_dtype"] = usual["dtype"] if asked.dtype == "auto" else asked.dtype
    if asked.kv_dtype == "float32" != (dtype := usual["kv_dtype"]):
        raise UnsupportedModelError(f"engine.kv_dtype is float32, but dtype is {dtype}")
    if not on_gpu and asked.dtype == "float16":
        usual["kernels"] = "reference"
    auto: dict[str, Any] = {k: v for k, v in usual.items() if getattr(asked, k) in (AUTO, "auto")}
    return replace(asked, **auto)


def _graphs(model: Model, pages: torch.Tensor, settings: EngineSettings) -> "Graphs | None":
    from actors.worker.graphs import capture_graphs  # imports Triton

    return capture_graphs(model, pages, settings) if isinstance(model, Llama) else None


def _warm_up_steps(rows: int, requests: int, longest: int) -> list[list[Chunk]]:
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
    return [chunks, [chunk(length - 1, length)]]
