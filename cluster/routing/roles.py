"""The decode replica is picked first, and a prefill replica only if it helps."""

from collections.abc import Sequence

from cluster.routing.protocols import Candidate, Request


def needs_prefill(
    request: Request, decoder: Candidate, helpers: Sequence[Candidate], threshold: int
) -> bool:
    # Not `cached_tokens`: what is only on its way to the decoder may be coming from a helper.
    missing = request.prompt_tokens - decoder.held_tokens
    return bool(helpers) and missing >= threshold and missing > request.block_size
