"""From logits to tokens. A draw depends on no earlier step, so a request can resume anywhere."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from actors.kernels.interface import Chunk
from actors.kernels.transfer import send, send_index, send_list
from actors.protocol import SamplingParams
from actors.worker.cuts import least_kept_by_histogram, least_kept_by_sorting
from actors.worker.forward import Fed
from actors.worker.logits_processors import (
    LARGEST_LOGIT,
    Biases,
    LogitsProcessor,
    Penalties,
    follow_grammars,
    put_off_stops,
    slices,
    take_rows,
)

HOTTEST = 1e30  # at which a temperature is capped
UNREACHABLE = -80.0  # A token whose logit is this far from the best is never drawn.


class Sampler:
    """Unless `on_host`, it never waits for the device, and launches as much for any batch size.

    On the host it reads the values in order to skip work. Either way it draws the same tokens.
    """

    def __init__(self, *, on_host: bool) -> None:
        self.processors: list[LogitsProcessor] = [Penalties(on_host), Biases()]
        self.processors += [put_off_stops, follow_grammars]
        self._least_kept = least_kept_by_sorting if on_host else least_kept_by_histogram

    def sample(self, logits: Tensor, chunks: Sequence[Chunk], fed: Fed | None = None) -> Tensor:
        """A token for each row of float32 `[chunks, vocab]` logits, which are overwritten."""
        for process in self.processors:
            process(logits, chunks, fed)
        if len(parts := slices(len(chunks), logits)) <= 1:
            return self._pick(logits, chunks)
        return torch.cat([self._pick(logits[part], chunks[part]) for part in parts])

    def _pick(self, logits: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        drawn = [row for row, chunk in enumerate(chunks) if not chunk.sampling.greedy]
        if not drawn:
            return logits.argmax(dim=1)
        weights = self.weights(take_rows(logits, drawn), [chunks[row].sampling for row in drawn])
        words = self.random_words([chunks[row] for row in drawn], 2 * _side(logits.shape[1]))
        tokens = _draw(weights, send(words, weights.device))
        if len(drawn) < len(chunks):
            tokens = logits.argmax(dim=1).index_put_((send_index(drawn, tokens.device),), tokens)
        return tokens

    def weights(self, logits: Tensor, settings: Sequence[SamplingParams]) -> Tensor:
        """Turn logits, in place, into probabilities scaled so that the best token's is 1.

        Applies temperature, top-k, top-p and min-p, in that order. Tokens tied at a cut all stay.
        """
        vocab, dtype, device = logits.shape[1], logits.dtype, logits.device
        logits.nan_to_num_(-LARGEST_LOGIT, LARGEST_LOGIT, -LARGEST_LOGIT)
        logits -= logits.amax(dim=1, keepdim=True)
        temperatures = [min(each.temperature, HOTTEST) for each in settings]
        logits /= send_list(temperatures, dtype, device)[:, None]
        # Some processors' `exp` is many times slower where it underflows, as for a barred token.
        weights = logits.clamp_(min=UNREACHABLE - 1).exp_()
        functional.threshold(weights, math.exp(UNREACHABLE), 0, inplace=True)
        top_k = [each.top_k if 0 < each.top_k < vocab else vocab for each in settings]
        cut = [row for row, each in enumerate(settings) if top_k[row] < vocab or each.top_p < 1]
        if not cut and not any(each.min_p for each in settings):
            return weights
        floors = send_list([each.min_p for each in settings], dtype, device)[:, None]
        if cut:
            ks, ps = [top_k[row] for row in cut], [settings[row].top_p for row in cut]
            rows = send_index(cut, device)
            floors[rows] = floors[rows].maximum(self._least_kept(take_rows(weights, cut), ks, ps))
        return weights.masked_fill_(weights < floors, 0)

    def random_words(self, chunks: Sequence[Chunk], count: int) -> Tensor:
        """int32 `[chunks, count]`, each row depending only on (seed, choice, output position)."""
        digests = [
            hashlib.shake_128(
                b"%x %d %d" % (c.sampling.seed, c.sampling.choice, len(c.tokens) - c.prompt_length)
            ).digest(4 * count)
            for c in chunks
        ]
        return torch.frombuffer(bytearray().join(digests), dtype=torch.int32).view(-1, count)


def _side(vocab: int) -> int:
    return math.isqrt(vocab - 1) + 1


def _draw(weights: Tensor, words: Tensor) -> Tensor:
    """Pick a group of tokens, then a token in it, each by an exponential race.

    Unlike a walk along cumulative sums, a race almost never changes its winner when batching
    changes the logits' last bits. Two levels need 2 * sqrt(vocab) random numbers, not vocab.
    """
    rows, vocab = weights.shape
    side = _side(vocab)
    groups = functional.pad(weights, (0, side * side - vocab)).view(rows, side, side)
    uniform = (words.long() & 0xFFFFFFFF).double().add_(0.5).div_(2**32)
    group_times, token_times = uniform.log_().neg_().chunk(2, dim=1)
    group = (groups.sum(dim=2) / group_times).argmax(dim=1)
    members = groups[torch.arange(rows, device=weights.device), group]
    return group * side + (members / token_times).argmax(dim=1)
