"""The config's `jobs` section."""

from pkgutil import resolve_name
from typing import Annotated, Any, Self

from pydantic import Field, model_validator
from redis.asyncio import Redis

from cache.redis_results import RedisResults
from cache.results import MemoryResults, ResultStore
from cluster.validation import Duration, Model, Name, Positive, field_error


class JobsConfig(Model):
    store: Name = "redis"  # or memory, or `module:Class`
    store_options: dict[str, Any] = Field(default_factory=dict)
    result_ttl: Annotated[Duration, Field(ge=1, le=365 * 86_400)] = 86_400
    concurrency: Annotated[Positive, Field(le=100_000)] = 64
    max_tries: Annotated[Positive, Field(le=100)] = 5

    def open_store(self, redis: Redis, prefix: str) -> ResultStore:
        return RedisResults(redis, prefix) if self.store == "redis" else self._other_store()

    def _other_store(self) -> ResultStore:
        try:
            kind = MemoryResults if self.store == "memory" else resolve_name(self.store)
            store = kind(**self.store_options)
        except Exception as error:
            raise field_error("store", f"can't load {self.store!r}: {error!r}") from None
        if not isinstance(store, ResultStore):
            raise field_error("store", f"{self.store!r} lacks a method of ResultStore")
        return store

    @model_validator(mode="after")
    def _loads(self) -> Self:
        if self.store != "redis":
            self._other_store()
        elif self.store_options:
            raise field_error("store_options", "the redis store has none")
        return self
