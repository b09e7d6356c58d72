"""The forward pass over a packed batch: our own for the Llama family, transformers' for others."""

from actors.kernels.interface import AnyKernels
from actors.models import llama
from actors.models.checkpoint import Checkpoint
from actors.models.interface import Model


def build_model(checkpoint: Checkpoint, kernels: AnyKernels) -> Model:
    """Load the weights, or raise `UnsupportedModelError`."""
    if llama.in_family(checkpoint.config):
        return llama.Llama(checkpoint, kernels)
    # Importing transformers' modeling code costs a second and 80 MB that Llama doesn't need.
    from actors.models.modules import ModuleModel

    return ModuleModel(checkpoint, kernels)
