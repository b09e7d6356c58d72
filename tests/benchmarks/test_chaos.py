import subprocess
import sys

import pytest

from tests.servers import ROOT


@pytest.mark.timeout(600)
def test_two_nodes_keep_their_promises_through_every_fault():
    command = [sys.executable, "-m", "benchmarks.chaos", "--minutes", "0"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(run.stdout)
    assert run.returncode == 0, run.stderr
    assert all(f"{kind}: right" in run.stdout for kind in ("plain", "stream", "job"))
