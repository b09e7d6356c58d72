"""What a pooling model's tokenizer tells: its inputs' length, and how a decoder reranks."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from actors.models.checkpoint import Checkpoint
from actors.models.pooling.recipe import Module, Recipe
from actors.models.support import unsupported

_QUERY, _DOCUMENT = "\ue000query\ue000", "\ue000document\ue000"
# Qwen3-Reranker was trained on these words, which its first checkpoints don't carry.
_QWEN3_TASK = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN3 = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: ",
    "\n<Document>: ",
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
)


@lru_cache(1)
def _tokenizer(folder: Path) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def longest_input(recipe: Recipe, checkpoint: Checkpoint) -> int:
    """Where sentence-transformers would cut it."""
    length = recipe.max_length or _tokenizer(checkpoint.folder).model_max_length
    return int(min(length, checkpoint.context_length or length))


def pair_template(recipe: Recipe, checkpoint: Checkpoint) -> tuple[str, ...]:
    """As `Pooling.template`. The default prompt is in it, as the instruction."""
    if not (recipe.task == "rerank" and recipe.causal):
        return ()
    tokenizer = _tokenizer(checkpoint.folder)
    # A template for chats may render these roles too, but doesn't name them.
    if re.search("""["']query["']""", str(tokenizer.chat_template)):
        said = {"system": recipe.default_prompt, "query": _QUERY, "document": _DOCUMENT}
        messages = [{"role": role, "content": text} for role, text in said.items() if text]
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        if parts := re.fullmatch(f"([^\ue000]*){_QUERY}([^\ue000]*){_DOCUMENT}([^\ue000]*)", text):
            return parts.groups()
    if checkpoint.config.model_type == "qwen3":
        return _QWEN3[0].format(recipe.default_prompt or _QWEN3_TASK), *_QWEN3[1:]
    if recipe.answers:
        cause = "it is to rerank, and its chat template doesn't know the roles query and document"
        raise unsupported(checkpoint.config, cause)
    return ()


def answer_tokens(module: Module, checkpoint: Checkpoint) -> tuple[int, int | None]:
    """Yes, and no."""
    if "true_token_id" in module.config:
        return module.config["true_token_id"], module.config.get("false_token_id")
    vocabulary = _tokenizer(checkpoint.folder).get_vocab()
    if not {"yes", "no"} <= vocabulary.keys():
        raise unsupported(checkpoint.config, "it is to rerank, and has no tokens for yes and no")
    return vocabulary["yes"], vocabulary["no"]
