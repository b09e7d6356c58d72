"""On the shared cluster's PYTHONPATH, so that a prompt or a file can hang, fail or slow steps."""

import os
import threading
import time
from pathlib import Path

from actors.engine.core import Engine

POISON = [49_000, 49_001, 49_002]
real_step = Engine._step


def step(engine, plan):
    if any(chunk.tokens[:3] == POISON for chunk in plan.chunks):
        engine._stuck_seconds = 1
        threading.Event().wait()
    if Path(f"broken-{os.getpid()}").exists():
        return engine._scheduler.fail(plan)
    if Path("slow").exists():
        time.sleep(0.5)
    return real_step(engine, plan)


Engine._step = step
