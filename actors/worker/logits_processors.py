"""What changes a step's logits before tokens are drawn: penalties, biases and grammars."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from actors.kernels.interface import Chunk
from actors.kernels.transfer import send, send_index, send_list
from actors.worker.forward import Fed
from actors.worker.masks import ready_masks

# Changes float32 `[chunks, vocab]` logits in place, from the chunks' settings and tokens so far.
# The last token of a chunk that is fed isn't on the host yet, unless the chunk has a grammar.
LogitsProcessor: TypeAlias = Callable[[Tensor, Sequence[Chunk], Fed | None], None]

LARGEST_LOGIT = 1e37  # so that the difference of two is finite
HOST_SLICE = 1 << 20  # logits


def slices(rows: int, logits: Tensor) -> list[slice]:
    """A CPU takes a few rows at a time, to keep its temporaries small. A GPU takes them all."""
    size = max(1, HOST_SLICE // logits.shape[1]) if logits.is_cpu else rows + 1
    return [slice(first, first + size) for first in range(0, rows, size)]


def take_rows(matrix: Tensor, rows: list[int]) -> Tensor:
    """`matrix[rows]` for ascending rows, without the copy when they are all of them."""
    return matrix if len(rows) == len(matrix) else matrix[send_index(rows, matrix.device)]


@dataclass(slots=True)
class _Tally:
    tokens: Sequence[int]  # held, so that no other request's get their `id`
    slot: int
    counted: int = 0


class Penalties:
    """Repetition, presence and frequency, from a table of each request's tokens on the device.

    An entry is twice a token's count in the output, plus 1 if the prompt has it. The table is only
    a cache, with rows for the largest step so far: a request that lost its row is counted again.
    An encoder's input isn't counted.
    """

    def __init__(self, on_host: bool) -> None:
        self._on_host, self._table = on_host, torch.empty(0)
        self._tallies = OrderedDict[int, _Tally]()  # by the `id` of their tokens

    def __call__(self, logits: Tensor, chunks: Sequence[Chunk], fed: Fed | None) -> None:
        terms = [
            (s.repetition_penalty, s.presence_penalty, s.frequency_penalty)
            for s in [chunk.sampling for chunk in chunks]
        ]
        if not (rows := [row for row, each in enumerate(terms) if each != (1, 0, 0)]):
            return
        try:
            slots = self._count(logits, chunks, rows, fed)
        except BaseException:
            self._tallies.clear()  # They may be ahead of the table.
            raise
        columns = np.array(list(zip(*terms, strict=True)), np.float64)
        repeats, adds = bool((columns[0] != 1).any()), bool(columns[1:].any())
        if self._on_host:  # Only the tokens that were seen, which a GPU would have to wait for.
            table = self._table.numpy()
            seen = [np.flatnonzero(table[slots[row]] != 0) for row in rows]
            owners, tokens = np.repeat(rows, list(map(len, seen))), np.concatenate(seen)
            values = torch.from_numpy(logits.numpy()[owners, tokens])
            entries = torch.from_numpy(table[np.array(slots)[owners], tokens])
            _penalize(values, entries, torch.from_numpy(columns[:, owners]), repeats, adds)
            logits.numpy()[owners, tokens] = values.numpy()
        else:  # The other rows' terms change nothing.
            entries = self._table[send_index(slots, logits.device)]
            factors = send(torch.from_numpy(columns), logits.device)
            _penalize(logits, entries, factors[:, :, None], repeats, adds)

    def _count(
        self, logits: Tensor, chunks: Sequence[Chunk], rows: list[int], fed: Fed | None
    ) -> list[int]:
        """Bring the table up to date for these rows. Returns a slot for every chunk."""
        vocab, device, tallies = logits.shape[1], logits.device, self._tallies
        if len(rows) > len(self._table) or self._table.shape[1] != vocab:
            tallies.clear()
            self._table = torch.empty(0)  # so that the two never take memory at once
            size = 1 << (len(rows) - 1).bit_length()
            self._table = logits.new_empty(size, vocab, dtype=torch.int32)
        own = {id(chunks[row].tokens) for row in rows}
        if own - tallies.keys():  # A newcomer takes the row of one that isn't in this step.
            for key in tallies.keys() - own:
                tallies.move_to_end(key, last=False)
        slots, fresh, flying = [0] * len(chunks), [], set(fed.chunks if fed else ())
        prompts, outputs, awaited = [], list[int](), [0] * len(chunks)
        for row in rows:
            tokens = chunks[row].tokens
            if not (tally := tallies.get(id(tokens))):
                full = len(tallies) == len(self._table)
                slot = tallies.popitem(last=False)[1].slot if full else len(tallies)
                tally = tallies[id(tokens)] = _Tally(tokens, slot, chunks[row].prompt_length)
                prompt = np.fromiter(tokens, np.int64, tally.counted)
                prompts.append(prompt[chunks[row].encoder_tokens :] + slot * vocab)
                fresh.append(slot)
            slots[row], known = tally.slot, len(tokens) - (row in flying)
            if tally.counted < known:
                outputs += [tally.slot * vocab + token for token in tokens[tally.counted : known]]
            if tally.counted <= known < len(tokens):
                awaited[row] = 2
            tally.counted = len(tokens)
        table = self._table.view(-1)
        if fresh:
            self._table.index_fill_(0, send_index(fresh, device), 0)
            table.index_fill_(0, send(torch.from_numpy(np.concatenate(prompts)), device), 1)
        if outputs:
            table.index_add_(0, send_index(outputs, device), table.new_full([len(outputs)], 2))
        if fed:
            starts = send_index([slots[row] * vocab for row in fed.chunks], device)
            amounts = send_list([awaited[row] for row in fed.chunks], torch.int32, device)
            table.index_add_(0, starts + fed.tokens, amounts)
        return slots


def _penalize(logits: Tensor, entries: Tensor, terms: Tensor, repeats: bool, adds: bool) -> None:
    """In place. The terms are float64, since a legal penalty may be 0 or infinite in float32."""
    repetition, presence, frequency = terms
    if repeats:
        lowered = torch.div(logits, repetition, out=torch.empty_like(logits))
        negative = torch.mul(logits, repetition, out=torch.empty_like(logits))
        torch.where(logits > 0, lowered, negative, out=lowered)
        torch.where(entries > 0, lowered, logits, out=logits)
        del lowered, negative
    if adds:
        counts = entries >> 1
        amounts = torch.addcmul(presence, frequency, counts, out=torch.empty_like(logits))
        logits -= amounts.masked_fill_(counts == 0, 0)


class Biases:
    """Each is made into a row once, which stays on the device until a step has others."""

    def __init__(self) -> None:
        # By the bias's `id`, which a request's choices share. It is held, so no other gets that.
        self._rows: dict[int, tuple[Mapping[int, float], Tensor]] = {}

    def __call__(self, logits: Tensor, chunks: Sequence[Chunk], fed: Fed | None) -> None:
        biases = {row: bias for row, c in enumerate(chunks) if (bias := c.sampling.logit_bias)}
        distinct = {id(bias): bias for bias in biases.values()}
        if distinct.keys() - self._rows.keys():  # Verifying drafts samples only some of a step.
            self._rows = {
                key: self._rows.get(key) or (bias, _as_row(bias, logits))
                for key, bias in distinct.items()
            }
        amounts = [self._rows[id(bias)][1] for bias in biases.values()]
        if logits.is_cpu:
            for row, own in zip(biases, amounts, strict=True):
                logits[row].add_(own)
        elif biases:
            logits.index_add_(0, send_index([*biases], logits.device), torch.stack(amounts))


def _as_row(bias: Mapping[int, float], logits: Tensor) -> Tensor:
    row = np.zeros(logits.shape[1], np.float32)
    row[np.fromiter(bias, np.int64)] = np.fromiter(bias.values(), np.float32)
    return send(torch.from_numpy(row), logits.device)


def put_off_stops(logits: Tensor, chunks: Sequence[Chunk], fed: Fed | None) -> None:
    places = [
        row * logits.shape[1] + token
        for row, chunk in enumerate(chunks)
        for token in chunk.sampling.early_bans
        if len(chunk.tokens) - chunk.prompt_length < chunk.sampling.min_tokens
        and token < logits.shape[1]
    ]
    if places:
        index = send_index(places, logits.device)
        logits.put_(index, logits.new_full([len(places)], -math.inf))


def follow_grammars(logits: Tensor, chunks: Sequence[Chunk], fed: Fed | None) -> None:
    if not (ready := ready_masks(chunks)):
        return
    rows, masks = [*ready], bytearray().join(ready.values())
    octets = send(torch.frombuffer(masks, dtype=torch.uint8), logits.device).int()
    barred = _clear_bits(logits.device).index_select(0, octets).view(torch.bool).view(len(rows), -1)
    own = take_rows(logits, rows)
    own.clamp_(min=-LARGEST_LOGIT / 2)  # A penalty must not sink a token to the barred.
    own.masked_fill_(barred[:, : logits.shape[1]], -math.inf)
    if own is not logits:
        logits.index_copy_(0, send_index(rows, logits.device), own)


@cache
def _clear_bits(device: torch.device) -> Tensor:
    """For each byte, an int64 whose bytes say which of its bits are 0."""
    bits = np.unpackbits(~np.arange(256, dtype=np.uint8), bitorder="little")
    return send(torch.from_numpy(bits.view(np.int64)), device)
