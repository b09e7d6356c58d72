"""A step that the device has been given, whose tokens may not have reached the host yet."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from actors.engine.plan import RequestResult, StepResult
from actors.kernels.interface import Chunk
from actors.kernels.transfer import Stopwatch, receive, send_index
from actors.protocol import EngineError
from actors.worker.forward import Fed
from actors.worker.logprobs import Scores

TOO_COMPLEX = EngineError("request", "grammar", "it is too complex to enforce on this output")


class LaunchedStep:
    """The next plan changes the chunks, so this notes at once all that it needs of them."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        sampling: Sequence[Chunk],
        drawn: Tensor,
        scores: Scores,
        stopwatch: Stopwatch,
    ) -> None:
        self.stopwatch, self.arrived = stopwatch, False
        self._drawn, self._tokens, self._scores = drawn, receive(drawn), scores
        stopwatch.stop()
        self._ids = [chunk.request_id for chunk in chunks]
        masks = {chunk.request_id: chunk.masks for chunk in sampling if chunk.masks}
        self._errors = {id: TOO_COMPLEX for id, own in masks.items() if own.matcher.error}
        self._late = {id: own.late for id, own in masks.items() if own.late}
        self._rows = {chunk.request_id: row for row, chunk in enumerate(sampling)}
        self._places = [(cast("list[int]", chunk.tokens), chunk.stop) for chunk in sampling]

    def feed(self, chunks: Sequence[Chunk]) -> Fed | None:
        """The tokens that this step draws for the next one's chunks."""
        rows = self._rows
        places = [place for place, chunk in enumerate(chunks) if chunk.request_id in rows]
        if not places:
            return None
        own = send_index([rows[chunks[place].request_id] for place in places], self._drawn.device)
        return Fed(places, self._drawn[own])

    def wait(self) -> None:
        """Add the drawn tokens to their requests', over what the next plan put in their place."""
        if not self.arrived:
            self.stopwatch.wait()
            for (tokens, position), token in zip(self._places, self._tokens(), strict=True):
                tokens[position : position + 1] = (token,)
            self.arrived = True

    def results(self) -> dict[str, RequestResult]:
        drawn, rows, scores = self._tokens(), self._rows, self._scores()
        errors, late = self._errors.get, self._late.get
        return {
            id: RequestResult(
                drawn[rows[id]] if id in rows else None, scores.get(id, ()), errors(id), late(id)
            )
            for id in self._ids
        }

    def result(self, payloads: Sequence[memoryview]) -> StepResult:
        self.wait()
        return StepResult(self.results(), payloads, self.stopwatch.wait())
