"""Ends work that has lost its right to run: its tenant is gone or disabled, or its key is."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from cluster.errors import RequestError
from cluster.tenants.records import Tenant
from cluster.tenants.registry import Registry

T = TypeVar("T")


@dataclass(eq=False)
class Watch:
    check: Callable[[], None]
    # That cancels the task which entered. A generator must drop it before it yields, since that
    # task then runs its reader's code. From then on only `stop` and `error` end the work.
    interrupt: asyncio.Timeout | None
    stop: Callable[[], None] = lambda: None
    error: RequestError | None = None


class Watchdog:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._watches = registry, set[Watch]()

    @asynccontextmanager
    async def guard(self, tenant: Tenant, key: str, *, job: bool = False) -> AsyncIterator[Watch]:
        """Raises the reason, at once or from wherever the block is waiting."""
        timeout = asyncio.timeout(None)
        watch = Watch(lambda: self._registry.check(tenant, key, job=job), timeout)
        watch.check()
        self._watches.add(watch)
        try:
            async with timeout:
                yield watch
        except (TimeoutError, RequestError) as error:
            if watch.error and error is not watch.error:
                raise watch.error from None
            raise
        finally:
            self._watches.remove(watch)

    async def stream(self, tenant: Tenant, key: str, items: AsyncGenerator[T]) -> AsyncGenerator[T]:
        """`items`, under guard."""
        async with aclosing(items):
            while True:
                async with self.guard(tenant, key):
                    try:
                        item = await anext(items)
                    except StopAsyncIteration:
                        return
                yield item

    def sweep(self) -> None:
        """Call it when the tenants have changed, and often enough to notice that a key expired."""
        for watch in self._watches:
            try:
                watch.check()
            except RequestError as error:
                if watch.interrupt and not watch.error:
                    watch.interrupt.reschedule(0)
                watch.error = watch.error or error
            if watch.error:
                watch.stop()
