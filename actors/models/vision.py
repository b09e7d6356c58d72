"""Multimodal checkpoints: the language model as any other, with images among its inputs."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from actors.adapters.lora import Lora
from actors.kernels.interface import Chunk, ForwardBatch
from actors.kernels.transfer import send
from actors.models.checkpoint import read_whole_config
from actors.models.hooks import run
from actors.models.images import Piece, PromptImage, grid_positions, pieces_of
from actors.models.layers.loader import LayerLoader
from actors.models.modules import ModuleModel
from actors.models.pixels import ImageProcessor, describe_vision
from actors.models.towers import multimodal_class


class VisionModel(ModuleModel):
    """Only rank 0 has the tower, and it sends the others the features that a step needs."""

    def __init__(self, loader: LayerLoader) -> None:
        checkpoint, self._ranks = loader.checkpoint, loader.shard
        folder, self._deepstack = checkpoint.folder, list[tuple[Tensor, Tensor]]()
        self.vision = (
            describe_vision(folder, read_whole_config(folder)) if checkpoint.has_tower else ""
        )
        self._encodes = bool(self.vision) and self._ranks.rank == 0
        super().__init__(loader)
        decoder = self._modules.get_decoder()
        prefix = next(name for name, each in self._modules.named_modules() if each is decoder)
        self.linears = {n: part for n, part in self.linears.items() if n.startswith(prefix)}
        if self.vision:
            self._processor = ImageProcessor(self.vision)
            for depth in range(self._processor.deepstack):
                decoder.layers[depth].register_forward_hook(partial(self._add_deepstack, depth))
        if self._encodes:  # Eager attention would hold a score for each pair of patches.
            self._modules.set_attn_implementation({"vision_config": "sdpa"})

    def encode_images(self, chunks: Sequence[Chunk]) -> None:
        """Run the tower on the tiles that these chunks are the first to need. No collectives."""
        for chunk in chunks:
            for image in chunk.images:
                if image.started:
                    image.started()
        for chunk in chunks:
            for image in chunk.images:
                if tiles := image.features.missing(image.among(chunk.start, chunk.stop)):
                    self._encode(image, tiles)
                if chunk.stop > image.places[-1]:
                    image.pixels = None

    def forward(
        self, batch: ForwardBatch, pages: Sequence[Any], lora: Lora | None = None
    ) -> Tensor:
        if self._encodes:
            self.encode_images(batch.chunks)
        if (pieces := [*pieces_of(batch)]) and self._processor.family.bidirectional:
            visible = batch.positions.copy()
            for _, _, rows in pieces:  # No step ends inside such an image.
                visible[rows] = visible[rows[-1]]
            for each in batch, *batch.layers:
                each.visible = visible
        return super().forward(batch, pages, lora)

    def _model_class(self, folder: Path) -> tuple[Any, Any]:
        return multimodal_class(folder, self._encodes)

    def _logits(
        self, batch: ForwardBatch, tokens: Tensor, positions: Tensor, outputs: Tensor
    ) -> Tensor:
        if not any(chunk.images for chunk in batch.chunks):
            return super()._logits(batch, tokens, positions, outputs)
        if self._processor.family.gridded:
            positions = send(torch.from_numpy(grid_positions(batch)), tokens.device)
        positions = positions.unsqueeze(-2)
        if not (pieces := [*pieces_of(batch)]):
            return run(self._modules, outputs, input_ids=tokens[None], position_ids=positions)
        rows = send(torch.from_numpy(np.concatenate([each.rows for each in pieces])), tokens.device)
        # The image token may be outside the vocabulary.
        embedded = self._modules.get_input_embeddings()(tokens.index_fill(0, rows, 0))
        first, *deeper = self._features(pieces, len(rows)).split(embedded.shape[1], dim=1)
        embedded[rows] = first
        self._deepstack = [(rows, each) for each in deeper]
        try:
            return run(self._modules, outputs, inputs_embeds=embedded[None], position_ids=positions)
        finally:
            self._deepstack = []

    def _add_deepstack(self, depth: int, _: Any, inputs: Any, hidden: Tensor) -> None:
        """Qwen3-VL adds features from within its tower to the outputs of its first layers."""
        if self._deepstack:
            hidden[0].index_add_(0, *self._deepstack[depth])

    def _features(self, pieces: Sequence[Piece], rows: int) -> Tensor:
        device, dtype = self._kernels.device, self._kernels.dtype
        if self._encodes:
            parts = []
            for image, tokens, _ in pieces:
                known = image.features
                for tile in known.tiles_of(tokens):
                    first = tile * known.tile_tokens
                    parts.append(
                        known.tiles[tile][max(0, tokens.start - first) : tokens.stop - first]
                    )
            features = send(torch.cat(parts), device)
        else:
            features = torch.empty(rows, self._processor.width, dtype=dtype, device=device)
        if self._ranks.size > 1:
            distributed.broadcast(features, 0)
        return features

    @torch.inference_mode()
    def _encode(self, image: PromptImage, tiles: list[int]) -> None:
        if image.pixels is None:  # Its blocks were cached when the request came, and have gone.
            assert image.decode
            image.pixels = image.decode()
        kernels, known = self._kernels, image.features
        pixels = send(torch.from_numpy(image.pixels[tiles]), kernels.device).to(kernels.dtype)
        if known.grid:
            merge = self._modules.config.vision_config.spatial_merge_size
            patches = torch.tensor([[1, *(side * merge for side in known.grid)]])
            inputs = [pixels[0], patches.to(kernels.device)]
        else:
            inputs = [pixels[None] if self._processor.family.tiled else pixels]
        output = self._modules.model.get_image_features(*inputs, return_dict=True)
        levels = output.pooler_output, *(output.get("deepstack_features") or ())
        features = torch.cat([_rows(level) for level in levels], dim=1)
        if len(features) != (tokens := len(tiles) * known.tile_tokens):
            raise ValueError(f"the tower gave {len(features)} features for {tokens} tokens")
        known.tiles.update(
            zip(tiles, features.to("cpu", kernels.dtype).chunk(len(tiles)), strict=True)
        )


def _rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Some towers give a tensor for each image, and others one for all."""
    return (features if isinstance(features, Tensor) else torch.cat([*features])).flatten(0, -2)
