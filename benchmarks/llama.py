"""Starts the peers' servers: llama-server, vLLM, and SGLang's router in front of several."""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

from benchmarks.cluster import START_SECONDS, free_port

SLOT_TOKENS = 1280


@contextlib.contextmanager
def llama_server(folder: Path, gguf: Path, flash: str, threads: int, slots: int) -> Iterator[str]:
    sizes = "-t", threads, "-tb", threads, "-np", slots, "-c", slots * SLOT_TOKENS
    with _serving("/health", folder / "llama-server", "-m", gguf, "-fa", flash, *sizes) as url:
        yield url


@contextlib.contextmanager
def vllm_server(python: Path, model: Path, dtype: str, threads: int, slots: int) -> Iterator[str]:
    command = python, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--dtype", dtype
    sizes = "--max-model-len", SLOT_TOKENS, "--max-num-seqs", slots, "--block-size", 32
    env = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": f"0-{threads - 1}"}
    with _serving("/health", *command, *sizes, **env) as url:
        yield url


@contextlib.contextmanager
def sglang_router(python: Path, workers: list[str]) -> Iterator[str]:
    command = python, "-m", "sglang_router.launch_router", "--policy", "cache_aware"
    private = "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()
    with _serving("/readiness", *command, *private, "--worker-urls", *workers) as url:
        yield url


@contextlib.contextmanager
def _serving(probe: str, *words: object, **env: str) -> Iterator[str]:
    url, deadline = f"http://127.0.0.1:{(port := free_port())}", time.monotonic() + START_SECONDS
    command = [*map(str, words), "--host", "127.0.0.1", "--port", str(port)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=os.environ | env, stdout=quiet, stderr=quiet) as server:
        try:
            while not _answers(url + probe):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"this didn't start: {' '.join(command)}")
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


def _answers(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url).is_success
    return False
