"""Landmarks of a prompt that don't depend on position, to find where a trimmed chat was before."""

from collections.abc import Sequence

import numpy as np

from cache.keys import BlockHash

SPACING = 32  # tokens between anchors, on average
_WINDOW = 16
_WEIGHTS = np.random.default_rng(0).integers(2**63, size=_WINDOW, dtype=np.uint64) * 2 + 1


def anchors_of(root: BlockHash, tokens: Sequence[int]) -> list[int]:
    """The hashes of those windows of tokens that their own hash selects."""
    if len(tokens) < _WINDOW:
        return []
    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(tokens, np.uint64), _WINDOW)
    hashes = windows @ _WEIGHTS
    chosen = hashes[(hashes >> np.uint64(40)) % SPACING == 0]
    return list(dict.fromkeys((chosen ^ np.frombuffer(root, np.uint64)[0]).tolist()))
