from unittest.mock import Mock, patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, pre_tokenizers

from cluster.text import windows
from tests.cluster.text.test_turns import PARTS, backends, spaced  # noqa: F401

RUNS = [*PARTS, "a" * 150, " " * 150, "1" * 100, "\N{FLAMINGO}" * 40, "鱻", "Hello, world. " * 9]
TEXTS = st.lists(st.sampled_from(RUNS), max_size=25).map("".join)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@seeded
@given(TEXTS)
def test_the_windows_have_the_tokens_of_the_whole(backends, text):  # noqa: F811
    with patch.multiple(windows, WINDOW=400, MARGIN=100, AT_ONCE=0):
        for backend, _ in backends:
            (tokens,) = windows.encode_texts(backend, [text])
            assert list(tokens) == backend.encode(text, add_special_tokens=False).ids


@seeded
@given(TEXTS)
def test_the_windows_have_the_text_of_the_whole(served, text):
    spacing = spaced("<s>", pre_tokenizer=pre_tokenizers.Metaspace(), decoder=decoders.Metaspace())
    with patch.multiple(windows, WINDOW=7):
        for backend in served.tokenizer.backend, spacing:
            tokens = backend.encode(text).ids
            whole = backend.decode(tokens, skip_special_tokens=False)
            assert "".join(windows.text_by_window(backend, tokens)) == whole


def test_a_text_is_given_up_soon_after_it_is_too_long_and_never_tokenized_whole(served):
    backend = Mock(wraps=served.tokenizer.backend)
    with pytest.raises(windows.TooManyTokensError):
        windows.encode_texts(backend, ["1" * 100 * windows.WINDOW], most=8192)
    sizes = [len(call.args[0][0]) for call in backend.encode_batch.call_args_list]
    assert sum(sizes) < 4 * windows.WINDOW
