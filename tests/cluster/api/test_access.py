"""A server with no admin key. tests/cluster/live covers one that has."""

from types import SimpleNamespace

import httpx
import pytest
from starlette.responses import PlainTextResponse

from cluster.api.access import Gate
from cluster.config import Settings
from cluster.config.keys import hash_key
from cluster.tenants.records import Record
from cluster.tenants.registry import Registry


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("client", "headers", "status"),
    [
        ("127.0.0.1", {}, 200),
        ("::1", {"host": "[::1]:8000", "origin": "http://localhost:8000"}, 200),
        ("192.0.2.1", {}, 403),
        ("127.0.0.1", {"x-forwarded-for": "192.0.2.1"}, 403),
        ("127.0.0.1", {"forwarded": "for=192.0.2.1"}, 403),
        ("127.0.0.1", {"host": "localhost.example"}, 403),
        ("127.0.0.1", {"origin": "https://site.example"}, 403),
        ("127.0.0.1", {"origin": "null"}, 403),
    ],
)
async def test_only_direct_loopback_callers_are_answered(client, headers, status):
    gate = Gate(PlainTextResponse("in"), SimpleNamespace(settings=Settings()))
    transport = httpx.ASGITransport(gate, client=(client, 1))  # in this process: no socket
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        assert (await http.get("/v1/models", headers=headers)).status_code == status
        assert (await http.get("/health", headers=headers)).status_code == 200


def test_keys_are_indexed_by_hash_and_one_that_two_tenants_have_is_nobodys():
    one, both = hash_key("one"), hash_key("both")
    records = {
        "a": Record(fields={"api_keys": [one, both]}),
        "b": Record(fields={"api_keys": [both]}),
    }
    assert Registry(None, "", records, {}).key_owners == {one: "a", both: None}
