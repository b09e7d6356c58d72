"""Tiny random embedders and rerankers, saved as sentence-transformers would save them."""

import json
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from tests.tiny import DEFAULTS, FAMILY_DEFAULTS, randomize

CLASSES = {
    "embed": AutoModel,
    "rerank": AutoModelForSequenceClassification,
    "answer": AutoModelForCausalLM,
}
WORDS = ["[UNK]", "[PAD]", "[SEP]", "[CLS]", "yes", "no", *string.ascii_letters, *string.digits]
WORDS += [f"##{letter}" for letter in string.ascii_letters] + [*string.punctuation]
YES, NO = WORDS.index("yes"), WORDS.index("no")


def save_tiny_pooling(folder, family="bert", task="embed", pooling=None, **overrides) -> Path:
    """With a tokenizer that spells words out. The task `answer` is a decoder that says yes or no.

    An embedder normalizes what it has pooled: a Qwen3 by its last token, and others by the mean.
    """
    fields = DEFAULTS | FAMILY_DEFAULTS.get(family, {}) | {"max_position_embeddings": 512}
    fields |= {"pad_token_id": 1, "num_labels": 1} | overrides
    randomize(CLASSES[task].from_config(AutoConfig.for_model(family, **fields))).save_pretrained(
        folder
    )
    tokenizer = Tokenizer(models.WordPiece({w: n for n, w in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 3))
    special = {f"{word[1:-1].lower()}_token": word for word in WORDS[:4]}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    if task == "embed":
        mode = pooling or ("lasttoken" if family == "qwen3" else "mean")
        save_modules(folder, Pooling={"pooling_mode": mode}, Normalize=None)
    return Path(folder)


def save_modules(folder, **configs):
    """Those after the model's own, in order. Each is in a folder that has its name."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in configs.items():
        listed.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        if config:
            Path(folder, kind).mkdir(exist_ok=True)
            Path(folder, kind, "config.json").write_text(json.dumps(config))
    Path(folder, "modules.json").write_text(json.dumps(listed))


@torch.inference_mode()
def alone(folder, task, inputs, second_segment=0):
    """Transformers' last states, or its logits, for each input by itself."""
    model, results = CLASSES[task].from_pretrained(folder, attn_implementation="eager").eval(), []
    for tokens in inputs:
        given = {"input_ids": torch.tensor([tokens])}
        if second_segment:
            given["token_type_ids"] = (torch.arange(len(tokens))[None] >= second_segment).long()
        results.append(model(**given)[0][0])
    return results
