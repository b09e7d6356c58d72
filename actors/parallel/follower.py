"""The process of a rank other than 0. It neither schedules nor samples, and answers nothing."""

import gc
import logging
import os
import signal
import sys

from actors.models.checkpoint import Checkpoint
from actors.parallel.ranks import Follower
from actors.parallel.runner import FollowingRunner
from actors.worker.capacity import yield_to_others
from actors.worker.loading import load_parts

logger = logging.getLogger("ray.serve")


def _follow(rank: Follower) -> None:
    while True:
        method, *arguments = rank.share()
        if method == "load":
            folder, settings = arguments
            parts = load_parts(Checkpoint(folder), settings, rank.shard)
            runner = FollowingRunner(parts, rank)
            if settings.device == "cpu":
                yield_to_others()
            gc.freeze()
            gc.enable()
        else:
            getattr(runner, method)(*arguments)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for Serve, which lets us drain.
    rank = Follower(int(sys.argv[1]))
    logging.basicConfig(format=f"%(levelname)s %(asctime)s rank {rank.shard.rank} -- %(message)s")
    try:
        _follow(rank)
    except EOFError:  # The leader has ended.
        pass
    except Exception as error:
        logger.exception("This rank has failed.")
        rank.give_up(error)
    os._exit(1)  # Tidying up a process group would wait for the others.
