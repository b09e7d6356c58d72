import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from cluster.config.tenants import TenantSettings
from cluster.errors import RequestError
from cluster.protocol.messages import parse_prompt
from cluster.protocol.options import Options
from cluster.requests.preprocessing import make_choices
from cluster.requests.request import GenerationRequest
from cluster.tenants.records import Tenant
from cluster.text.tokenizer import ServedModel, Tokenizer
from tests.fakes import make_model

TEMPLATE = (
    "{% if messages[0].role != 'user' %}{{ raise_exception('a user speaks first') }}{% endif %}"
    "<s> {{ messages[0].content }}"
)


@pytest.fixture
def order_of(tmp_path):
    backend = Backend(models.WordLevel({"?": 0, "<s>": 1, "hi": 3}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE).save_pretrained(
        tmp_path
    )
    tokenizer = Tokenizer({file.name: file.read_bytes() for file in tmp_path.iterdir()})
    info = make_model(10, frozenset({2, 7}), {"temperature": 0.6, "top_k": 20}, 8, 100)

    def make(prompt, default_max_tokens=None, **options):
        tenant, model = Tenant("acme", "1", TenantSettings()), ServedModel(info, tokenizer)
        kind = type("Asked", (Options,), {"DEFAULT_MAX_TOKENS": default_max_tokens})
        call = GenerationRequest(tenant, "", [parse_prompt(prompt)], kind.parse(options))
        return make_choices(call, model)[0].engine_request

    return make


def test_a_template_that_writes_bos_gets_no_second_one(order_of):
    assert order_of([{"role": "user", "content": "hi"}]).prompt == order_of("hi").prompt == [1, 3]


def test_a_templates_own_refusal_names_the_messages(order_of):
    with pytest.raises(RequestError, match=r"messages: .*a user speaks first"):
        order_of([{"role": "assistant", "content": "hi"}])


def test_the_generation_config_fills_only_what_the_caller_left_out(order_of):
    order = order_of("hi", top_k=0)
    assert (order.sampling.temperature, order.sampling.top_k, order.stop_ids) == (0.6, 0, {2, 7})
    assert order_of("hi", temperature=0).sampling.temperature == 0


def test_an_omitted_limit_is_the_doors_default_within_the_context(order_of):
    assert order_of([3] * 90).max_tokens == order_of([3] * 90, 16).max_tokens == 10
    assert order_of([3], 16).max_tokens == 16
