"""A gateway's text path around a model that says what it is told to, if its grammar lets it."""

import asyncio
from functools import cache

import pytest
from transformers import AutoTokenizer

from actors.config import ModelInfo
from actors.protocol import EngineOutput
from actors.worker.grammar import Grammars
from cluster.config import SHIPPED
from cluster.config.tenants import TenantSettings
from cluster.protocol.results import join
from cluster.requests.preprocessing import make_choices
from cluster.tenants.records import Tenant
from cluster.text.tokenizer import ServedModel, Tokenizer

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
    def __init__(self, files, template):
        tokenizer, size = Tokenizer(files, TEMPLATES[template]), 49_216  # padded, as many are
        info = ModelInfo(
            "model", size, frozenset({EOS}), {}, "cpu", "cpu", "float32", 1, 16, 999, 0, 8192, 64,
            8, 150, 4096, "fair", "max_utilization",
        )  # fmt: skip
        self.model = ServedModel(info, tokenizer)
        self.grammars = Grammars(files["tokenizer.json"], size, {EOS})

    def choice(self, body):
        call = body.call(Tenant("acme", "1", TenantSettings()), "")
        return make_choices(call, self.model)[0]

    def tokens(self, text):
        return self.model.tokenizer.encode(text, special_tokens=False)

    def allows(self, body, text):
        """As the whole output. Forced text has only one tokenization, so masks aren't compared."""
        matcher = self.grammars.matcher(self.choice(body).order.grammar)._matcher
        return matcher.consume_tokens(self.tokens(text)) and matcher.is_accepting()

    def answer(self, body, text, reason="stop"):
        """The response, or the events of a stream."""
        choice, tokens = self.choice(body), self.tokens(text) + [EOS] * (reason == "stop")
        reasons = [None] * (len(tokens) - 1) + [reason]
        said = [
            choice.write(EngineOutput("r", [t], 0, r)) for t, r in zip(tokens, reasons, strict=True)
        ]
        if not body.stream:
            return body.whole(choice.call, "model", join(said))

        async def deltas():
            for delta in said:
                yield delta

        async def events():
            return [event async for event in body.events(choice.call, "model", deltas())]

        return asyncio.run(events())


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
