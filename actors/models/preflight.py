"""Judges a model by its `config.json`, before any weights are fetched.

The command runs it as a program, so as not to import torch: FOLDER SETTINGS [measure].
"""

import json
import sys
from pathlib import Path
from typing import Any

from actors.config import EngineSettings, UnsupportedModelError
from actors.models.checkpoint import read_config, read_json, read_whole_config
from actors.models.pooling.recipe import read_recipe
from actors.models.schemes import is_reordered, quantization_of
from actors.models.support import check_chunk_reuse, check_settings, takes_own_pass


def check_model(folder: Path, settings: EngineSettings) -> None:
    """Raises `UnsupportedModelError` if the model, or the settings for it, can't be served."""
    recipe = read_recipe(folder, settings)
    config, whole = read_config(folder, generates=not recipe), read_whole_config(folder)
    quantization = quantization_of(read_json(folder / "config.json"))
    if recipe and not recipe.causal:  # It keeps no KV, so chunk reuse is idle.
        check_settings(config, quantization, settings)
        return
    if settings.reuses_chunks:
        check_chunk_reuse(whole)
    # Importing transformers' modeling code costs a second and 80 MB that Llama doesn't need.
    if whole.is_encoder_decoder:
        from actors.models.cross_attention import seq2seq_skeleton

        seq2seq_skeleton(folder, None if settings.quantization == "auto" else settings.quantization)
    elif not takes_own_pass(whole, settings) or is_reordered(quantization):
        from actors.models.skeleton import Skeleton

        Skeleton(folder, quantization).check(settings)
    check_settings(config, quantization, settings)


def _answer(folder: Path, settings: EngineSettings, measure: bool) -> dict[str, Any]:
    try:
        check_model(folder, settings)
        if not measure:
            return {}
        from actors.models.footprint import footprint

        return footprint(folder, settings)
    except UnsupportedModelError as error:
        return {"refusal": str(error)}


if __name__ == "__main__":
    given = EngineSettings(**json.loads(sys.argv[2]))
    print(json.dumps(_answer(Path(sys.argv[1]), given, measure=len(sys.argv) > 3)))
