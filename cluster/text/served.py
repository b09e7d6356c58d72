"""A model, as much of it as a gateway has."""

from dataclasses import dataclass

from actors.settings import ModelCard
from cluster.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ServedModel:
    card: ModelCard
    tokenizer: Tokenizer
