"""Two ways to find the smallest weight that top-k and then top-p keep, as `[rows, 1]`.

Weights are float32 `[rows, vocab]`, and each row's largest is 1. A `top_k` of `vocab` keeps all.
"""

import numpy as np
import torch
from torch import Tensor

from actors.kernels.transfer import send_index, send_list

FIRST_CANDIDATES = 1024
KEY_BITS = 30  # A float32 from 0 to 1 has no higher bit set, and its bits order it.
LAST_KEY = (1 << KEY_BITS) - 1


def least_kept_by_sorting(weights: Tensor, top_k: list[int], top_p: list[float]) -> Tensor:
    """For a CPU. It sorts the best candidates, and more of them for the rows that need more."""
    ks, ps = torch.tensor(top_k)[:, None], torch.tensor(top_p, dtype=torch.float64)[:, None]
    return _among(FIRST_CANDIDATES, weights, ks, ps)


def _among(candidates: int, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    vocab = weights.shape[1]
    candidates = min(candidates, vocab)
    # numpy selects and sorts with vector instructions, several times faster than torch does.
    largest = weights.numpy()
    if candidates < vocab:
        largest = np.partition(largest, -candidates)[:, -candidates:]
    best = torch.from_numpy(np.sort(largest)).flip(1)
    sums = best.cumsum(dim=1, dtype=torch.float64)
    last = top_k.clamp(max=candidates) - 1
    mass = torch.where(top_k < vocab, sums.gather(1, last), weights.sum(dim=1, keepdim=True))
    needed = torch.where(top_p < 1, (sums < top_p * mass).sum(dim=1, keepdim=True), vocab)
    least = best.gather(1, needed.minimum(last))
    if candidates < vocab:
        short = torch.where(top_k < vocab, top_k > candidates, needed >= candidates)[:, 0]
        if short.any():
            least[short] = _among(8 * candidates, weights[short], top_k[short], top_p[short])
    return least


def least_kept_by_histogram(weights: Tensor, top_k: list[int], top_p: list[float]) -> Tensor:
    """For a GPU. It makes a fixed number of passes, and reads no value on the host."""
    vocab, device = weights.shape[1], weights.device
    # Zeros, which may be most of a row, would all contend for one bin. These bits scatter them,
    # and still stand for less than any weight that can be drawn.
    scatter = (torch.arange(vocab, device=device) * 40_503 % (1 << 26)).int()
    keys = LAST_KEY - weights.view(torch.int32).maximum(scatter)
    mass = weights.sum(dim=1, keepdim=True)
    least = torch.zeros_like(mass)
    if min(top_k) < vocab:
        ks = send_index(top_k, device)[:, None]
        least = _reaching(ks.double(), torch.ones_like(keys), keys).where(ks < vocab, 0)
        above = weights > least
        tied = (ks - above.sum(dim=1, keepdim=True)) * least.double()
        best = weights.where(above, 0).sum(dim=1, keepdim=True, dtype=torch.float64) + tied
        mass = best.where(ks < vocab, mass)
        del above
    if min(top_p) < 1:
        ps = send_list(top_p, torch.float64, device)[:, None]
        least = least.maximum(_reaching(ps * mass, weights.double(), keys).where(ps < 1, 0))
    return least


def _reaching(target: Tensor, amounts: Tensor, keys: Tensor) -> Tensor:
    """The weight at which `amounts`, summed from the best token down, reach `target`.

    Each pass settles the next digit of its key, from a histogram of the tokens that share the
    earlier digits. `amounts` is overwritten.
    """
    rows, vocab = keys.shape
    width = next((bits for bits in (15, 10) if 1 << bits <= 2 * vocab), 6)
    last, found = (1 << width) - 1, torch.zeros_like(target, dtype=torch.int64)
    digits = torch.empty_like(keys, dtype=torch.int64)
    for shift in range(KEY_BITS - width, -1, -width):
        torch.bitwise_and(keys >> shift, last, out=digits)
        bins = amounts.new_zeros(rows, last + 1).scatter_add_(1, digits, amounts)
        sums = bins.cumsum(dim=1)
        digit = torch.searchsorted(sums.double(), target).clamp_(max=last)
        found = found << width | digit
        if shift:
            target = target - (sums.gather(1, digit) - bins.gather(1, digit))
            amounts.masked_fill_(digits != digit, 0)
    return (LAST_KEY - found).int().view(torch.float32).clamp(max=1)
