"""The parts of `scripts/gpu-check` that compare one way of computing with another."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from actors.config import EngineSettings
from actors.kernels import load_kernels
from actors.kernels.check import (
    TOLERANCES,
    check_kernels,
    check_latent,
    check_variants,
    relative_error,
)
from actors.kernels.interface import Chunk
from actors.kernels.kv import CODES
from actors.kernels.weights import Format
from actors.models.layers.loader import LayerLoader
from actors.protocol import SamplingParams
from actors.worker.forward import Fed, ForwardPass
from actors.worker.graphs import AnyLlama, capture_graphs, random_adapter
from actors.worker.loading import load
from benchmarks.engine_loop import EngineLoop, InMemory
from cache.pages import PageShape, allocate_pages
from scripts.gpu_parts import SMALL, Findings

DEVICE = torch.device("cpu" if SMALL else "cuda")
VOCAB = 1000
WHOLE_ENGINE = EngineSettings(
    kernels="reference" if SMALL else "cuda",
    dtype="float32",
    kv_blocks=256,
    max_running=8,
    max_step_tokens=32 if SMALL else 600,  # past the largest graph
    threads=1,
)


def kernels() -> Findings:
    """Against the reference. A case is a type, the heads, the KV heads and their size."""
    cases = [(torch.bfloat16, 32, 8, 128), (torch.float16, 9, 3, 64), (torch.float32, 8, 2, 64)]
    for dtype, heads, kv_heads, size in [(torch.float32, 1, 1, 16)] if SMALL else cases:
        other = torch.bfloat16 if dtype == torch.float16 else torch.float16
        kinds = {"as computed": dtype} | ({} if SMALL else {str(other): other} | CODES)
        for kv_dtype, stored in kinds.items():
            shape = PageShape(1, kv_heads, 16, size, stored)
            check_kernels(load_kernels("cuda", DEVICE, dtype), shape, heads, dtype)
            yield f"{dtype}, {heads}/{kv_heads} heads of {size}, KV {kv_dtype}", "agrees"


def variants() -> Findings:
    """As `kernels`, with attention's options, strided pages, the largest heads, and latents."""
    cases = [
        (check_variants, torch.bfloat16, 64, 8, 64),
        (check_variants, torch.bfloat16, 8, 2, 512),
        (check_variants, torch.float32, 8, 2, 512),
        (check_latent, torch.bfloat16, 16, 1, 576),
    ]
    small = [(check, torch.float32, 1, 1, 16) for check in (check_variants, check_latent)]
    for check, dtype, heads, kv_heads, size in small if SMALL else cases:
        for stored in [dtype] if dtype == torch.float32 else [dtype, CODES["fp8"]]:
            shape = PageShape(1, kv_heads, 16, size, stored)
            check(load_kernels("cuda", DEVICE, dtype), shape, heads)
            yield f"{check.__name__}, {heads}/{kv_heads} heads of {size}, KV {stored}", "agrees"


def graphs() -> Findings:
    """Against eager steps on the reference kernels, with adapters and with fed tokens."""
    yield from _graphs("llama", None)
    if not SMALL:  # All experts are chosen, or rounding could make the two sides choose others.
        yield from ((f"experts, {key}", value) for key, value in _graphs("mixtral", "int8"))
        yield from ((f"fp8, {key}", value) for key, value in _graphs("llama", "fp8"))


