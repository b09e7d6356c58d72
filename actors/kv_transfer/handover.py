"""Warm scaling: a new replica copies hot prefixes, and a leaving one passes its own on."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Sequence

from actors.kv_transfer.remote import TRANSFER_ERRORS
from cache.chains import Chain, Holder, copy_chain
from cache.checkpoints import is_branch

logger = logging.getLogger("ray.serve")

HANDOVER_SECONDS = 20.0
DONORS = 4  # at most, that a new replica asks


async def warm_up(own: Holder, donors: Sequence[Holder], tenant: str | None, blocks: int) -> None:
    """Take the hottest of what the donors have, until `blocks` are filled with it."""
    donors = list(donors[:DONORS])
    async with _limited("Warming up"):
        asked = [donor.hottest(tenant, blocks) for donor in donors]
        answers = zip(donors, await asyncio.gather(*asked, return_exceptions=True), strict=True)
        offers = [
            (c, donor) for donor, chains in answers if isinstance(chains, list) for c in chains
        ]
        for chain, donor in sorted(offers, key=lambda offer: -(offer[0].priority or 0)):
            if blocks > 0 and donor in donors:
                with _dropping(donor, donors):
                    blocks -= await copy_chain(chain, donor, own)


async def pull(own: Holder, donor: Holder, chain: Chain) -> None:
    async with _limited("Pulling a hot prefix"):
        with _dropping(donor, [donor]):
            await copy_chain(chain, donor, own)


async def hand_over(own: Holder, heirs: Sequence[Holder], blocks: int) -> None:
    """Deal the hottest prefixes out to the heirs. They keep those hotter than their own coldest."""
    heirs = list(heirs)
    async with _limited("Handing over"):
        for chain in await own.hottest(None, blocks) if heirs else ():
            # By an early block, so that a document and its questions stay together.
            *before, early = chain.keys[:4]
            if before and is_branch(early, before[-1]):  # Any heir's prefixes may need this window.
                for heir in list(heirs):
                    with _dropping(heir, heirs):
                        await copy_chain(chain, own, heir)
                continue
            while heirs:
                heir = heirs[early[0] % len(heirs)]
                with _dropping(heir, heirs):
                    await copy_chain(chain, own, heir)
                    break


@contextlib.asynccontextmanager
async def _limited(what: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(HANDOVER_SECONDS):
            yield
    except TimeoutError:
        logger.warning("%s stopped after %.0f s.", what, HANDOVER_SECONDS)


@contextlib.contextmanager
def _dropping(peer: Holder, peers: list[Holder]) -> Iterator[None]:
    """Go on without a peer that fails."""
    try:
        yield
    except TRANSFER_ERRORS as error:
        logger.warning("Leaving out a replica that didn't answer: %r", error)
        peers.remove(peer)
