"""The engine's own process, which its replica starts, and which ends when the replica does."""

import asyncio
import gc
import logging
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

import uvloop

from actors.config import export_tokenizer
from actors.models.checkpoint import Checkpoint
from actors.models.preflight import check_model
from actors.parallel.ranks import Leader
from actors.parallel.runner import load_on_ranks
from actors.protocol import PROTOCOL_VERSION, Hello, ReplicaInfo
from actors.replica.async_engine import AsyncEngine
from actors.replica.launch import EngineSpec
from actors.replica.link_server import LinkServer
from actors.replica.names import folder_of
from actors.worker import loading
from actors.worker.capacity import dismiss_helpers, yield_to_others
from cache.stores import DiskStore, MemoryStore, Store
from cache.tiers import DISK, HOST, Tiers

logger = logging.getLogger("ray.serve")


async def _start(spec: EngineSpec, reply: BinaryIO) -> Hello:
    check_model(spec.source.fetch_config(), spec.settings)  # before any weights are fetched
    folder = spec.source.fetch()
    export_tokenizer(folder)  # now, so that a broken one stops the start
    pids = [os.getpid()]
    if spec.settings.tensor_parallel == 1:
        runner, model = loading.load(folder, spec.settings)
    else:
        settings = loading.resolve(spec.settings, Checkpoint(folder))
        leader = Leader(settings, partial(_end_with_a_rank, reply))
        runner, model = load_on_ranks(leader, folder, settings)
        pids += [process.pid for process in leader.processes]
    runner.preprocessor.warm_up()
    runner.copier.reserve(model.settings.host_cache)
    info = ReplicaInfo(spec.replica, spec.node, os.getppid(), pids[0], spec.source, model, pids)
    tiers = _open_tiers(spec._replace(settings=model.settings), runner.copier.block_bytes)
    engine = AsyncEngine(info, runner, tiers, partial(export_tokenizer, folder))
    if model.settings.device == "cpu":
        engine.core.ask(yield_to_others)
        dismiss_helpers()
    return Hello(PROTOCOL_VERSION, LinkServer(engine, spec.host).address, model.fingerprint)


def _open_tiers(spec: EngineSpec, block_bytes: int) -> Tiers:
    stores: dict[int, tuple[Store, int]] = {}
    if spec.settings.host_cache:
        stores[HOST] = MemoryStore(), spec.settings.host_cache
    try:
        if spec.disk_root and spec.settings.disk_cache:
            stores[DISK] = DiskStore(spec.disk_root, folder_of(spec.pool)), spec.settings.disk_cache
    except OSError as error:
        logger.error("Running without a disk tier: %s", error)
    return Tiers(block_bytes, stores)


async def _serve(spec: EngineSpec, reply: BinaryIO) -> None:
    asyncio.get_running_loop().set_exception_handler(_end)
    with reply:
        try:
            pickle.dump(await _start(spec, reply), reply)
        except Exception as error:
            logger.exception("The engine can't start.")
            pickle.dump(f"{type(error).__name__}: {error}", reply)
            return
    gc.freeze()
    gc.enable()
    await asyncio.Event().wait()


def _end(_: object, context: dict[str, Any]) -> None:
    """An error that nobody expected, after which requests could hang. They go elsewhere instead."""
    logger.error("%s", context["message"], exc_info=context.get("exception"))
    if "never retrieved" not in context["message"]:  # That is of a call which was given up.
        os._exit(1)


def _end_with_a_rank(reply: BinaryIO, cause: str) -> None:
    logger.error("Ending the engine, since %s", cause)
    with suppress(ValueError, OSError):  # It is closed once the engine has started.
        os.write(reply.fileno(), pickle.dumps(cause))
    os._exit(1)


def _end_with_the_replica() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for Serve, which lets us drain.
    sys.setswitchinterval(0.0005)  # The link's thread has little to do, and must not wait to do it.
    logging.basicConfig(format="%(levelname)s %(asctime)s engine -- %(message)s")
    if not sys.stdin.buffer.peek():  # type: ignore[union-attr]
        return  # The replica has ended already.
    spec = pickle.load(sys.stdin.buffer)  # from a pipe that only the replica has
    threading.Thread(target=_end_with_the_replica, daemon=True).start()
    uvloop.run(_serve(spec, os.fdopen(int(sys.argv[1]), "wb")))
