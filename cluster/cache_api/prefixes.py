"""A tenant's view of its own cache. These calls ask the replicas, which are the truth."""

import asyncio
import contextlib
import time
from array import array
from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypedDict

from actors.kv_transfer.remote import TRANSFER_ERRORS
from actors.protocol import Image
from cache.chains import Chain
from cache.keys import NO_PARENT, BlockHash, block_keys, root_key
from cache.sealing import BATCH_BYTES, BadBlockError, seal, unseal
from cache.tiers import TIER_NAMES
from cluster import offload
from cluster.cache_api.tree import Node, build_tree
from cluster.errors import RequestError, UnavailableError
from cluster.pools.fleet import Fleet, Member
from cluster.protocol.messages import Prompt
from cluster.protocol.options import Namespace
from cluster.requests.encoder_input import input_keys, usable
from cluster.requests.images import fetch_images
from cluster.requests.preprocessing import adapter_of, tenant_root, tokenize
from cluster.tenants.records import Tenant
from cluster.text.tokenizer import ServedModel

STEP_SECONDS = 30.0  # for a call that a replica answers between two steps


class Holding(TypedDict):
    replica: str
    cached_tokens: int
    tiers: dict[str, int]  # tokens in each


class Found(TypedDict):
    prompt_tokens: int
    cached_tokens: int
    replicas: list[Holding]  # those that have any of it, best first


class Prefix(TypedDict):
    tokens: list[int]
    payloads: list[bytes]  # one per block, and then those of its checkpoint


class Hashed(NamedTuple):
    tokens: "array[int]"
    keys: list[BlockHash]
    portable: list[BlockHash]  # of the model and adapter alone, and so equal in every cluster


class Place(NamedTuple):
    key: BlockHash
    parent: BlockHash
    depth: int


class Scope(NamedTuple):
    """One tenant's cache of one model."""

    tenant: Tenant
    key: str  # of the model
    model: ServedModel


