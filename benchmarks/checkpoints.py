"""What windows and recurrent states cost in reuse: a trace through the real scheduler and pool.

There is no model. The shapes are those of real ones, and a block stands for 512 tokens.
"""

import argparse
from itertools import repeat
from pathlib import Path

from actors.protocol import EngineRequest
from benchmarks.harness import report
from benchmarks.loads import BLOCK, Load
from benchmarks.scheduling import bare_scheduler, result_of
from cache.checkpoints import KVCacheSpec
from cache.keys import NO_PARENT, key_of
from cluster.bench.loads import read_trace

# With how many of its blocks fit in one of a model that has full attention in all those layers.
MODELS = {
    "full attention": (KVCacheSpec(), 1),
    "hybrid, like Qwen3.5 9B": (KVCacheSpec(state_blocks=3), 4),
    "windowed, like Gemma 3 12B": (KVCacheSpec(window_groups=5, window_blocks=2), 6),
    "the hybrid's attention layers alone": (KVCacheSpec(), 4),
}
SIZES = 1000, 4000, 16_000  # in blocks of the first


def reuse(load: Load, spec: KVCacheSpec, blocks: int) -> float:
    """The percentage of prompt tokens that aren't computed, with one request at a time."""
    now, cached = 0.0, 0
    limits = {"max_model_len": 1 << 20, "max_step_tokens": 256, "max_running": 1}
    scheduler = bare_scheduler(lambda: now, spec, kv_blocks=blocks, **limits)
    for call in load:
        now, keys = call.at, [key_of(NO_PARENT, [id]) for id in call.full_blocks]
        prompt = [call.ids[-1]] * call.length  # Only its end is read, to see if it is a repeat.
        request = scheduler.add(EngineRequest("", "default", prompt, NO_PARENT, keys, 1))
        while not request.finish_reason:
            plan = scheduler.schedule()
            scheduler.commit(plan, result_of(scheduler, plan, repeat(0)))
        scheduler.kv.take_events()
        cached += request.standing().cached_tokens // BLOCK * BLOCK
    return 100 * cached / sum(call.length for call in load)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    load = read_trace(parser.parse_args().trace)
    figures = {
        f"prompt tokens reused with the bytes of {size:,} blocks (%)": {
            name: [reuse(load, spec, size * ratio)] for name, (spec, ratio) in MODELS.items()
        }
        for size in SIZES
    }
    report("checkpoints", figures)


if __name__ == "__main__":
    main()
