"""Starts an engine in a process of its own, where nothing else competes for the GIL."""

import asyncio
import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from actors.config import EngineSettings, ModelSource
from actors.protocol import Hello

# Importing and loading make millions of objects that stay, and would scan them all often.
_PROGRAM = "import gc; gc.disable(); from actors.replica.engine_process import main; main()"
_GPUS = "CUDA_VISIBLE_DEVICES"


class EngineSpec(NamedTuple):
    source: ModelSource
    settings: EngineSettings
    host: str  # to listen on
    replica: str = ""
    pool: str = ""
    node: str = ""
    disk_root: Path | None = None


class EngineProcess:
    """It ends when this process does, since its standard input then closes."""

    def __init__(self) -> None:
        self.gpus = os.environ.get(_GPUS)
        self._replies, theirs = os.pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, str(theirs)],
            stdin=subprocess.PIPE,
            pass_fds=[theirs],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        os.close(theirs)

    async def start(self, spec: EngineSpec) -> Hello:
        """Raises `RuntimeError`, with the cause, if the engine can't start."""
        assert self.process.stdin
        os.write(self.process.stdin.fileno(), pickle.dumps(spec))
        with os.fdopen(self._replies, "rb") as replies:
            said = await asyncio.to_thread(replies.read)
        reply = (
            pickle.loads(said) if said else f"its process ended with status {self.process.wait()}"
        )
        if not isinstance(reply, Hello):
            raise RuntimeError(f"the engine can't start: {reply}")
        return reply

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


_own_engine = cache(EngineProcess)


def own_engine() -> EngineProcess:
    """Ray also calls this as a replica's process starts, so that torch and Serve load together.

    It names the replica's GPUs only later, and an engine from before then would see all of them.
    """
    if _own_engine().gpus != os.environ.get(_GPUS):
        _own_engine().kill()
        _own_engine.cache_clear()
    return _own_engine()
