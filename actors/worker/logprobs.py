"""Log-probabilities of prompt tokens and of sampled ones."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from actors.kernels.interface import Chunk
from actors.kernels.transfer import receive, send_index
from actors.protocol import TokenLogprobs
from actors.worker.logits_processors import slices, take_rows

Scores = Callable[[], dict[str, list[TokenLogprobs]]]  # by request; waits for the device

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class LogprobReader:
    """Keeps the logits that it will read from sampling, which overwrites what it is given."""

    def __init__(self, logits: Tensor, chunks: Sequence[Chunk]) -> None:
        self.sampling: list[Chunk] = []  # whose rows are `to_sample`
        self._owners: list[tuple[str, int]] = []  # of each row read, and how many tokens it wants
        self._prompt_tokens: list[int] = []
        # Of each row's token: among the drawn ones, or if negative among the prompt's.
        self._places: list[int] = []
        row, sampled, read = 0, list[int](), list[int]()
        for chunk in chunks:
            first, samples = row, chunk.samples
            row += len(chunk.scored) + samples
            if (count := chunk.sampling.logprobs) is not None:
                read += range(first, row)
                self._owners += [(chunk.request_id, count)] * (row - first)
                for position in chunk.scored:
                    self._prompt_tokens.append(chunk.tokens[position + 1])
                    self._places.append(-len(self._prompt_tokens))
                self._places += [len(sampled)] * samples
            if samples:
                sampled.append(row - 1)
                self.sampling.append(chunk)
        self._logits, self._read, self.to_sample = logits, read, take_rows(logits, sampled)
        if read and self.to_sample is logits:
            self.to_sample = logits.clone()

    def scores(self, drawn: Tensor) -> Scores:
        if not (owners := self._owners):
            return dict
        known = torch.cat([drawn, send_index(self._prompt_tokens[::-1], drawn.device)])
        own = known[send_index(self._places, drawn.device)][:, None]
        most = min(max(count for _, count in owners), self._logits.shape[1])
        parts = [
            _score(take_rows(self._logits, self._read[part]), own[part], most)
            for part in slices(len(owners), self._logits)
        ]
        ids, values = map(torch.cat, zip(*parts, strict=True))
        all_ids, all_values = receive(ids), receive(values)

        def scores() -> dict[str, list[TokenLogprobs]]:
            found: dict[str, list[TokenLogprobs]] = {}
            for (id, count), tokens, scored in zip(owners, all_ids(), all_values(), strict=True):
                top = list(zip(tokens[1 : count + 1], scored[1 : count + 1], strict=True))
                found.setdefault(id, []).append(TokenLogprobs(tokens[0], scored[0], top))
            return found

        return scores


def _score(logits: Tensor, own: Tensor, alternatives: int) -> tuple[Tensor, Tensor]:
    """The ids and the logprobs of each row's own token, and then of its likeliest."""
    logprobs = logits.log_softmax(dim=1)
    ids = torch.cat([own, logprobs.topk(alternatives).indices], dim=1)
    return ids, logprobs.gather(1, ids).nan_to_num(LEAST_LOGPROB).clamp(min=LEAST_LOGPROB)
