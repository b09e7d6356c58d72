"""Log-probabilities of prompt tokens and of sampled ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from actors.kernels.interface import Chunk
from actors.kernels.transfer import send_index
from actors.protocol import TokenLogprobs

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class LogprobReader:
    """Reads a step's logits before sampling overwrites them."""

    def __init__(self, logits: Tensor, chunks: Sequence[Chunk]) -> None:
        self._chunks = chunks
        self._logprobs: dict[str, Tensor] = {}
        start, sampling = 0, []
        for chunk in chunks:
            stop = start + len(chunk.scored) + chunk.samples
            if chunk.sampling.logprobs is not None and stop > start:
                self._logprobs[chunk.request_id] = logits[start:stop].log_softmax(dim=1)
            sampling += [stop - 1] * chunk.samples
            start = stop
        every = len(sampling) == len(logits)
        self.to_sample = logits if every else logits[send_index(sampling, logits.device)]

    def scores(self, sampled: Sequence[int]) -> dict[str, list[TokenLogprobs]]:
        drawn, scores = iter(sampled), {}
        for chunk in self._chunks:
            tokens = [chunk.tokens[position + 1] for position in chunk.scored]
            tokens += [next(drawn)] if chunk.samples else []
            if (logprobs := self._logprobs.get(chunk.request_id)) is not None:
                scores[chunk.request_id] = _score(logprobs, tokens, chunk.sampling.logprobs or 0)
        return scores


def _score(logprobs: Tensor, tokens: list[int], count: int) -> list[TokenLogprobs]:
    best = logprobs.topk(min(count, logprobs.shape[1]))
    own = logprobs.gather(1, send_index(tokens, logprobs.device)[:, None])
    values = torch.cat([own, best.values], dim=1).nan_to_num(LEAST_LOGPROB).clamp(min=LEAST_LOGPROB)
    return [
        TokenLogprobs(token, logprob, list(zip(ids, top, strict=True)))
        for token, (logprob, *top), ids in zip(
            tokens, values.tolist(), best.indices.tolist(), strict=True
        )
    ]
