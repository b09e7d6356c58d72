"""The engine on random weights of Llama-3-8B's shape, beside this device's measured limits.

A decode step can't beat reading the weights and its KV once, nor a prefill its products at the rate
of one large matmul. The peer is transformers' continuous batching. Needs 16 GB of temporary disk.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from actors.config import EngineSettings
from actors.worker.loading import load
from benchmarks.engine import DECODE_STEPS, Case, ours
from benchmarks.harness import alternate, random_tokens, report

LLAMA_3_8B: dict[str, Any] = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
TINY = LLAMA_3_8B | {
    "vocab_size": 30_000,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """The mean of several runs, long enough together to hide the launches."""
    runs, wait = 20, torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    work()
    wait()
    began = time.perf_counter()
    for _ in range(runs):
        work()
    wait()
    return (time.perf_counter() - began) / runs


def bandwidth(size: int, device: torch.device) -> float:
    """Bytes per second: of reading, or of copying if that moves more."""
    source, target = torch.ones(2, size // 4, device=device)
    read, copy = seconds(source.sum, device), seconds(partial(target.copy_, source), device)
    return max(size / read, 2 * size / copy)


def matmul_rate(side: int, dtype: torch.dtype, device: torch.device) -> float:
    """Operations per second. The values are random, since a GPU clocks higher on zeros."""
    a, b = torch.randn(2, side, side, dtype=dtype, device=device)
    return 2 * side**3 / seconds(partial(torch.nn.functional.linear, a, b), device)


def layer_weights(config: Any) -> int:
    hidden, kv = config.hidden_size, config.num_key_value_heads * config.head_dim
    return int(hidden * (2 * hidden + 2 * kv + 3 * config.intermediate_size))


def decode_bytes(config: Any, case: Case, itemsize: int) -> int:
    """What one step must read: the layers, the head, and KV at the run's mean context."""
    kv = 2 * config.num_key_value_heads * config.head_dim * (case.context + DECODE_STEPS // 2)
    layers = config.num_hidden_layers * (layer_weights(config) + case.requests * kv)
    return int(layers + config.vocab_size * config.hidden_size) * itemsize


def prefill_operations(config: Any, case: Case) -> int:
    """For each token, with causal attention. Of the last layer, only QKV is needed."""
    hidden, kv = config.hidden_size, config.num_key_value_heads * config.head_dim
    layer = 2 * layer_weights(config) + 2 * hidden * case.context
    return int((config.num_hidden_layers - 1) * layer + 2 * hidden * (hidden + 2 * kv))


def theirs(model: Any, case: Case) -> float:
    """Tokens per second by the peer's own timestamps, which leave out its setting up."""
    # Enough that the first request is still decoding when the last one has begun.
    tokens = DECODE_STEPS + case.requests if case.decodes else 1
    pages = case.requests * ((case.context + tokens) // 256 + 2)
    outputs = model.generate_batch(
        [random_tokens(case.context) for _ in range(case.requests)],
        transformers.GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(
            num_blocks=2 * pages, max_batch_tokens=min(8192, case.requests * case.context)
        ),
        record_timestamps=True,
    ).values()
    moments = [output.timestamps for output in outputs]
    if [len(each or ()) for each in moments] != [tokens] * case.requests:
        raise RuntimeError("transformers' continuous batching failed: try --no-peer")
    prefilled = max(each[0] for each in moments)
    if not case.decodes:
        began = min(output.lifespan[0] for output in outputs)
        return float(case.requests * case.context / (prefilled - began))
    ended = min(each[-1] for each in moments)
    made = sum(prefilled < moment <= ended for each in moments for moment in each)
    return float(made / (ended - prefilled))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tiny", action="store_true", help="only try the script out, on any device"
    )
    parser.add_argument("--eager", action="store_true", help="turn CUDA graphs off")
    parser.add_argument("--no-peer", action="store_true", help="leave transformers out")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args(arguments)
    on_gpu = torch.cuda.is_available()
    if not on_gpu and not args.tiny:
        parser.error("torch finds no GPU, and only --tiny runs without one")
    device, dtype = torch.device("cuda" if on_gpu else "cpu"), torch.bfloat16
    batch, context, prompt = (2, 16, 32) if args.tiny else (64, 1024, 4096)
    probe_bytes, probe_side = (1 << 16, 32) if args.tiny else (2 << 30, 8192)
    cases = {
        f"decode, batch 1, context {context}": Case(1, context, decodes=True),
        f"decode, batch {batch}, context {context}": Case(batch, context, decodes=True),
        f"prefill, {prompt} tokens": Case(1, prompt, decodes=False),
    }

    config = transformers.LlamaConfig(**(TINY if args.tiny else LLAMA_3_8B), eos_token_id=None)
    with device:
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    blocks = batch * (context + 4 * DECODE_STEPS) // EngineSettings.block_size
    settings = EngineSettings(
        dtype="bfloat16", kv_blocks=blocks, threads=1, cuda_graphs=not args.eager
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        runner, info = load(Path(folder), settings)

    def limit(case: Case) -> float:
        if not case.decodes:
            return matmul_rate(probe_side, dtype, device) / prefill_operations(config, case)
        steps = bandwidth(probe_bytes, device) / decode_bytes(config, case, dtype.itemsize)
        return case.requests * steps

    results = {}
    for name, case in cases.items():
        sides: dict[str, Callable[[], float]] = {
            "warmfront": ours(runner, info, case),
            "limit": partial(limit, case),
        }
        peer = {} if args.no_peer else {"transformers": partial(theirs, model, case)}
        results[f"{name} (tokens/s)"] = alternate(sides | peer, args.repeats)
    hardware = torch.cuda.get_device_name() if on_gpu else "cpu"
    print(f"{hardware}, CUDA graphs {'on' if info.settings.cuda_graphs else 'off'}")
    report("gpu", results, device=hardware, tiny=args.tiny, cuda_graphs=info.settings.cuda_graphs)


if __name__ == "__main__":
    main()
