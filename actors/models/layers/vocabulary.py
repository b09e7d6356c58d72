"""The embedding and the output head."""

from typing import Any

import torch

from actors.models.layers.loader import LayerLoader
from actors.models.quantization import is_stored

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class Vocabulary:
    """A rank has some of the embedding's features, and of a head of its own some of the tokens."""

    def __init__(self, loader: LayerLoader) -> None:
        checkpoint, self._kernels, self._shard = loader.checkpoint, loader.kernels, loader.shard
        config = checkpoint.config
        self.tokens, self.hidden = shape = config.vocab_size, config.hidden_size
        self._features = features = self._shard.features(self.hidden)
        table, head = (loader.part(name, *shape, columns=features) for name in (EMBEDDING, HEAD))
        self._headless = loader.headless
        self._tied = config.tie_word_embeddings and (
            not is_stored(checkpoint, HEAD)
            or (
                f"{HEAD}.weight" in checkpoint
                and checkpoint.same(f"{HEAD}.weight", f"{EMBEDDING}.weight")
            )
        )
        self._head = loader.linear(table, adaptable=False)
        self._table = self._head.products[0].weight
        if not (self._tied or self._headless):
            own = head._replace(rows=self._shard.features(self.tokens), columns=range(self.hidden))
            self._head = loader.linear(own, adaptable=False)

    def embed(self, step: Any) -> Any:
        x, kernels = self._kernels.embed(self._table, step), self._kernels
        whole = self._shard.size == 1
        return x if whole else kernels.array(self._shard.gather(kernels.tensor(x), self.hidden))

    def logits(self, x: Any) -> torch.Tensor:
        kernels, features = self._kernels, self._features
        if self._headless:
            return kernels.tensor(x)
        if not self._tied:
            return self._shard.gather(kernels.tensor(self._head(x)), self.tokens)
        own = kernels.array(kernels.tensor(x)[:, features.start : features.stop])
        return kernels.tensor(self._head(own))
