"""Compiling: whose turn it waits, and what is kept of it."""

import threading
from collections import Counter
from itertools import count

import pytest

from actors.config import export_tokenizer
from actors.worker import grammar
from actors.worker.grammar import GrammarError, Grammars
from actors.worker.preprocessor import RequestPreprocessor
from tests.fakes import make_model, make_request


def saying(word):
    return f'start: "{word}"'


@pytest.fixture(scope="module")
def files(real_model):
    return export_tokenizer(real_model)


@pytest.fixture
def grammars(files):
    return Grammars(files["tokenizer.json"], 49_152, {2})


@pytest.fixture
def compiled(monkeypatch):
    counts, compile = Counter(), Grammars._compile
    monkeypatch.setattr(
        Grammars, "_compile", lambda self, text: counts.update([text]) or compile(self, text)
    )
    return counts


def test_a_compile_waits_only_for_its_own_tenants_and_a_cancelled_one_is_skipped(
    files, compiled, monkeypatch
):
    release, compile = threading.Event(), Grammars._compile

    def stuck(self, text):
        assert text != saying("slow") or release.wait(30)
        return compile(self, text)

    def prepare(word, tenant):
        request = make_request(word, [1], tenant=tenant, grammar=saying(word))
        return preprocessor.prepare(request, lambda _: None)

    monkeypatch.setattr(Grammars, "_compile", stuck)
    preprocessor = RequestPreprocessor(make_model(49_152, {2}), lambda: files)
    preprocessor.warm_up()
    slow, dropped, last = (prepare(word, "acme") for word in ("slow", "dropped", "last"))
    assert prepare("quick", "other").result(30) is None
    assert dropped.cancel()
    assert not slow.done()
    release.set()
    assert last.result(30) is None
    assert list(compiled) == [saying(word) for word in ("quick", "slow", "last")]


def test_choices_share_one_compile_even_if_it_fails_and_copy_it_only_to_run(
    grammars, compiled, monkeypatch
):
    first, second = (grammars.matcher(saying("a")) for _ in range(2))
    monkeypatch.setattr(grammar, "KEPT_GROWTH_SECONDS", 999)
    first.allowed([])
    assert ["_matcher" in vars(each) for each in (first, second)] == [True, False]
    for _ in range(2):
        with pytest.raises(GrammarError):
            grammars.matcher("start: missing")
    assert set(compiled.values()) == {1}


@pytest.mark.parametrize(("bound", "value"), [("KEPT_GRAMMARS", 2), ("KEPT_CHARACTERS", 15)])
def test_a_tenant_neither_hits_nor_flushes_anothers_grammars(
    grammars, compiled, monkeypatch, bound, value
):
    monkeypatch.setattr(grammar, bound, value)
    for tenant, words in ("other", "a"), ("acme", "abcbc"), ("other", "a"), ("acme", "a"):
        for word in words:
            grammars.matcher(saying(word), tenant)
    assert compiled == {saying("a"): 3, saying("b"): 1, saying("c"): 1}


def test_a_grammar_whose_lexer_has_grown_is_not_kept(grammars, compiled, monkeypatch):
    grammars.matcher(saying("plain"))
    monkeypatch.setattr("actors.worker.grammar.time.thread_time", count().__next__)
    grammars.matcher(saying("grown")).allowed([])
    for word in "plain", "grown":
        grammars.matcher(saying(word))
    assert compiled == {saying("plain"): 1, saying("grown"): 2}