class CacheApi:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def query(
        self, tenant: Tenant, prompts: Iterable[Prompt], asked: Namespace
    ) -> list[Found]:
        scope = await self._scope(tenant, asked.model)
        model, hashed = scope.model, await self._hash(scope, prompts, asked)
        chains = [each.keys for each in hashed]
        located = await self._ask_all(scope, "locate", chains)
        answers = []
        for index, (tokens, *_) in enumerate(hashed):
            holdings = [_holding(id, at[index], model, len(tokens)) for id, at in located.items()]
            holdings.sort(key=lambda holding: -holding["cached_tokens"])
            holdings = [holding for holding in holdings if holding["cached_tokens"]]
            cached = holdings[0]["cached_tokens"] if holdings else 0
            answers.append(
                Found(prompt_tokens=len(tokens), cached_tokens=cached, replicas=holdings)
            )
        return answers

    async def tree(self, tenant: Tenant, model: str | None = None) -> list[Node]:
        scope = await self._scope(tenant, model)
        entries, size = (
            await self._ask_all(scope, "entries", tenant.name),
            scope.model.settings.block_size,
        )
        return await offload.in_thread(tenant.name, build_tree, entries, size)

    async def read(self, tenant: Tenant, prompt: Prompt, asked: Namespace) -> Prefix:
        scope = await self._scope(tenant, asked.model)
        ((tokens, keys, portable),) = await self._hash(scope, [prompt], asked, moves=True)
        model, spec = scope.model, scope.model.info.cache
        holder, blocks = await self._warmest(scope, keys, self._holders(scope))
        wanted, sealed = _places(model, keys[:blocks]), list[bytes]()
        with contextlib.suppress(*TRANSFER_ERRORS):  # What was read so far may be a prefix too.
            ids = [place.key for place in wanted]
            while holder and (batch := await holder.client.rpc("export", ids, len(sealed))):
                sealed += batch
        whole = len(keys) if model.info.decoder_prefix else len(wanted) if spec.branches else 0
        sealed = sealed if len(sealed) >= whole else []
        moved = _places(model, portable[:blocks])
        return Prefix(
            tokens=list(tokens[: min(blocks, len(sealed)) * model.settings.block_size]),
            payloads=await offload.in_thread(tenant.name, _reseal, model, sealed, wanted, moved),
        )

    async def write(
        self, tenant: Tenant, prompt: Prompt, payloads: object, asked: Namespace
    ) -> Holding:
        if prompt == [] == payloads:  # what `read` gives on a miss
            return Holding(replica="", cached_tokens=0, tiers=dict.fromkeys(TIER_NAMES, 0))
        _, key, model = scope = await self._scope(tenant, asked.model)
        ((tokens, keys, portable),) = await self._hash(scope, [prompt], asked, moves=True)
        if not isinstance(payloads, list) or not all(isinstance(p, bytes) for p in payloads):
            raise RequestError("should be the list of bytes that read_cache gave", param="payloads")
        places, spec = _places(model, keys), model.info.cache
        if len(payloads) > len(places) or (spec.branches and len(payloads) < len(places)):
            message = f"there are {len(payloads)}, and the tokens fill {len(places)} blocks"
            raise RequestError(message, param="payloads")
        moved = _places(model, portable)
        sealed = await offload.in_thread(tenant.name, _reseal, model, payloads, moved, places)
        pool = await self._fleet.wait_for_pool(tenant.name, key)
        if not (target := (await self._warmest(scope, keys, pool.members()))[0]):
            raise UnavailableError("no replica answered")
        step = max(1, BATCH_BYTES // _block_bytes(model))
        try:
            for start, path in spec.paths(keys):
                chain = Chain(tenant.name, tenant.generation, keys[:start] + path)
                own, sealed = sealed[: len(path)], sealed[len(path) :]
                for at in range(0, len(own), step):
                    await target.client.rpc("insert", chain, start + at, own[at : at + step])
            held = len((await target.client.rpc("locate", [keys]))[0])
        except TRANSFER_ERRORS as error:
            raise UnavailableError(f"the replica didn't take the blocks: {error}") from None
        target.inflight.remember(keys[:held], time.monotonic())
        return _holding(target.info.id, [0] * held, model, len(tokens))

    async def _scope(self, tenant: Tenant, name: str | None) -> Scope:
        spec = self._fleet.registry.resolve(tenant, name)
        _check_caches(spec.name, self._fleet.known(spec.key))  # rather than wake it for nothing
        model = (await self._fleet.wait_for_pool(tenant.name, spec.key)).model()
        _check_caches(spec.name, model)
        return Scope(tenant, spec.key, model)

    def _holders(self, scope: Scope) -> dict[str, Member]:
        return self._fleet.holders(scope.tenant.name, scope.model.info, scope.key)

    async def _hash(
        self, scope: Scope, prompts: Iterable[Prompt], asked: Namespace, *, moves: bool = False
    ) -> list[Hashed]:
        """Only a prefix that `moves` gets portable keys."""
        tenant, _, model = scope
        large = offload.is_large((asked, prompts if moves else ()))
        aside = partial(offload.in_thread, tenant.name, large=large)
        if model.fetches_images:
            prompts = await aside(list, prompts)
            await fetch_images(tenant.name, list(prompts), model)
        adapter, info = await aside(adapter_of, model, tenant, asked), model.info
        root, digest = (
            tenant_root(model, tenant, asked.cache_salt, adapter),
            adapter and adapter.digest,
        )
        portable = root_key(
            fingerprint=info.fingerprint, tenant="", generation="", adapter=digest or ""
        )

        def keys_of(
            start: BlockHash, tokens: list[int], images: Iterable[Image]
        ) -> list[BlockHash]:
            if info.decoder_prefix:
                return input_keys(start, tokens, info)
            return block_keys(start, tokens, info.settings.block_size, images)

        def hash_one(prompt: Prompt) -> Hashed:
            whole = tokenize(model, prompt, asked, info.settings.max_model_len + 1, tenant, root)
            moved = keys_of(portable, *whole) if moves else []
            return Hashed(array("I", whole.tokens), keys_of(root, *whole), moved)

        return await aside(list, map(hash_one, prompts))

    async def _warmest(
        self, scope: Scope, keys: list[BlockHash], among: dict[str, Member]
    ) -> tuple[Member | None, int]:
        """And how many of the blocks it could reuse."""
        located = await self._ask_all(scope, "locate", [keys])
        ranks = {
            id: (len(located[id][0]), -among[id].inflight.requests) for id in located.keys() & among
        }
        best = max(ranks, key=ranks.__getitem__, default=None)
        return (among[best], ranks[best][0]) if best else (None, 0)

    async def _ask_all(self, scope: Scope, method: str, *args: object) -> dict[str, Any]:
        """The answers of the replicas that give one."""
        answers: dict[str, Any] = {}

        async def ask_one(member: Member) -> None:
            with contextlib.suppress(*TRANSFER_ERRORS):
                async with asyncio.timeout(STEP_SECONDS):
                    answers[member.info.id] = await member.client.rpc(method, *args)

        await asyncio.gather(*map(ask_one, self._holders(scope).values()))
        return answers


def _check_caches(name: str, model: ServedModel | None) -> None:
    if model and model.info.pooling and not model.info.pooling.causal:
        raise RequestError(f"{name!r} is an encoder, which keeps no cache", param="model")


def _holding(replica: str, tiers: list[int], model: ServedModel, length: int) -> Holding:
    """Of a prompt with that many tokens. An encoder's input counts whole or not at all."""
    size = model.settings.block_size
    cached = usable(len(tiers) * size, length if model.info.decoder_prefix else 0)
    tokens = dict.fromkeys(TIER_NAMES, 0)
    if cached:
        tokens = {name: tiers.count(tier) * size for tier, name in enumerate(TIER_NAMES)}
        tokens[TIER_NAMES[tiers[-1]]] -= len(tiers) * size - cached  # an input's padding
    return Holding(replica=replica, cached_tokens=cached, tiers=tokens)


def _block_bytes(model: ServedModel) -> int:
    return model.settings.kv_cache // model.settings.kv_blocks


def _places(model: ServedModel, keys: list[BlockHash]) -> list[Place]:
    """Of a prefix's blocks, and then of its checkpoint's."""
    return [
        Place(key, parent, depth)
        for start, path in model.info.cache.paths(keys)
        for depth, (parent, key) in enumerate(
            pairwise([keys[start - 1] if start else NO_PARENT, *path]), start
        )
    ]


def _reseal(
    model: ServedModel, blocks: list[bytes], old: list[Place], new: list[Place]
) -> list[bytes]:
    resealed = []
    for index, block in enumerate(blocks):
        try:
            payload = unseal(block, old[index].key, _block_bytes(model))
        except BadBlockError as error:
            raise RequestError(str(error), param=f"payloads.{index}") from None
        resealed.append(seal(*new[index], payload))
    return resealed
