"""A gateway's text path around a model that says what it is told to, if its grammar lets it."""

from functools import cache

import pytest
from transformers import AutoTokenizer

from actors.protocol import EngineOutput
from actors.worker.grammar import Grammars
from cluster.config import SHIPPED
from cluster.config.tenants import TenantSettings
from cluster.protocol.results import join
from cluster.requests.preprocessing import make_choices
from cluster.requests.request import GenerationRequest
from cluster.tenants.records import Tenant
from cluster.text.tokenizer import ServedModel, Tokenizer
from tests.fakes import make_model

EOS = 2
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CHATML = (SHIPPED / "chatml-tools.jinja").read_text()
TEMPLATES = {
    "own": None,
    "hermes": CHATML,
    "thinking": CHATML
    + "{{ '<think>' if opened }}{{ '<think></think>' if enable_thinking is false }}",
    "llama": "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
    '{% for c in m.tool_calls %}{"name": "{{ c.function.name }}", "parameters": {}}{% endfor %}'
    "{% endfor %}",
    "other": "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
    "{% for c in m.tool_calls %}<function={{ c.function.name }}>{% endfor %}{% endfor %}",
}


class Scripted:
    def __init__(self, files, template, size=49_216, **settings):  # padded, as many are
        tokenizer = Tokenizer(files, TEMPLATES.get(template, template), **settings)
        info = make_model(size, frozenset({EOS}), {})
        self.model = ServedModel(info, tokenizer)
        self.grammars = Grammars(files["tokenizer.json"], size, {EOS})

    def choice(self, body, **terms):
        call = GenerationRequest.of(body, Tenant("acme", "1", TenantSettings(**terms)), "")
        return make_choices(call, self.model)[0]

    def tokens(self, text):
        return list(self.model.tokenizer.encode(text, special_tokens=False))

    def allows(self, body, text):
        """As the whole output. Forced text has only one tokenization, so masks aren't compared."""
        matcher = self.grammars.matcher(self.choice(body).engine_request.grammar)._matcher
        return matcher.consume_tokens(self.tokens(text)) and matcher.is_accepting()

    def answer(self, body, text, reason="stop"):
        """The response, or the events of a stream."""
        choice, tokens = self.choice(body), self.tokens(text) + [EOS] * (reason == "stop")
        reasons = [None] * (len(tokens) - 1) + [reason]
        said = []
        for token, last in zip(tokens, reasons, strict=True):
            said.append(choice.write(EngineOutput("id", [token], last), "r"))
            if said[-1]["finish_reason"]:
                break
        if not body.stream:
            return body.whole(choice.request.head("model"), join(said))

        writer = body.writer(choice.request.head("model"))
        return [*writer.opening(), *(e for d in said for e in writer.add(d)), *writer.closing()]


@pytest.fixture(scope="session")
def scripted(real_model, tmp_path_factory):
    """`marks` says whether the tags are plain text, added tokens, or special ones."""

    @cache
    def files(marks):
        folder, tokenizer = (
            tmp_path_factory.mktemp(marks),
            AutoTokenizer.from_pretrained(real_model),
        )
        tokenizer.add_tokens(MARKS * (marks != "text"), special_tokens=marks == "special")
        tokenizer.save_pretrained(folder)
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    return cache(lambda template="hermes", marks="text": Scripted(files(marks), template))
