"""Checks the engine on a GPU machine with no network, in eight minutes. On a CPU it runs small.

It needs only torch, transformers, numpy and Triton; set PYTHON to choose the interpreter. Each part
has a process and a time limit of its own. The exit status is 0 only if all of them passed.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

TOTAL_SECONDS = 470
# Each part's limit. The benchmark also gets what the others leave of the total.
PARTS = {"machine": 60, "compiler": 20, "kernels": 90, "weights": 70, "graphs": 100, "model": 90}
PARTS |= {"ranks": 100, "variants": 70, "benchmark": TOTAL_SECONDS}
KEPT_OUTPUT = 8000  # characters


def command(name: str) -> list[str]:
    """Given one more argument, the file for its findings. A crash prints a traceback too."""
    return [sys.executable, "-u", "-X", "faulthandler", "-m", "scripts.gpu_parts", name]


def run_part(name: str, limit: float, variables: dict[str, str]) -> dict[str, Any]:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        findings, log = Path(folder, "findings.json"), Path(folder, "log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*command(name), str(findings)],
                stdout=output,
                stderr=output,
                env=os.environ | variables | {"TMPDIR": folder},
                start_new_session=True,
            )
        try:
            code = process.wait(limit)
            status = "passed" if code == 0 else "failed" if code > 0 else "crashed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it started
        with contextlib.suppress(subprocess.TimeoutExpired):  # A hung driver can outlast a kill.
            process.wait(2)
        return {
            "status": status,
            "exit_code": process.returncode,
            "seconds": round(time.monotonic() - began, 1),
            "findings": json.loads(findings.read_text()) if findings.exists() else {},
            "output": log.read_text(errors="replace")[-KEPT_OUTPUT:],
        }


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    usual = Path(os.environ.get("OUT") or "benchmarks/results", "gpu-check.json")
    parser.add_argument(
        "report",
        nargs="?",
        type=Path,
        default=usual,
        help="gpu-check.json in $OUT or benchmarks/results",
    )
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    args = parser.parse_args(arguments)
    args.report.parent.mkdir(parents=True, exist_ok=True)
    parts: dict[str, dict[str, Any]] = {
        name: {"status": "not run"} for name in PARTS if name in ("machine", *args.only)
    }

    def save() -> bool:
        passed = all(part["status"] == "passed" for part in parts.values())
        args.report.write_text(json.dumps({"passed": passed, "parts": parts}, indent=2))
        return passed

    deadline, variables = time.monotonic() + TOTAL_SECONDS, {"HF_HUB_OFFLINE": "1"}
    for name in parts:
        save()  # so that there is a report even if this process is killed
        part = parts[name] = run_part(
            name, min(PARTS[name], deadline - time.monotonic()), variables
        )
        print(f"{name}: {part['status']} after {part['seconds']} s", flush=True)
        if part["status"] != "passed":
            print(part["output"], flush=True)
        if part["findings"].get("device") == "cpu":
            print("There is no GPU, so the rest runs small, and says nothing about one.")
            variables["TRITON_INTERPRET"] = "1"
    print(f"The report is in {args.report}.")
    return 0 if save() else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # ends the running part too
    sys.exit(main())
