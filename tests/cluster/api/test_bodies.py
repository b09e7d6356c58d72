import pytest

from cluster.api.bodies import MAX_BODY_BYTES, limited
from cluster.errors import TooLargeError

pytestmark = pytest.mark.anyio


async def read(*parts):
    waiting = [{"body": part, "more_body": n < len(parts)} for n, part in enumerate(parts, 1)]

    async def receive():
        return waiting.pop(0)

    checked = limited(receive, "/v1/completions", 0)
    return b"".join([(await checked())["body"] for _ in parts])


async def test_a_large_body_is_refused_by_its_declared_length_or_as_it_arrives():
    with pytest.raises(TooLargeError):
        limited(None, "/v1/completions", MAX_BODY_BYTES + 1)
    with pytest.raises(TooLargeError, match="16 MiB"):
        await read(b" " * MAX_BODY_BYTES, b" ")
