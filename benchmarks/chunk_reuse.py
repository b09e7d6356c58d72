"""What chunk reuse saves, and what it costs in quality, when a chat's first turns are trimmed.

The model writes the chats' answers itself. Each trimmed chat then gets one more answer, cold. It
is fed that same answer with reuse on, so that the two runs' predictions compare token by token.
"""

import time
import uuid
from collections import defaultdict
from collections.abc import Sequence

import torch
from transformers import AutoTokenizer

from actors.config import EngineSettings
from actors.engine.plan import StepPlan
from actors.engine.scheduler import Scheduler
from actors.protocol import EngineRequest
from actors.worker.loading import load
from actors.worker.model_runner import ModelRunner
from benchmarks.harness import Samples, report
from benchmarks.scheduling import result_of, scheduler_for
from cache.keys import block_keys
from cluster.config import Settings

TOPICS = "bridges", "bread", "volcanoes", "chess", "bees", "the printing press"
QUESTIONS = [
    "Give me a short introduction to {}.",
    "What is a common mistake that people make about it?",
    "How has it changed over the last century?",
    "Explain it to a child.",
    "What should I read to learn more?",
    "Why does it matter today?",
    "Name three terms that an expert would use.",
    "Sum up what you told me in your last few answers.",
]
ANSWER_TOKENS, TRIMMED_TURNS, LEAST_RUN = 48, 2, 256


def answer(
    scheduler: Scheduler, runner: ModelRunner, prompt: list[int], forced: Sequence[int] = ()
) -> tuple[list[int], torch.Tensor, float, int]:
    """The tokens, their log-probabilities, the seconds to the first, and the cached tokens."""
    keys = block_keys(b"", prompt, scheduler.config.block_size)
    request = scheduler.add(
        EngineRequest(uuid.uuid4().hex, "", prompt, b"", keys, ANSWER_TOKENS, cache_reuse=LEAST_RUN)
    )
    rows, began, first = list[torch.Tensor](), time.perf_counter(), 0.0
    while scheduler.requests:
        plan: StepPlan = scheduler.schedule()
        logits = runner.logits(runner.apply(plan)[0])
        sampled = [forced[len(rows)] if forced else int(row.argmax()) for row in logits]
        rows += logits.log_softmax(dim=1)
        first = first or (time.perf_counter() - began if rows else 0.0)
        runner.batch.append((result := result_of(scheduler, plan, sampled)).results)
        scheduler.commit(plan, result)
    return request.tokens[len(prompt) :], torch.stack(rows), first, request.cached_tokens


def main() -> None:
    folder = Settings().source().fetch()
    runner, info = load(folder, EngineSettings(kv_blocks=256, speculation=False))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    results: dict[str, Samples] = defaultdict(lambda: defaultdict(list))

    def fresh() -> Scheduler:
        return scheduler_for(runner, info)

    def tokens(chat: list[dict[str, str]]) -> list[int]:
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        return list(tokenizer.encode(str(text), add_special_tokens=False))

    for topic in TOPICS:
        scheduler, chat = fresh(), []
        for question in QUESTIONS[:-1]:
            chat.append({"role": "user", "content": question.format(topic)})
            said, *_ = answer(scheduler, runner, tokens(chat))
            text = str(tokenizer.decode(said, skip_special_tokens=True))
            chat.append({"role": "assistant", "content": text})
        trimmed = tokens([*chat[2 * TRIMMED_TURNS :], {"role": "user", "content": QUESTIONS[-1]}])
        said, exact, cold_seconds, _ = answer(fresh(), runner, trimmed)
        scheduler = fresh()  # The cold run wrote over the pages, so cache the whole chat again.
        answer(scheduler, runner, tokens(chat))
        _, shifted, seconds, cached = answer(scheduler, runner, trimmed, said)
        results["first token (ms)"]["cold"].append(1000 * cold_seconds)
        results["first token (ms)"]["reuse"].append(1000 * seconds)
        results["prompt reused (%)"]["reuse"].append(100 * cached / len(trimmed))
        divergence = (exact.exp() * (exact - shifted)).sum(dim=1).mean()
        results["KL from cold (nats per token)"]["reuse"].append(float(divergence))
        agreement = (exact.argmax(dim=1) == shifted.argmax(dim=1)).float().mean()
        results["top-1 agreement (%)"]["reuse"].append(100 * float(agreement))
    report("chunk_reuse", results, threads=info.settings.threads)


if __name__ == "__main__":
    main()
