"""Takes a packed step apart for the recurrent layers, which must see each request by itself."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actors.adapters.lora import Lora, Rows
from actors.kernels.interface import ForwardBatch
from actors.kernels.transfer import send
from actors.models.recurrent.mixer import Mixer, find_mixers
from actors.models.support import unsupported

# In one call of a mixer. Its temporaries are many times as large as its rows and its states.
MOST_ROWS = 1024
MOST_DECODES = 64


class Call(NamedTuple):
    """Some rows of one chunk, or the only rows of several."""

    chunks: slice | Tensor
    rows: slice | Tensor
    requests: int
    lora: Lora | None


class Step:
    """Implements `Lora`, for whichever of the step's rows a projection is being given."""

    def __init__(self, batch: ForwardBatch, lora: Lora | None, device: torch.device) -> None:
        self.states, self.lora = batch.states, lora
        self.done: set[Mixer] = set()
        self.calls: list[Call] = []
        for chunks, rows in _split(batch.query_start_loc):
            places = _index(chunks, device), _index(rows, device)
            self.calls.append(Call(*places, len(chunks), lora and lora.only(rows)))

    def only(self, kept: Rows) -> Lora:
        assert self.lora
        return self.lora.only(kept)

    def add(self, x: Tensor, y: Tensor, columns: Mapping[str, slice]) -> None:
        assert self.lora
        self.lora.add(x, y, columns)


class Recurrence:
    """Takes over the recurrent mixers among a model's modules, if it has any."""

    def __init__(self, modules: Any) -> None:
        self._config = modules.config.get_text_config()
        self._step: Step | None = None
        self.state_bytes: list[int] = []
        kinds: dict[type, Mixer] = {}
        for module in find_mixers(modules.get_decoder(), self._config):
            mixer = kinds[type(module)] = Mixer(module, self._config, modules.dtype)
            module.forward = partial(self._forward, mixer, len(self.state_bytes))
            self.state_bytes += [state.bytes for state in mixer.states]
            self._device = next(module.parameters()).device
        for mixer in kinds.values():
            mixer.check_resuming()

    @contextmanager
    def stepping(self, batch: ForwardBatch, lora: Lora | None = None) -> Iterator[Lora | None]:
        """Goes around a call of the modules. Their projections must use the `Lora` it gives."""
        self._step = Step(batch, lora, self._device) if self.state_bytes else None
        try:
            yield lora and (self._step or lora)
        finally:
            self._step = None

    def _forward(self, mixer: Mixer, first_slot: int, *args: Any, **options: Any) -> Any:
        if not (step := self._step):
            return mixer.theirs(*args, **options)
        if mixer in step.done:
            raise unsupported(self._config, "it runs a recurrent layer twice for each token")
        step.done.add(mixer)
        hidden = (args[0] if args else options["hidden_states"])[0]
        mixed, whole = torch.empty_like(hidden), step.lora
        states = [
            step.states.read(slot, state.shape, torch.float32)
            for slot, state in enumerate(mixer.states, first_slot)
        ]
        for chunks, rows, requests, lora in step.calls:
            step.lora, own = lora, [state[chunks] for state in states]
            result = mixer(hidden[rows].unflatten(0, (requests, -1)), own)
            mixed[rows] = result.flatten(0, 1).to(mixed.dtype)
            for state, new in zip(states, own, strict=True):
                state[chunks] = new  # which costs nothing if `new` is a view
        step.lora = whole
        for slot, state in enumerate(states, first_slot):
            step.states.write(slot, state)
        return mixed[None]


def _split(query_start_loc: Rows) -> Iterator[tuple[Rows, Rows]]:
    """The chunks and the rows of each call."""
    lengths = np.diff(query_start_loc)
    decodes = np.flatnonzero(lengths == 1)
    for first in range(0, len(decodes), MOST_DECODES):
        chunks = decodes[first : first + MOST_DECODES]
        yield chunks, query_start_loc[chunks]
    for chunk in np.flatnonzero(lengths > 1):
        start, stop = query_start_loc[chunk : chunk + 2]
        for first in range(start, stop, MOST_ROWS):
            yield np.array([chunk]), np.arange(first, min(first + MOST_ROWS, stop))


def _index(ascending: Rows, device: torch.device) -> slice | Tensor:
    first, last = int(ascending[0]), int(ascending[-1])
    if last - first + 1 == len(ascending):
        return slice(first, last + 1)
    return send(torch.from_numpy(ascending), device)
