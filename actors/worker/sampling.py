"""From logits to tokens. Nothing is kept between steps, so a request can resume anywhere."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from actors.kernels.interface import Chunk
from actors.kernels.transfer import send, send_index, send_list
from actors.protocol import SamplingParams

# Changes one request's float32 `[vocab]` logits in place, from its settings and tokens so far.
LogitsProcessor: TypeAlias = Callable[[Tensor, Chunk], None]

HOTTEST = 1e30  # at which a temperature is capped
LARGEST_LOGIT = 1e37  # so that the difference of two is finite
UNREACHABLE = -80.0  # A token whose logit is this far from the best is never drawn.
FIRST_CANDIDATES = 1024


def penalize_repetition(logits: Tensor, chunk: Chunk) -> None:
    if (penalty := chunk.sampling.repetition_penalty) != 1:
        seen = send_index(list(set(chunk.tokens)), logits.device)
        values = logits[seen].double()  # a legal penalty may be 0 or infinite in float32
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty).float()


def penalize_output(logits: Tensor, chunk: Chunk) -> None:
    presence, frequency = chunk.sampling.presence_penalty, chunk.sampling.frequency_penalty
    if presence or frequency:
        counts = Counter(chunk.tokens[chunk.prompt_length :])
        _add(logits, {token: -presence - frequency * count for token, count in counts.items()})


def add_bias(logits: Tensor, chunk: Chunk) -> None:
    _add(logits, dict(chunk.sampling.logit_bias))


def follow_grammar(logits: Tensor, chunk: Chunk) -> None:
    if chunk.matcher:
        mask = np.frombuffer(chunk.matcher.allowed(chunk.tokens[chunk.prompt_length :]), np.uint8)
        barred = np.unpackbits(~mask, count=len(logits), bitorder="little").view(bool)
        logits.clamp_(min=-LARGEST_LOGIT / 2)  # A penalty must not sink a token to the barred.
        logits.masked_fill_(send(torch.from_numpy(barred), logits.device), -math.inf)


PROCESSORS: Sequence[LogitsProcessor] = (
    penalize_repetition,
    penalize_output,
    add_bias,
    follow_grammar,
)


def sample(
    logits: Tensor, chunks: Sequence[Chunk], processors: Sequence[LogitsProcessor] = PROCESSORS
) -> Tensor:
    """A token for each row of float32 `[chunks, vocab]` logits, which are overwritten."""
    for row, chunk in zip(logits, chunks, strict=True):
        for process in processors:
            process(row, chunk)
    drawn = [row for row, chunk in enumerate(chunks) if not chunk.sampling.greedy]
    if not drawn:
        return logits.argmax(dim=1)
    weights = token_weights(_rows(logits, drawn), [chunks[row].sampling for row in drawn])
    tokens = _draw(weights, [chunks[row] for row in drawn])
    if len(drawn) < len(chunks):
        tokens = logits.argmax(dim=1).index_put_((send_index(drawn, tokens.device),), tokens)
    return tokens


def token_weights(logits: Tensor, settings: Sequence[SamplingParams]) -> Tensor:
    """Turn logits, in place, into probabilities scaled so that the best token's is 1.

    Applies temperature, top-k, top-p and min-p, in that order. Tokens tied at a cut all stay.
    """
    vocab, dtype, device = logits.shape[1], logits.dtype, logits.device
    logits.nan_to_num_(-LARGEST_LOGIT, LARGEST_LOGIT, -LARGEST_LOGIT)
    logits -= logits.amax(dim=1, keepdim=True)
    logits /= send_list([[min(each.temperature, HOTTEST)] for each in settings], dtype, device)
    # On some processors `exp` is many times slower where it underflows, as for every barred token.
    weights = logits.clamp_(min=UNREACHABLE - 1).exp_()
    functional.threshold(weights, math.exp(UNREACHABLE), 0, inplace=True)
    top_k = [each.top_k if 0 < each.top_k < vocab else vocab for each in settings]
    cut = [row for row, each in enumerate(settings) if top_k[row] < vocab or each.top_p < 1]
    if not cut and not any(each.min_p for each in settings):
        return weights
    floors = send_list([[each.min_p] for each in settings], dtype, device)
    if cut:
        # Widening needs answers on the host, which costs a GPU more than a full sort does.
        candidates = FIRST_CANDIDATES if weights.is_cpu else vocab
        ks = send_list([[top_k[row]] for row in cut], torch.int64, device)
        ps = send_list([[settings[row].top_p] for row in cut], torch.float64, device)
        rows = send_index(cut, device)
        floors[rows] = floors[rows].maximum(_least_kept(_rows(weights, cut), ks, ps, candidates))
    return weights.masked_fill_(weights < floors, 0)


def _least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor, candidates: int) -> Tensor:
    """The smallest weight that top-k and top-p keep, `[rows, 1]`, sorting as little as it can."""
    vocab = weights.shape[1]
    candidates = min(candidates, vocab)
    best = _largest(weights, candidates)
    sums = best.cumsum(dim=1, dtype=torch.float64)
    last = top_k.clamp(max=candidates) - 1
    mass = torch.where(top_k < vocab, sums.gather(1, last), weights.sum(dim=1, keepdim=True))
    needed = torch.where(top_p < 1, (sums < top_p * mass).sum(dim=1, keepdim=True), vocab)
    least = best.gather(1, needed.minimum(last))
    if candidates < vocab:
        short = torch.where(top_k < vocab, top_k > candidates, needed >= candidates)[:, 0]
        if short.any():
            least[short] = _least_kept(weights[short], top_k[short], top_p[short], 8 * candidates)
    return least


def _largest(weights: Tensor, count: int) -> Tensor:
    """Each row's `count` largest values, descending."""
    if not weights.is_cpu:
        return weights.topk(count).values
    # numpy selects and sorts with vector instructions, several times faster than torch does.
    return torch.from_numpy(np.sort(np.partition(weights.numpy(), -count)[:, -count:])).flip(1)