def _graphs(family: str, quantization: Format | None) -> Findings:
    dtype, requests, prompt = (torch.float32, 2, 2) if SMALL else (torch.bfloat16, 19, 150)
    settings = EngineSettings(
        max_running=requests, max_step_tokens=requests + prompt - 1, max_model_len=4 * prompt
    )
    checkpoint = InMemory(_random_model(family).to(dtype))
    ours, plain = (
        AnyLlama(LayerLoader(checkpoint, load_kernels(n, DEVICE, dtype), None, quantization))
        for n in ("cuda", "reference")
    )
    layers, _, kv_heads, size = ours.shape
    shape = PageShape(layers, kv_heads, 16, size, dtype)
    pages, other = (allocate_pages(shape, requests * prompt, DEVICE) for _ in range(2))
    captured = capture_graphs(ours, pages, settings, (lambda work: work) if SMALL else None)
    kinds = captured.kinds if captured else []
    yield (
        "captured",
        [{"for": k.steps, "adapters": bool(k.adapters), "sizes": k.sizes} for k in kinds],
    )
    if len(kinds) != 4:
        raise RuntimeError("some graphs failed their check at start")
    replayed = ForwardPass(ours, ours.kernels, pages, captured)
    eager, adapter = ForwardPass(plain, plain.kernels, other), random_adapter(ours, dtype)

    # A prompt joins in every other step, and those of the second half have an adapter.
    chunks, errors = list[Chunk](), []
    for step in range(2 * requests):
        chunks = [replace(chunk, start=chunk.stop, stop=chunk.stop + 1) for chunk in chunks]
        drawn = random.choices(range(VOCAB), k=len(chunks))
        fed = Fed(range(len(chunks)), torch.tensor(drawn, dtype=torch.int64, device=DEVICE))
        for chunk in chunks:
            chunk.tokens = [*chunk.tokens, 0]
        if step % 2 == 0:
            tokens = random.choices(range(VOCAB), k=prompt)
            blocks = range(step // 2, len(pages[0]), requests)
            chunks.append(Chunk(str(step), tokens, prompt, 0, prompt, blocks, SamplingParams()))
            chunks[-1].lora_slot = adapter if step >= requests else None
        with _never_waiting():
            actual = replayed.logits(chunks, fed)
        known = [replace(chunk, synced=0) for chunk in chunks]
        for chunk, token in zip(known, drawn, strict=False):
            chunk.tokens = [*chunk.tokens[:-1], token]
        errors.append(relative_error(actual, eager.logits(known)))
    # The reference leaves the activations in floats, where the cuda kernels may quantize them.
    yield from _within("error", errors, 0.3 if quantization == "fp8" else TOLERANCES[dtype])


def model() -> Findings:
    """Against transformers: our own forward pass and one of modules, under the whole engine."""
    lengths, most = ((40, 3), 4) if SMALL else ((700, 300, 129, 40, 3, 1), 24)
    for family in "llama", "gpt2":
        oracle, prompts = (
            _random_model(family),
            [random.choices(range(VOCAB), k=n) for n in lengths],
        )
        with tempfile.TemporaryDirectory() as folder:
            oracle.save_pretrained(folder)
            loop = EngineLoop(*load(Path(folder), WHOLE_ENGINE))
        with loop:
            outputs = loop.generate(prompts, most, SamplingParams(temperature=0, logprobs=0))
        errors = []
        for prompt, scores in zip(prompts, outputs, strict=True):
            drawn = [score.token for score in scores]
            with torch.no_grad():
                logits = oracle(torch.tensor([prompt + drawn[:-1]])).logits[0, -most:]
            theirs, ours = logits.log_softmax(1), torch.tensor([score.logprob for score in scores])
            # Each token has the probability that they give it, which is their highest.
            errors += [
                relative_error(ours, e) for e in (theirs[range(most), drawn], theirs.amax(1))
            ]
        yield from _within(f"{family} error", errors, 1e-3)


def _random_model(family: str, small: bool = SMALL) -> Any:
    """With weights large enough that its output depends on the context."""
    hidden, heads, kv_heads = (16, 1, 1) if small else (512, 8, 2)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCAB,
        hidden_size=hidden,
        intermediate_size=2 * hidden,
        num_hidden_layers=2,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=1024,
        num_local_experts=2,
        initializer_range=hidden**-0.5,
        bos_token_id=None,
        eos_token_id=None,
    )
    random.seed(0)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def _within(name: str, errors: list[float], tolerance: float) -> Findings:
    worst = float(torch.tensor(errors).max())  # Python's `max` can pass over a NaN.
    yield name, f"{worst:.2g}"
    if not worst <= tolerance:
        raise RuntimeError(f"the {name} is over {tolerance}: {errors}")


@contextmanager
def _never_waiting() -> Iterator[None]:
    """Makes torch raise at whatever would wait for the GPU."""
    if not SMALL:
        torch.cuda.set_sync_debug_mode("error")
    yield
    if not SMALL:
        torch.cuda.set_sync_debug_mode("default")
