"""An encoder's input as the first part of an engine's sequence, where it is cached like any other.

The input is padded to whole blocks, which hold its cross-attention KV. The decoder's tokens follow.
"""

from collections.abc import Sequence
from dataclasses import replace

from actors.config import ModelInfo
from actors.protocol import EngineRequest
from cache.keys import BlockHash, block_keys, key_of


def for_encoder(asked: EngineRequest, model: ModelInfo) -> EngineRequest:
    """With its prompt as the encoder's input, if the model has an encoder."""
    if not model.decoder_prefix:
        return asked
    root, padded = _laid_out(asked.root, asked.prompt, model)
    prompt = [*padded, *model.decoder_prefix]
    return replace(
        asked,
        prompt=prompt,
        root=root,
        keys=block_keys(root, prompt, model.settings.block_size),
        encoder_tokens=len(asked.prompt),
        unsplit=((0, len(padded)),),
    )


def input_keys(root: BlockHash, tokens: Sequence[int], model: ModelInfo) -> list[BlockHash]:
    """As `block_keys`, for an encoder's input."""
    return block_keys(*_laid_out(root, tokens, model), model.settings.block_size)


def usable(cached_tokens: int, encoder_tokens: int) -> int:
    """How many of a prompt's tokens a cached prefix spares. Of an encoder's, it is all or none."""
    if not encoder_tokens:
        return cached_tokens
    return encoder_tokens if cached_tokens >= encoder_tokens else 0


def _laid_out(
    root: BlockHash, tokens: Sequence[int], model: ModelInfo
) -> tuple[BlockHash, list[int]]:
    """Each token's KV depends on all the others, so they are all in the root.

    The padding is the decoder's first token, which penalties count anyway.
    """
    padding = model.decoder_prefix[:1] * (-len(tokens) % model.settings.block_size)
    return key_of(root, tokens), [*tokens, *padding]
