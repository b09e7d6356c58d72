import json
import os
import subprocess
import sys

import pytest

from scripts import gpu_check

ABSENT = [
    "ray",
    "redis",
    "pydantic",
    "cachetools",
    "msgspec",
    "zmq",
    "llguidance",
    "pytest",
    "numba",
]


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is only built for Linux")
def test_every_part_passes_without_the_packages_that_a_gpu_machine_lacks(tmp_path, pytestconfig):
    hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    run = subprocess.run(
        [pytestconfig.rootpath / "scripts/gpu-check"],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable, "PYTHONPATH": path, "OUT": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    assert report["passed"]
    assert list(report["parts"]) == list(gpu_check.PARTS)
    assert all(part["findings"] for part in report["parts"].values())


def test_parts_that_fail_crash_or_hang_are_reported_and_the_rest_still_run(tmp_path, monkeypatch):
    scripts = {
        "machine": """echo '{"so far": 1}' > "$0"; echo the cause >&2; exit 3""",
        "kernels": "kill -KILL $$",
        "graphs": "sleep 600",
        "benchmark": "true",
    }
    monkeypatch.setattr(gpu_check, "PARTS", dict.fromkeys(scripts, 60) | {"graphs": 0.1})
    monkeypatch.setattr(gpu_check, "command", lambda name: ["sh", "-c", scripts[name]])
    path = tmp_path / "new" / "report.json"
    assert gpu_check.main([str(path)]) == 1
    report = json.loads(path.read_text())
    statuses = [part["status"] for part in report["parts"].values()]
    assert (report["passed"], statuses) == (False, ["failed", "crashed", "timed out", "passed"])
    failed = report["parts"]["machine"]
    assert (failed["findings"], failed["output"]) == ({"so far": 1}, "the cause\n")
