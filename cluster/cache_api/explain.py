"""Where a prompt would go and why, and the token at which it leaves what is cached."""

import codecs
from typing import Any

from actors.protocol import SHARED, Fork, owner_of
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
        keeps = request.tenant.share(own_pool=owner_of(survey.pool) != SHARED).cap
        quoted, instead = prompt[: encoded or None], fork.instead if reveal else []
        left = _cause(model, quoted, fork, cached, seen) if keeps else (0, "cache_off")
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
            "divergence": _divergence(model, quoted, *left, instead) if left else None,
        }


def _cause(
    model: ServedModel, prompt: list[int], fork: Fork, cached: int, seen: int
) -> tuple[int, str] | None:
    """The token at which the prompt leaves the cache, and why."""
    at = fork.token
    if min(at, len(prompt) - 1) >= cached + model.settings.block_size:
        return cached, "no_checkpoint" if seen > cached else "evicted"
    if at >= len(prompt):
        return None
    if fork.instead and is_mark(prompt[at]) and is_mark(fork.instead[0]):
        return at, "image"
    return at, "differs" if fork.instead else "new"


def _divergence(
    model: ServedModel, prompt: list[int], at: int, cause: str, instead: list[int]
) -> dict[str, Any]:
    """A character that straddles `at` is quoted after it. One cut by a quote's end is dropped."""

    def spell(tokens: list[int]) -> bytes:
        image = model.layout.token if model.layout else 0
        return b"".join(model.tokenizer.bytes_of(image if is_mark(t) else t) for t in tokens)

    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    before = decoder.decode(spell(prompt[max(0, at - 2 * SHOWN_TOKENS) : at]))
    begun, _ = decoder.getstate()
    after, earlier = (
        (begun + spell(tokens)).decode(errors="ignore")
        for tokens in (prompt[at : at + SHOWN_TOKENS], instead)
    )
    return {
        "token": at,
        "cause": cause,
        "before": before,
        "after": after,
        "earlier": earlier if instead and cause == "differs" else None,
    }
