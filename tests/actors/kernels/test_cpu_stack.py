import random

import pytest
import torch

from actors.config import EngineSettings
from actors.kernels.cpu.attention import plan_tasks
from actors.kernels.interface import Chunk, ForwardBatch
from actors.protocol import SamplingParams
from actors.worker.loading import load
from tests.tiny import save_tiny_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 3}
WINDOWS = {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1}


def plans():
    """Ten requests share 512 tokens or 256, and two share nothing. Then each decodes."""
    rng, free = random.Random(0), iter(range(40, 999))
    common = rng.choices(range(257), k=640)
    steps, decodes = [[Chunk("", common, 640, 0, 640, range(40), SamplingParams())], []], []
    for shared in [33, 0, 17, 40, 20, 32, 0, 39, 35, 36, 37, 38]:
        tokens = common[: 16 * shared] + rng.choices(range(257), k=rng.randrange(2, 40))
        blocks, stop = [*range(shared), next(free), next(free), next(free)], len(tokens)
        steps[1].append(Chunk("", tokens, stop, 16 * shared, stop - 1, blocks, SamplingParams()))
        decodes.append(Chunk("", tokens, stop, stop - 1, stop, blocks, SamplingParams()))
    return [*steps, decodes]


@pytest.mark.parametrize(("family", "config"), [("qwen2", {}), ("qwen3", WINDOWS)])
def test_one_call_and_shared_prefixes_change_no_bit_of_the_logits(tmp_path, family, config):
    folder = save_tiny_model(tmp_path, family, dtype="bfloat16", **SIZES, **config)

    def logits(plans, stacked=True, **settings):
        runner, _ = load(folder, EngineSettings(kv_blocks=99, sliding_windows="keep", **settings))
        assert bool(runner._model._stack) == ("kernels" not in settings)
        runner._model._stack = runner._model._stack if stacked else None
        return torch.cat([runner.logits(plan) for plan in plans])

    *prefills, decodes = together = plans()
    sharing = plan_tasks(ForwardBatch.pack(decodes, 16), 16).bounds
    assert sorted((stop - first for first, stop, _ in sharing)) == [1, 1, 2, 8]
    expected = logits([*prefills, *([c] for c in decodes)], False, threads=1)
    for threads in 1, 2:
        assert logits(together, threads=threads).equal(expected)
    reference = logits(together, kernels="reference")
    assert (expected - reference).abs().max() < 1e-4 * reference.abs().max()
