"""Embedders and rerankers, through the scheduler, against transformers on each input alone."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional
from transformers import AutoConfig, AutoTokenizer

from actors.config import EngineSettings, ModelSource, UnsupportedModelError
from actors.models.footprint import footprint
from actors.models.preflight import check_model
from actors.worker.loading import load
from benchmarks.scheduling import scheduler_for
from tests.fakes import make_request, run_all
from tests.pooling import NO, YES, alone, save_modules, save_tiny_pooling
from tests.tiny import DEFAULTS

SETTINGS = EngineSettings(device="cpu", kernels="reference", threads=1, kv_blocks=64)
WINDOWED = {"local_attention": 8, "cls_token_id": 3, "sep_token_id": 2}
BIDIRECTIONAL = {"use_bidirectional_attention": True, "sliding_window": 8, "head_dim": 8}
_random = random.Random(0)
INPUTS = [[_random.randrange(4, 257) for _ in range(length)] for length in (7, 70, 3, 33, 18)]
INPUTS[0][2] = 1  # Some models give no position to their padding token.


def run(runner, info, inputs, scheduler=None, **more):
    requests = [
        make_request(f"r{n}", tokens, 1, unsplit=() if info.pooling.causal else ((0, 99),), **more)
        for n, tokens in enumerate(inputs)
    ]
    return run_all(scheduler or scheduler_for(runner, info), runner, *requests)


def pooled(requests):
    return torch.tensor(np.array([np.frombuffer(each.pooled, "<f4") for each in requests]))


def assert_close(found, expected):
    torch.testing.assert_close(found, torch.stack([*expected]), atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("bert", {}),
        ("xlm-roberta", {}),
        ("distilbert", {"hidden_dim": 37}),
        ("mpnet", {}),
        ("modernbert", WINDOWED),
        ("gemma3_text", BIDIRECTIONAL),
    ],
)
def test_packed_inputs_get_the_embeddings_that_they_have_alone(tmp_path, family, fields):
    runner, info = load(save_tiny_pooling(tmp_path, family, **fields), SETTINGS)
    expected = [functional.normalize(x.mean(0), dim=0) for x in alone(tmp_path, "embed", INPUTS)]
    assert (info.pooling.dimensions, info.pooling.normalized) == (48, True)
    assert runner._model._packs
    for runner._model.grouped in False, True:  # as on a CPU, and as on a GPU
        assert_close(pooled(run(runner, info, INPUTS)), expected)


@pytest.mark.parametrize(
    ("family", "fields", "second"),
    [
        ("bert", {}, 2),
        ("xlm-roberta", {"type_vocab_size": 1}, 0),
        ("distilbert", {"hidden_dim": 37}, 0),
        ("modernbert", WINDOWED | {"classifier_pooling": "mean"}, 0),
        ("deberta-v2", {"relative_attention": True, "pooler_hidden_size": 48}, 0),
        ("qwen3", {}, 0),
        ("gpt2", {}, 0),
    ],
)
def test_a_classifier_reranks_by_the_sigmoid_of_its_logit(tmp_path, family, fields, second):
    runner, info = load(save_tiny_pooling(tmp_path, family, "rerank", **fields), SETTINGS)
    expected = alone(tmp_path, "rerank", INPUTS, second)
    assert info.pooling.task == info.settings.task == "rerank"
    assert_close(pooled(run(runner, info, INPUTS, second_segment=2)), map(torch.sigmoid, expected))


def test_the_sentence_transformers_files_are_followed(tmp_path):
    modes = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"
    pooling = {f"pooling_mode_{mode}": True for mode in (*modes, "lasttoken")}
    dense = {"in_features": 6 * 48, "out_features": 5, "activation_function": "torch.nn.Tanh"}
    save_modules(save_tiny_pooling(tmp_path), Pooling=pooling, Dense=dense)
    matrix = torch.linspace(-0.05, 0.05, 5 * 6 * 48).view(-1, 5).T.contiguous()
    weights = {"linear.weight": matrix, "linear.bias": torch.full((5,), 0.1)}
    save_file(weights, tmp_path / "Dense/model.safetensors")
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 70}')
    prompts = {"prompts": {"query": "Find: ", "document": ""}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    runner, info = load(tmp_path, SETTINGS)

    def expected(x):
        places = torch.arange(1.0, len(x) + 1)
        parts = x[0], x.amax(0), x.mean(0), x.sum(0) / len(x) ** 0.5, places @ x / places.sum()
        return torch.tanh(matrix @ torch.cat([*parts, x[-1]]) + 0.1)

    *fitting, overlong = run(runner, info, [*INPUTS, [5] * 71])
    assert_close(pooled(fitting), map(expected, alone(tmp_path, "embed", INPUTS)))
    assert "1 to 70 tokens" in overlong.error.message
    assert (info.pooling.default_prompt, info.pooling.normalized) == ("Find: ", False)
    assert info.pooling.prompts == prompts["prompts"]  # An empty one can be asked for, too.
    save_file(weights | {"linear.bias": torch.zeros(5)}, tmp_path / "Dense/model.safetensors")
    assert load(tmp_path, SETTINGS)[1].fingerprint != info.fingerprint


@pytest.mark.parametrize(("family", "fields"), [("qwen3", {}), ("gemma2", {"head_dim": 8})])
def test_a_decoder_embeds_in_chunks_and_from_a_cached_prefix(tmp_path, family, fields):
    save_tiny_pooling(tmp_path, family, pooling="lasttoken", tie_word_embeddings=False, **fields)
    runner, info = load(tmp_path, replace(SETTINGS, max_step_tokens=24, max_model_len=70))
    scheduler, inputs = scheduler_for(runner, info), [*INPUTS, INPUTS[1][:50]]
    requests = run(runner, info, inputs[:-1], scheduler) + run(runner, info, inputs[-1:], scheduler)
    expected = (functional.normalize(x[-1], dim=0) for x in alone(tmp_path, "embed", inputs))
    assert_close(pooled(requests), expected)
    assert requests[-1].standing().cached_tokens == scheduler.hits["acme", "device"] == 48


def test_a_decoder_reranks_by_its_answer_and_computes_the_query_once(tmp_path):
    folder, settings = save_tiny_pooling(tmp_path, "qwen3", "answer"), SETTINGS
    assert load(folder, settings)[1].pooling is None
    runner, info = load(folder, replace(settings, task="rerank"))
    inputs = [INPUTS[1][:64] + document for document in INPUTS]
    requests = run(runner, info, inputs)
    answers = (x[-1, [YES, NO]].softmax(0)[:1] for x in alone(folder, "answer", inputs))
    assert_close(pooled(requests), answers)
    assert sorted(each.cached_tokens for each in requests) == [0, 64, 64, 64, 64]
    assert info.pooling.template[0].endswith("that answer the query\n<Query>: ")


def test_a_rerankers_own_template_words_its_pairs(tmp_path):
    save_modules(save_tiny_pooling(tmp_path, "llama", "answer"), LogitScore={"true_token_id": YES})
    saved = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.linear.Identity"}
    saved |= {"prompts": {"task": "Judge."}, "default_prompt_name": "task"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(saved))
    with pytest.raises(UnsupportedModelError, match="roles query and document"):
        load(tmp_path, SETTINGS)
    folder = tmp_path.rename(tmp_path.with_name("templated"))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ 'Q' if m.role == 'query' }}<{{ m.content }}>{% endfor %}"
    )
    runner, info = load(folder, SETTINGS)
    assert (info.pooling.template, info.pooling.default_prompt) == (("<Judge.>Q<", "><", ">"), "")
    expected = (x[-1, [YES]] for x in alone(folder, "answer", INPUTS))
    assert_close(pooled(run(runner, info, INPUTS)), expected)


def test_an_input_that_fails_harms_no_other_in_its_step(tmp_path):
    runner, info = load(save_tiny_pooling(tmp_path), SETTINGS)
    first, bad, last = run(runner, info, [INPUTS[0], [4, 999], INPUTS[2]])
    assert bad.error.code == "failed"
    assert_close(pooled([first, last]), pooled(run(runner, info, [INPUTS[0], INPUTS[2]])))


CLASSIFIER = {"architectures": ["BertForSequenceClassification"]}


@pytest.mark.parametrize(
    ("family", "fields", "modules", "settings", "cause"),
    [
        ("bert", {}, None, {}, "set engine.task"),
        ("bert", {}, None, {"task": "rerank"}, "no head that gives a score"),
        ("bert", {}, {}, {"task": "generate"}, "encoder"),
        ("bert", CLASSIFIER, None, {}, "classifies into 2 labels"),
        ("bert", {}, {}, {"quantization": "int8"}, "quantization can't go with an encoder"),
        ("bert", {}, {"SpladePooling": None}, {}, "SpladePooling is not supported"),
        ("bert", {}, {"Pooling": None}, {}, "no Pooling/config.json"),
        ("bert", {}, {"Dense": {"activation_function": "os.system"}}, {}, "activation os.system"),
        ("qwen3", {}, {}, {"tensor_parallel": 2}, "tensor_parallel can't go with embedding"),
        ("qwen3", {}, {"Pooling": {"pooling_mode": "mean"}}, {}, "pooled by its last token"),
        ("t5", {}, {}, {}, "encoder-decoder can't embed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_configs_show_what_cant_be_served(tmp_path, family, fields, modules, settings, cause):
    AutoConfig.for_model(family, **DEFAULTS | fields).save_pretrained(tmp_path)
    if modules is not None:
        save_modules(tmp_path, **modules)
    with pytest.raises(UnsupportedModelError, match=cause):
        check_model(tmp_path, EngineSettings(**settings))


def test_a_modules_folder_cant_lie_outside_the_model(tmp_path):
    AutoConfig.for_model("bert").save_pretrained(tmp_path)
    (tmp_path / "modules.json").write_text('[{"type": "Pooling", "path": "../other"}]')
    with pytest.raises(UnsupportedModelError, match="not the name of a subfolder"):
        check_model(tmp_path, SETTINGS)


@pytest.mark.parametrize(
    ("name", "task", "length"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "embed", 256),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank", 512),
    ],
)
def test_real_models_on_the_cpu_kernels(name, task, length):
    folder = ModelSource(name).fetch()
    runner, info = load(folder, settings := EngineSettings(device="cpu", threads=1))
    texts = ["Berlin has 3.7 million people.", "Cats purr. " * 40]
    pairs = AutoTokenizer.from_pretrained(folder)(["How large is Berlin?"] * 2, texts)
    inputs, second = pairs.input_ids, pairs.token_type_ids[0].index(1) * (task == "rerank")
    expected = alone(folder, task, inputs, second)
    if task == "embed":
        expected = [functional.normalize(each.mean(0), dim=0) for each in expected]
    assert_close(pooled(run(runner, info, inputs, second_segment=second)), expected)
    facts = footprint(folder, settings)
    assert info.settings.max_model_len == facts["length"] == length
    assert facts["parameters"] // 10**6 == 22
