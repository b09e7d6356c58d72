"""The parts of `scripts/gpu-check`. Each yields what it finds, and raises if that is wrong.

Imports wait for the part that needs them, so that a broken package fails only its own.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeAlias

Findings: TypeAlias = Iterator[tuple[str, Any]]

SMALL = os.environ.get("TRITON_INTERPRET") == "1"


def machine() -> Findings:
    import torch

    yield "device", torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    yield "python", platform.python_version()
    for package in "torch", "transformers", "triton", "numpy":
        yield package, version(package)
    if not torch.cuda.is_available() and shutil.which("nvidia-smi"):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
        if listed.startswith("GPU"):
            raise RuntimeError(f"torch can't use this machine's GPU: {listed}")


def compiler() -> Findings:
    """Triton builds its launchers as it runs, with the compiler that it finds in this way."""
    found = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    yield "compiler", found
    if SMALL:  # Its interpreter builds nothing.
        return
    if not found:
        raise RuntimeError("Triton needs a C compiler: install gcc, or set CC")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text("#include <Python.h>\nint probe(void) { return 0; }\n")
        headers = sysconfig.get_path("include")
        subprocess.run(
            [found, "-shared", "-fPIC", "-I", headers, "probe.c"], cwd=folder, check=True
        )


def ranks() -> Findings:
    import torch

    yield "GPUs", (count := torch.cuda.device_count())
    if count == 1:
        yield "skipped", "two ranks need two GPUs"
    else:
        yield from import_module("scripts.gpu_ranks").compare()


def benchmark() -> Findings:
    from benchmarks.gpu import measure

    yield from measure(tiny=SMALL, graphs=True, peer=False, repeats=1 if SMALL else 3)


def main(name: str, target: str) -> None:
    module = "scripts.gpu_weights" if name == "weights" else "scripts.gpu_comparisons"
    part = globals().get(name) or getattr(import_module(module), name)
    findings, draft = {}, Path(f"{target}.draft")
    for key, value in part():  # saved as they come, since the part may be killed
        findings[key] = value
        draft.write_text(json.dumps(findings))
        draft.replace(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
