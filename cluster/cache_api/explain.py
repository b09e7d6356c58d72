"""Where a prompt would go and why, and the token at which it leaves what is cached."""

from typing import Any

from actors.protocol import Fork
from actors.replica.recent import SHOWN_TOKENS, is_mark, marked
from cluster.requests.encoder_input import usable
from cluster.requests.generation import Generator
from cluster.requests.request import GenerationRequest
from cluster.text.tokenizer import ServedModel


class Explainer:
    """Computes nothing, and changes nothing."""

    def __init__(self, generator: Generator) -> None:
        self._generator, self._fleet = generator, generator.fleet
        self._placer = generator.dispatcher.placer

    async def explain(self, request: GenerationRequest, *, reveal: bool) -> dict[str, Any]:
        """With `reveal`, it quotes how an earlier prompt went on."""
        spec = self._fleet.registry.resolve(request.tenant, request.options.model)
        model, (only,), _ = await self._generator.prepare(request, spec)
        asked = only.engine_request
        survey = await self._placer.survey(asked, model.info, spec.key)
        costs, choice = self._placer.router.rehearse(survey.routed, survey.candidates(survey.pool))
        encoded, prompt = asked.encoder_tokens, marked(asked)
        cached = usable(max(each.cached_tokens for each in costs), encoded)
        forks = await self._fleet.ask(survey.members.values(), "fork", asked.root, prompt)
        fork = max([Fork(cached, []), *forks], key=lambda each: (each.token, len(each.instead)))
        seen = max(each.seen_tokens for each in costs)
        candidates = [
            {
                "replica": each.id,
                "cached_tokens": usable(each.cached_tokens, encoded),
                "queued_tokens": each.queued_tokens,
                "requests": each.requests,
                "costs": parts,
                "total": None if parts is None else sum(parts.values()),
            }
            for each, parts in costs.items()
        ]
        return {
            "model": spec.name,
            "prompt_tokens": encoded or len(prompt),
            "cached_tokens": usable(choice.cached_tokens, encoded),
            "pool": survey.pool,
            "replica": choice.id,
            "candidates": candidates,
            "divergence": _divergence(model, prompt[: encoded or None], fork, cached, seen, reveal),
        }


def _divergence(
    model: ServedModel, prompt: list[int], fork: Fork, cached: int, seen: int, reveal: bool
) -> dict[str, Any] | None:
    def decode(tokens: list[int]) -> str:
        image = model.layout.token if model.layout else 0
        return model.tokenizer.decode([image if is_mark(each) else each for each in tokens])

    at = fork.token
    if min(at, len(prompt) - 1) >= cached + model.settings.block_size:
        at, cause = cached, "no_checkpoint" if seen > cached else "evicted"
    elif at >= len(prompt):
        return None
    elif fork.instead and is_mark(prompt[at]) and is_mark(fork.instead[0]):
        cause = "image"
    else:
        cause = "differs" if fork.instead else "new"
    return {
        "token": at,
        "cause": cause,
        "before": decode(prompt[max(0, at - 2 * SHOWN_TOKENS) : at]),
        "after": decode(prompt[at : at + SHOWN_TOKENS]),
        "earlier": decode(fork.instead) if reveal and cause == "differs" else None,
    }
