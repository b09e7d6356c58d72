"""Chooses a model's forward pass, and loads its weights."""

from actors.config import EngineSettings
from actors.kernels.interface import AnyKernels
from actors.models.checkpoint import Checkpoint
from actors.models.interface import Model
from actors.models.layers.loader import LayerLoader
from actors.models.llama import Llama
from actors.models.shard import Shard
from actors.models.support import has_vision, takes_own_pass


def build_model(
    checkpoint: Checkpoint,
    kernels: AnyKernels,
    shard: Shard | None = None,
    settings: EngineSettings | None = None,
    headless: bool = False,
) -> Model:
    """Or raise `UnsupportedModelError`. With several ranks, all must call it at once."""
    settings = settings or EngineSettings()
    quantization = None if settings.quantization == "auto" else settings.quantization
    loader = LayerLoader(checkpoint, kernels, shard, quantization, settings.max_model_len, headless)
    whole = checkpoint.whole_config()
    if takes_own_pass(whole, settings):
        return Llama(loader)
    # Importing transformers' modeling code costs a second and 80 MB that Llama doesn't need.
    if whole.is_encoder_decoder:
        from actors.models.encoder_decoder import EncoderDecoder

        return EncoderDecoder(loader)
    if has_vision(whole):
        from actors.models.vision import VisionModel

        return VisionModel(loader)
    from actors.models.modules import ModuleModel

    return ModuleModel(loader)
