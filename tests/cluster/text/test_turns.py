from functools import partial
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from cluster.text import turns
from cluster.text.turns import Turns
from cluster.text.windows import encode_texts

PARTS = ["<s>", "<s>>", "<|im_end|>", "<|im_", "</n>", " ", "  \n", "a", "ab", "é", "b " * 130]


def spaced(mark, **steps):
    """A SentencePiece kind of tokenizer, for which it matters where a text starts."""
    pieces = ["?", "▁", "a", "b", "▁a", "ab", "▁b"]
    merges = [("▁", "a"), ("a", "b"), ("▁", "b")]
    backend = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, merges, unk_token="?"))
    backend.add_special_tokens([mark, AddedToken("<s>>", normalized=False)])
    backend.add_tokens([AddedToken("</n>", normalized=True)])
    for name, step in steps.items():
        setattr(backend, name, step)
    return backend


@pytest.fixture(scope="module")
def backends(real_model):
    first = pre_tokenizers.Metaspace(prepend_scheme="first")
    legacy = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    marks = [AddedToken("<s>", normalized=False, **{f: True}) for f in ("lstrip", "rstrip")]
    made = [spaced(mark, pre_tokenizer=first) for mark in ("<s>", *marks)]
    made += [spaced("<s>", normalizer=legacy), Tokenizer.from_file(f"{real_model}/tokenizer.json")]
    return [(backend, Turns(backend, partial(encode_texts, backend))) for backend in made]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.sampled_from(PARTS), max_size=25).map("".join))
def test_the_parts_have_the_tokens_of_the_whole(backends, text):
    for backend, remembered in backends:
        whole = backend.encode(text, add_special_tokens=False).ids
        assert list(remembered.encode(text, b"")) == whole


def test_only_new_turns_are_tokenized_for_their_owner_and_old_ones_are_forgotten(monkeypatch):
    backend = Mock(wraps=spaced("<s>"))
    remembered, (a, b, c) = (
        Turns(backend, partial(encode_texts, backend)),
        ("<s>" + word * 300 for word in ("a", "b", "ab")),
    )

    def tokenized(text, owner=b"1"):
        remembered.encode(text, owner)
        return backend.encode_batch_fast.call_args.args[0]

    assert [tokenized(a + b), tokenized(a + b + c), tokenized(a, b"2")] == [[a, b], [c], [a]]
    assert [tokenized(a + "<s>b"), tokenized(a + "<s>b")] == [["<s>b"]] * 2  # too short to keep
    monkeypatch.setattr(turns, "REMEMBERED_BYTES", 2000)
    remembered = Turns(backend, partial(encode_texts, backend))
    assert [tokenized(part) for part in (b, c, c, b)] == [[b], [c], [], [b]]
