"""On the shared cluster's PYTHONPATH, so that a prompt or a file can hang, fail or slow steps."""

import os
import threading
import time
from pathlib import Path

from actors.engine.core import Engine
from actors.protocol import EngineError

POISON = [49_000, 49_001, 49_002]
real_step = Engine._step


def step(engine, plan):
    if any(new.tokens[:3] == POISON for new in plan.new):
        engine._stuck_seconds = 1
        threading.Event().wait()
    if Path(f"broken-{os.getpid()}").exists():
        for each in plan.scheduled:
            engine.scheduler.abort(each.id, EngineError("replica", "failed", "a step of replica"))
    if Path("slow").exists() and plan.scheduled:
        time.sleep(0.5)
    return real_step(engine, plan)


Engine._step = step
