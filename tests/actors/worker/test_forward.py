import pytest
import torch

from actors.config import EngineSettings
from actors.kernels.interface import Chunk
from actors.protocol import SamplingParams
from actors.worker.forward import Fed
from actors.worker.loading import load
from tests.tiny import save_tiny_model


class OnDevice(torch.Tensor):
    """Refuses whatever would wait for a GPU."""

    cpu = numpy = tolist = item = __array__ = __iter__ = None


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_fed_tokens_replace_their_chunks_own_in_a_mixed_step(tmp_path, family, kernels):
    def step(first, last):
        prompts = [first], [3, 4, 5], [6], [last]
        return [
            Chunk(str(block), tokens, 1, 0, len(tokens), [block], SamplingParams())
            for block, tokens in enumerate(prompts)
        ]

    settings = EngineSettings(device="cpu", kernels=kernels, kv_blocks=4, threads=1)
    forward = load(save_tiny_model(tmp_path, family), settings)[0].forward
    tokens = torch.tensor([7, 8]).as_subclass(torch.Tensor if kernels == "cpu" else OnDevice)
    actual = forward.logits(step(-9999, -9999), Fed([0, 3], tokens))
    assert torch.equal(actual, forward.logits(step(7, 8)))
    assert torch.equal(actual, forward.logits(step(7, 8), Fed([], tokens[:0])))
