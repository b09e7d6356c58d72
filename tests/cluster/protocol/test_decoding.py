import json
import tracemalloc

import pytest

from cluster.errors import RequestError
from cluster.protocol.completions import ChatBody
from cluster.protocol.decoding import MAX_NESTING, decode

MAX_VALUES = 500_000


def test_nesting_and_values_are_not_counted_inside_strings():
    quoted = {"a": [{"b": '\\"' + "[{" * 500 + "\\"}] * 500}
    assert decode(json.dumps(quoted).encode(), 1503) == quoted
    with pytest.raises(RequestError, match="more than 1,502 strings, arrays and objects"):
        decode(json.dumps(quoted).encode(), 1502)
    deepest = b"[" * (MAX_NESTING - 1) + b"]" * (MAX_NESTING - 1)
    assert decode(b'{"a": %s}' % deepest, MAX_VALUES)
    with pytest.raises(RequestError, match="nested more than 256"):
        decode(b'{"a\\\\": [%s]}' % deepest, MAX_VALUES)


@pytest.mark.parametrize(
    ("field", "item"), [("prompt", b"[1]"), ("messages", b"1"), ("stop", b"1"), ("tools", b"1")]
)
def test_a_body_of_many_values_or_faults_is_refused_in_little_memory(field, item):
    body = b'{"%s": [%s]}' % (field.encode(), b",".join([item] * (MAX_VALUES + 1)))
    tracemalloc.start()
    with pytest.raises(RequestError):
        decode(body, MAX_VALUES, ChatBody)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15 * len(body)


def test_neither_an_encoding_nor_a_calls_arguments_hide_values_from_the_count():
    with pytest.raises(RequestError, match="UTF-8"):
        decode('{"a": 1}'.encode("utf-16"), MAX_VALUES)
    call = {"function": {"name": "f", "arguments": json.dumps([[]] * 1000)}}
    with pytest.raises(RequestError, match="messages: their calls' arguments"):
        ChatBody.read({"messages": [{"role": "assistant", "tool_calls": [call]}] * 501})
