"""Two Serve deployments that do nothing, with the options that ours have: the cost of Serve."""

from collections.abc import AsyncIterator
from typing import Any

from ray import serve
from starlette.requests import Request

from cluster.control import ray_serve


class Back:
    async def __call__(self, body: object) -> AsyncIterator[object]:
        yield body


class Front:
    def __init__(self, back: Any) -> None:
        self._back = back.options(stream=True)

    async def __call__(self, request: Request) -> object:
        return [item async for item in self._back.remote(await request.json())]


back = serve.deployment(Back).options(**ray_serve.options(0)).bind()
app = serve.deployment(Front).options(**ray_serve.options(0)).bind(back)
