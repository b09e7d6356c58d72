"""The engine on random weights of Llama-3-8B's shape, beside this device's measured limits.

Each figure is of the whole loop on the engine's thread, which samples with top-p and a penalty. A
decode step can't beat reading the weights and its KV once, nor a prefill its products at the rate
of one large matmul. The peer is transformers' continuous batching, which samples greedily.
"""

import argparse
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from actors.config import EngineSettings
from actors.protocol import SamplingParams
from actors.worker.loading import load
from benchmarks.engine import DECODE_STEPS, Case
from benchmarks.engine_loop import EngineLoop, InMemory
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


def add(loop: EngineLoop, context: int, most: int) -> str:
    sampling = SamplingParams(top_p=0.9, repetition_penalty=1.1, seed=random.getrandbits(32))
    return loop.add(random_tokens(context), most, sampling)


def ours(loop: EngineLoop, case: Case) -> float:
    """Tokens per second. Decodes are timed from when the last request has its first token."""
    began, most = time.perf_counter(), 10**6 if case.decodes else 1
    waiting, steps = {add(loop, case.context, most) for _ in range(case.requests)}, loop.steps()
    while waiting:
        prefilled, outputs = next(steps)
        waiting -= {output.request_id for output in outputs if output.token_ids}
    if not case.decodes:
        return case.requests * case.context / (prefilled - began)
    made = 0
    while made < case.requests * DECODE_STEPS:
        ended, outputs = next(steps)
        made += sum(len(output.token_ids) for output in outputs)
    loop.abort_all()
    return made / (ended - prefilled)


def mixed(loop: EngineLoop, clients: int, context: int, longest: int) -> float:
    """Output tokens per second, while requests keep ending and new prompts join the decodes."""
    lengths = random.Random(0).choices(range(1, longest + 1), k=3 * clients)
    for _ in range(clients):
        add(loop, context, lengths.pop())
    began, made, steps = time.perf_counter(), 0, loop.steps()
    while lengths:
        ended, outputs = next(steps)
        made += sum(len(output.token_ids) for output in outputs)
        while lengths and len(loop.open) < clients:
            add(loop, context, lengths.pop())
    loop.abort_all()
    return made / (ended - began)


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


def measure(tiny: bool, graphs: bool, peer: bool, repeats: int) -> Iterator[tuple[str, Any]]:
    """The conditions, and then each case's samples as soon as they are known."""
    on_gpu = torch.cuda.is_available()
    device, dtype = torch.device("cuda" if on_gpu else "cpu"), torch.bfloat16
    batch, context, prompt = (2, 16, 32) if tiny else (64, 1024, 4096)
    clients, short = (3, 8) if tiny else (256, 256)
    probe_bytes, probe_side = (1 << 16, 32) if tiny else (2 << 30, 8192)
    cases = {
        f"decode, batch {requests}, context {length}": Case(requests, length, decodes=True)
        for requests, length in [(1, context), (batch, context), (clients, short)]
    }
    cases[f"prefill, {prompt} tokens"] = Case(1, prompt, decodes=False)

    config = transformers.LlamaConfig(**(TINY if tiny else LLAMA_3_8B), eos_token_id=None)
    with device:
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    # The first requests decode while the last ones' prompts are computed.
    tokens = max(case.requests * (case.context + 8 * DECODE_STEPS) for case in cases.values())
    blocks = tokens // EngineSettings.block_size
    settings = EngineSettings(
        dtype="bfloat16", kv_blocks=blocks, threads=1, cuda_graphs=graphs, speculation=False
    )
    settings = settings if on_gpu else replace(settings, kernels="reference")  # needs no Numba
    began = time.perf_counter()
    runner, info = load(InMemory(model), settings)
    model = model if peer else None
    conditions = {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "tiny": tiny,
        "cuda_graphs": info.settings.cuda_graphs,
        "start_seconds": round(time.perf_counter() - began, 1),
    }
    yield "conditions", conditions

    def limit(case: Case) -> float:
        if not case.decodes:
            return matmul_rate(probe_side, dtype, device) / prefill_operations(config, case)
        steps = bandwidth(probe_bytes, device) / decode_bytes(config, case, dtype.itemsize)
        return case.requests * steps

    with EngineLoop(runner, info) as loop:
        for name, case in cases.items():
            sides: dict[str, Callable[[], float]] = {
                "warmfront": partial(ours, loop, case),
                "limit": partial(limit, case),
            }
            sides |= {"transformers": partial(theirs, model, case)} if peer else {}
            yield f"{name} (tokens/s)", alternate(sides, repeats)
        sides = {"warmfront": partial(mixed, loop, clients, short, short // 2)}
        name = f"mixed, {clients} clients, prompts of {short}"
        yield f"{name} (output tokens/s)", alternate(sides, repeats)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tiny", action="store_true", help="only try the script out, on any device"
    )
    parser.add_argument("--eager", action="store_true", help="turn CUDA graphs off")
    parser.add_argument("--no-peer", action="store_true", help="leave transformers out")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args(arguments)
    if not torch.cuda.is_available() and not args.tiny:
        parser.error("torch finds no GPU, and only --tiny runs without one")
    results = dict(measure(args.tiny, not args.eager, not args.no_peer, args.repeats))
    print(conditions := results.pop("conditions"))
    report("gpu", results, **conditions)


if __name__ == "__main__":
    main()
