"""Every architecture in a real engine: each way to a warm prefix gives transformers' answer."""

import random
from itertools import count

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from actors.config import EngineSettings
from actors.kv_transfer.loader import Rate
from actors.protocol import Peer, SamplingParams
from actors.worker.loading import load
from cache.shares import Share
from tests.architectures import ARCHITECTURES
from tests.fakes import make_request
from tests.multimodal import make_chat, picture, save_tiny_multimodal
from tests.replicas import Replica
from tests.seq2seq import oracle as seq2seq_oracle
from tests.seq2seq import save_tiny_seq2seq, seq2seq_request
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.anyio
BLOCK, ANSWER = 8, 44
GREEDY = {"sampling": SamplingParams(temperature=0, logprobs=0)}
_ids = map(str, count())


def text(seed, length):
    return random.Random(seed).choices(range(3, 250), k=length)


class Decoder:
    def __init__(self, name, folder):
        family, overrides = ARCHITECTURES[name]
        self.folder = save_tiny_model(folder, family, **overrides)
        self.oracle = AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", experts_implementation="eager"
        )

    def request(self, tokens, info):
        return make_request(next(_ids), tokens, ANSWER, block_size=BLOCK, **GREEDY)

    def logits(self, tokens, output, info):
        return self.oracle(torch.tensor([tokens + output]), use_cache=False).logits


class Multimodal:
    """Its prompts have an image after their fifth token."""

    def __init__(self, name, folder):
        self.family, self.folder = name, save_tiny_multimodal(folder, name)
        self.oracle = AutoModelForImageTextToText.from_pretrained(folder)

    def chat(self, tokens):
        return make_chat(self.family, tokens[:5], picture(), tokens[5:])

    def request(self, tokens, info):
        return self.chat(tokens).request(next(_ids), ANSWER, BLOCK, **GREEDY)

    def logits(self, tokens, output, info):
        return self.oracle(**self.chat(tokens).inputs(output), use_cache=False).logits


class EncoderDecoder:
    def __init__(self, name, folder):
        self.folder = save_tiny_seq2seq(folder, name)

    def request(self, tokens, info):
        return seq2seq_request(next(_ids), tokens, info, ANSWER, **GREEDY)

    def logits(self, tokens, output, info):
        ids = torch.tensor([tokens]), torch.tensor([[*info.decoder_prefix, *output]])
        return seq2seq_oracle(self.folder)(ids[0], decoder_input_ids=ids[1]).logits


FAMILIES = dict.fromkeys(ARCHITECTURES, Decoder) | dict.fromkeys(["t5", "bart"], EncoderDecoder)
FAMILIES = [*FAMILIES.items(), *((n, Multimodal) for n in ("smolvlm", "gemma3", "qwen3_vl"))]


@pytest.mark.parametrize(("name", "kind"), FAMILIES)
async def test_warm_answers_equal_cold_ones_and_transformers(name, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(Rate, "beats", lambda *_: True)  # A tiny model computes too fast to lose.
    model, replicas, checked = kind(name, tmp_path / "model"), [], {}
    settings = EngineSettings(device="cpu", threads=1, block_size=BLOCK, kv_blocks=200)
    runner, info = load(model.folder, settings)

    async def start(**tiers):
        """One after another on the same pages, which are wiped."""
        if replicas:
            replicas.pop().stop()
        runner.pages.view(torch.uint8).fill_(255)
        replicas.append(Replica(runner, info, tmp_path / "blocks", max_step_tokens=50, **tiers))
        await replicas[0].offloader.set_shares({"acme": Share()})
        return replicas[0]

    async def ask(replica, tokens, **more):
        """The answer, and how many of the prompt's tokens were computed for it."""
        request = model.request(tokens, info)
        vars(request).update(more)
        outputs = await replica.outputs(request)
        output, _, _ = zip(*(each for new in outputs for each in new.logprobs), strict=True)
        if (both := (*tokens, *output)) not in checked:
            with torch.no_grad():
                checked[both] = model.logits(tokens, [*output[:-1]], info)[0, -ANSWER:].log_softmax(
                    1
                )
        scores = torch.tensor([each.logprob for new in outputs for each in new.logprobs])
        torch.testing.assert_close(scores, checked[both][range(ANSWER), output], atol=2e-3, rtol=0)
        torch.testing.assert_close(scores, checked[both].amax(1), atol=2e-3, rtol=0)
        return [*output], outputs[0].computed_tokens

    document = text(0, 100)
    first, whole = document + text(1, 30), kind is EncoderDecoder
    replica = await start(host=2000)
    answer, cold = await ask(replica, first)
    assert cold >= len(first)

    _, computed = await ask(replica, turn := first + answer + text(2, 10))
    assert computed == len(turn) if whole else computed <= 10 + 2 * BLOCK

    branches = [(await ask(replica, document + text(seed, 30)))[1] for seed in (3, 4)]
    assert branches == [130, 130] if whole else branches[1] < 30 + BLOCK
    assert info.cache.state_blocks or branches[0] == branches[1]

    replica.preempt_at(20)
    await ask(replica, document + text(5, 30))
    assert replica.scheduler.preemptions["acme"] == 1

    async def assert_warm(replica, source, **more):
        replica.scheduler.hits.clear()
        output, computed = await ask(replica, first, **more)
        assert (output, computed <= 2 * BLOCK) == (answer, True)
        assert max(replica.scheduler.hits, key=replica.scheduler.hits.get) == ("acme", source)

    await replica.evict_all()
    await assert_warm(replica, "host")

    replica = await start(disk=2000)
    await ask(replica, first)
    await replica.offloader.persist()
    replica = await start(disk=2000)
    peer = await replica.as_peer()
    await assert_warm(replica, "disk")

    replica = await start()
    replica.peer, keys = peer, model.request(first, info).keys
    await assert_warm(replica, "peer", peer=Peer("peer", peer.resumable(keys, info.cache)))
    replica.stop()