def _rows(matrix: Tensor, rows: list[int]) -> Tensor:
    """`matrix[rows]` for ascending rows, without the copy when they are all of them."""
    return matrix if len(rows) == len(matrix) else matrix[send_index(rows, matrix.device)]


def _draw(weights: Tensor, chunks: Sequence[Chunk]) -> Tensor:
    """Pick a group of tokens, then a token in it, each by an exponential race.

    Unlike a walk along cumulative sums, a race almost never changes its winner when batching
    changes the logits' last bits. Two levels need 2 * sqrt(vocab) random numbers, not vocab.
    """
    rows, vocab = weights.shape
    side = math.isqrt(vocab - 1) + 1
    groups = functional.pad(weights, (0, side * side - vocab)).view(rows, side, side)
    times = torch.stack([_exponentials(chunk, 2 * side) for chunk in chunks])
    group_times, token_times = send(times, weights.device).chunk(2, dim=1)
    group = (groups.sum(dim=2) / group_times).argmax(dim=1)
    members = groups[torch.arange(rows, device=weights.device), group]
    return group * side + (members / token_times).argmax(dim=1)


def _exponentials(chunk: Chunk, count: int) -> Tensor:
    """Positive random numbers that depend only on (seed, choice, output position)."""
    position = len(chunk.tokens) - chunk.prompt_length
    key = f"{chunk.sampling.seed:x} {chunk.sampling.choice} {position}".encode()
    words = np.frombuffer(hashlib.shake_128(key).digest(4 * count), "<u4")
    return torch.from_numpy(-np.log((words + 0.5) / 2**32))


def _add(logits: Tensor, amounts: dict[int, float]) -> None:
    if amounts:
        values = send_list(list(amounts.values()), logits.dtype, logits.device)
        logits[send_index(list(amounts), logits.device)] += values
