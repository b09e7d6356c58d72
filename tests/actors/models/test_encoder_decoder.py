"""Encoder-decoders through the real scheduler, against transformers."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from actors.config import EngineSettings, UnsupportedModelError
from actors.models import cross_attention
from actors.models.cross_attention import seq2seq_skeleton
from actors.protocol import SamplingParams
from actors.worker.loading import load
from tests.fakes import Greedy, Overlap, make_scheduler, output_of, run_all
from tests.seq2seq import greedy_answer, oracle, save_tiny_seq2seq, seq2seq_request

SETTINGS = EngineSettings(device="cpu", kv_blocks=32, threads=1)
FAMILIES = {
    "t5": {},
    "mt5": {"feed_forward_proj": "relu"},
    "bart": {},
    "mbart": {"scale_embedding": True},
    "marian": {"decoder_vocab_size": 257},
    "pegasus": {},
}


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 257), k=length)


@pytest.fixture(scope="module", params=["t5", "bart"])
def served(request, tmp_path_factory):
    folder = save_tiny_seq2seq(tmp_path_factory.mktemp("model"), request.param)
    return folder, *load(folder, SETTINGS)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_transformers(family, tmp_path):
    save_tiny_seq2seq(tmp_path, family, **FAMILIES[family])
    runner, info = load(tmp_path, SETTINGS)
    greedy, asked = Greedy(runner), seq2seq_request("a", text(21), info, 20)
    (done,) = run_all(make_scheduler(32), greedy, asked)
    decoded = torch.tensor([[*info.decoder_prefix, *output_of(done)[:-1]]])
    expected = oracle(tmp_path)(torch.tensor([text(21)]), decoder_input_ids=decoded).logits[0, -1]
    torch.testing.assert_close(greedy.logits[0], expected, atol=1e-4, rtol=1e-4)
    assert seq2seq_skeleton(tmp_path)[1] == (2, 4, 4, 16 if "t5" in family else 12)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_short_overlapping_steps_and_preemption_change_no_answer(served, kernels):
    folder, *_ = served
    runner, info = load(folder, replace(SETTINGS, kernels=kernels))
    inputs, scheduler = [text(n, n) for n in (1, 16, 17, 45)], make_scheduler(9, budget=7)
    asked = [seq2seq_request(str(len(each)), each, info, 36) for each in inputs]
    done = run_all(scheduler, runner, *asked, step=Overlap())
    assert [*map(output_of, done)] == [greedy_answer(folder, each, 36) for each in inputs]
    assert scheduler.preemptions.total()


def test_an_input_is_encoded_once_and_shared_with_no_other(served):
    (folder, runner, info), scheduler = served, make_scheduler(32)
    first, other, encoded = text(40), [*text(40)[:-1], 5], []
    encoder = runner._model._modules.get_encoder()
    with encoder.register_forward_hook(lambda *_: encoded.append(1)):
        for inputs, cached in ([first, first], [0, 40]), ([first], [40]), ([other], [0]):
            asked = [seq2seq_request(str(n), each, info, 20) for n, each in enumerate(inputs)]
            done = run_all(scheduler, runner, *asked)
            assert [each.standing().cached_tokens for each in done] == cached
            assert output_of(done[-1]) == greedy_answer(folder, inputs[-1], 20)
    assert len(encoded) == 2


def test_an_inputs_blocks_keep_nothing_of_their_last_owner(served):
    _, runner, info = served
    with torch.inference_mode():
        runner.pages.fill_(torch.nan)
    run_all(make_scheduler(32), runner, seq2seq_request("a", text(17), info, 1))
    assert runner.pages.transpose(0, 1).flatten(1).isfinite().all(1).sum() == 2


def test_a_repetition_penalty_counts_only_the_decoders_tokens(served):
    folder, runner, info = served
    tokens, sampling = [*range(3, 257)], SamplingParams(temperature=0, repetition_penalty=3.0)
    asked = seq2seq_request("a", tokens, info, 12, sampling=sampling)
    (done,) = run_all(make_scheduler(32), runner, asked)
    assert output_of(done) == greedy_answer(folder, tokens, 12, repetition_penalty=3.0)
    assert output_of(done) != greedy_answer(folder, tokens, 12)


def test_the_input_and_the_answer_may_each_fill_the_context(served):
    _, runner, info = served
    asked = seq2seq_request("a", text(24), info, 99)
    (done,) = run_all(make_scheduler(32, max_model_len=24), runner, asked)
    assert len(info.decoder_prefix) + done.generated == 24


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("whisper", "whose input isn't text"),
        ("t5gemma", "models of their own"),
        ("led", "AttentionInterface"),
        ("m2m_100", "positions"),
    ],
)
def test_other_encoder_decoders_are_refused_by_name_without_weights(family, cause, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match=f"{family} model can't be served: .*{cause}"):
        seq2seq_skeleton(tmp_path)


def test_quantization_is_refused_by_name(served):
    with pytest.raises(UnsupportedModelError, match=r"engine\.quantization can't go with"):
        load(served[0], replace(SETTINGS, quantization="int8"))


def test_a_decoder_whose_positions_go_unnoticed_is_caught_at_load(tmp_path, monkeypatch):
    monkeypatch.setattr(cross_attention.PagedDecoder, "_place", lambda *_: None)
    with pytest.raises(UnsupportedModelError, match="its logits are not its own"):
        load(save_tiny_seq2seq(tmp_path, "bart"), SETTINGS)
