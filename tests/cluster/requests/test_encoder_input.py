"""The real flan-t5-small, from a request's options through an engine to its text."""

from concurrent.futures import wait

import pytest
from transformers import AutoTokenizer

from actors.config import EngineSettings, ModelSource, export_tokenizer
from actors.worker.loading import load
from cluster.config.tenants import TenantSettings
from cluster.errors import RequestError
from cluster.protocol.messages import parse_prompt
from cluster.protocol.options import Options
from cluster.protocol.results import extend
from cluster.requests.encoder_input import input_keys
from cluster.requests.preprocessing import make_choices, tenant_root
from cluster.requests.request import GenerationRequest
from cluster.tenants.records import Tenant
from cluster.text.tokenizer import ServedModel, Tokenizer
from tests.fakes import make_scheduler, step
from tests.seq2seq import greedy_answer

PROMPT = "translate English to German: The house by the old river is wonderful in the summer."
CHAT, TENANT = [{"role": "user", "content": PROMPT}], Tenant("acme", "1", TenantSettings())


class Flan:
    def __init__(self):
        self.folder = ModelSource("google/flan-t5-small").pinned().fetch()
        self.runner, info = load(self.folder, EngineSettings(device="cpu", kv_blocks=64, threads=1))
        self.model = ServedModel(info, Tokenizer(export_tokenizer(self.folder)))
        self.scheduler = make_scheduler()

    def choices(self, prompt=PROMPT, model=None, **options):
        options = Options.parse({"temperature": 0, "max_tokens": 24} | options)
        request = GenerationRequest(TENANT, "", [parse_prompt(prompt)], options)
        return make_choices(request, model or self.model)

    def run(self, choice):
        """The choice's deltas as one."""
        asked, deltas = choice.engine_request, []
        if asked.grammar:
            wait([self.runner.prepare(asked)])
        self.scheduler.add(asked)
        while self.scheduler.requests:
            for output in step(self.scheduler, self.runner):
                assert not output.error
                choice.count(output)
                deltas += filter(None, [choice.write(output, "replica")])
        for delta in deltas[1:]:
            extend(deltas[0], delta)
        return deltas[0]


@pytest.fixture(scope="module")
def flan():
    return Flan()


def test_it_answers_as_transformers_does_and_a_repeat_is_cached_whole(flan):
    tokenizer = AutoTokenizer.from_pretrained(flan.folder)
    tokens = tokenizer.encode(PROMPT)
    expected = greedy_answer(flan.folder, tokens, 24, eos_token_id=1)
    cold, warm = map(flan.run, flan.choices(n=2, cache_salt="new", logprobs=1))
    assert cold["token_ids"] == warm["token_ids"] == expected
    assert cold["text"] == tokenizer.decode(expected, skip_special_tokens=True)
    assert (cold["prompt_tokens"], cold["cached_tokens"]) == (len(tokens), 0)
    assert (warm["prompt_tokens"], warm["cached_tokens"]) == (len(tokens), len(tokens))
    for entry in cold["logprobs"][:-1]:
        assert cold["text"].startswith(entry["token"], entry["text_offset"])


def test_an_answer_goes_on_from_its_first_tokens(flan):
    whole, (choice,) = flan.run(*flan.choices()), flan.choices()
    begun = whole["token_ids"][:3]
    choice.resume([{"index": 0, "token_ids": begun, "finish_reason": None}])
    choice.engine_request.output = tuple(begun)
    assert flan.model.tokenizer.decode(begun) + flan.run(choice)["text"] == whole["text"]


def test_a_grammar_lets_the_first_word_be_the_models_own_token(flan):
    options = {"structured_outputs": {"choice": ["positive", "negative"]}}
    prompt = "Is this review positive or negative? I hated this film."
    answer = flan.run(*flan.choices(prompt, **options))
    assert (answer["text"], len(answer["token_ids"])) == ("negative", 2)


def test_a_chat_is_the_encoders_input_once_there_is_a_template(flan):
    files, template = export_tokenizer(flan.folder), "{{ messages[0].content }}{{ eos_token }}"
    model = ServedModel(flan.model.info, Tokenizer(files, template))
    assert flan.run(*flan.choices(CHAT, model))["text"] == flan.run(*flan.choices())["text"]


def test_inputs_that_differ_only_at_the_end_share_no_key(flan):
    inputs = [5] * 40, [5] * 39 + [6], [5] * 40 + [0]
    keys = [flan.choices(each)[0].engine_request.keys for each in inputs]
    assert len({key for each in keys for key in each}) == 9
    root = tenant_root(flan.model, TENANT, "", None)
    assert keys == [input_keys(root, each, flan.model.info) for each in inputs]


def test_an_input_may_fill_the_context_and_leave_the_answer_its_own(flan):
    for prompt, options in ([5] * 512, {}), ([5] * 600, {"truncate_prompt_tokens": -1}):
        asked = flan.choices(prompt, max_tokens=9999, **options)[0].engine_request
        assert (asked.encoder_tokens, asked.max_tokens) == (512, 511)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (PROMPT, {"echo": True}, "echo: can't go with an encoder-decoder"),
        (PROMPT, {"response_format": {"type": "json_object"}}, "no braces"),
        (CHAT, {}, "no chat template"),
        ([5] * 513, {}, "513 tokens > 512"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(flan, prompt, options, cause):
    with pytest.raises(RequestError, match=cause):
        flan.choices(prompt, **options)
