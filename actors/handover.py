"""Warm scaling: a new replica copies hot prefixes, and a leaving one passes its own on."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Sequence
from itertools import cycle

from actors.remote import TRANSFER_ERRORS
from cache.chains import Holder, copy_chain

logger = logging.getLogger("ray.serve")

HANDOVER_SECONDS = 20.0
DONORS = 4  # at most, that a new replica asks


async def warm_up(own: Holder, donors: Sequence[Holder], tenant: str | None, blocks: int) -> None:
    """Take the hottest of what the donors have, until `blocks` are filled with it."""
    with _best_effort("Warming up"):
        async with asyncio.timeout(HANDOVER_SECONDS):
            asked = [donor.hottest(tenant, blocks) for donor in donors[:DONORS]]
            answers = await asyncio.gather(*asked, return_exceptions=True)
            offers = [
                (chain, donor)
                for donor, chains in zip(donors, answers, strict=False)
                if isinstance(chains, list)
                for chain in chains
            ]
            for chain, donor in sorted(offers, key=lambda offer: -(offer[0].priority or 0)):
                if blocks > 0:
                    blocks -= await copy_chain(chain, donor, own)


async def hand_over(own: Holder, heirs: Sequence[Holder], blocks: int) -> None:
    """Deal the hottest prefixes out to the heirs. They keep those hotter than their own coldest."""
    with _best_effort("Handing over"):
        async with asyncio.timeout(HANDOVER_SECONDS):
            for chain, heir in zip(await own.hottest(None, blocks), cycle(heirs), strict=False):
                await copy_chain(chain, own, heir)


@contextlib.contextmanager
def _best_effort(what: str) -> Iterator[None]:
    try:
        yield
    except TRANSFER_ERRORS as error:
        logger.warning("%s stopped early: %r", what, error)
