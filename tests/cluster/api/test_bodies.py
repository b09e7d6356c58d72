import json

import pytest

from cluster.api.bodies import MAX_BODY_BYTES, MAX_NESTING, limited
from cluster.errors import RequestError, TooLargeError

pytestmark = pytest.mark.anyio


async def read(*parts):
    waiting = [{"body": part, "more_body": n < len(parts)} for n, part in enumerate(parts, 1)]

    async def receive():
        return waiting.pop(0)

    checked = limited(receive, "/v1/completions", 0)
    return b"".join([(await checked())["body"] for _ in parts])


async def test_nesting_is_counted_across_parts_and_not_inside_strings():
    text = json.dumps([{"a": '\\"' + "[{" * 500 + "\\"}] * 500).encode()
    deepest = b"[" * MAX_NESTING, b"]" * MAX_NESTING
    assert (await read(text), await read(*deepest)) == (text, b"".join(deepest))
    with pytest.raises(RequestError, match="nested more than 256"):
        await read(b'{"a\\\\":', *deepest, b"}")


async def test_a_large_body_is_refused_by_its_declared_length_or_as_it_arrives():
    with pytest.raises(TooLargeError):
        limited(None, "/v1/completions", MAX_BODY_BYTES + 1)
    with pytest.raises(TooLargeError, match="16 MiB"):
        await read(b" " * MAX_BODY_BYTES, b" ")
