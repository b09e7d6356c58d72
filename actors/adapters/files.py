"""An adapter as PEFT saves it. Checking it takes only the files' headers, and no torch."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from actors.config import ModelInfo, digest_files, is_path

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# With any of these set, an adapter is more than a low-rank product added to a projection.
_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_LAYER_CHOICES = ("layers_to_transform", "exclude_modules")
# The initializations that are known to leave the base model as it is.
_SAFE_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterError(ValueError):
    pass


class Pair(NamedTuple):
    down: str  # the tensors' names
    up: str
    shape: tuple[int, int]  # of the projection
    rank: int
    scale: float


def fetch(source: str) -> tuple[Path, str]:
    """Its folder on this node, and a source that gives the same files on any other."""
    if is_path(source):
        return (folder := Path(source).expanduser().resolve()), str(folder)
    from huggingface_hub import snapshot_download

    name, _, revision = source.partition("@")
    try:
        found = snapshot_download(name, revision=revision or None, allow_patterns=[CONFIG, WEIGHTS])
    except Exception as error:  # The hub's errors share no narrower base.
        cause = " ".join(str(error).split())
        raise AdapterError(f"it isn't a folder, and the hub didn't give it: {cause}") from None
    return Path(found), f"{name}@{Path(found).name}"


class AdapterFiles:
    def __init__(self, folder: Path) -> None:
        self.config, self.weights = folder / CONFIG, folder / WEIGHTS
        if not self.config.is_file():
            raise AdapterError(f"there is no folder with an {CONFIG} at {folder}")
        if not self.weights.is_file():
            raise AdapterError(f"it has no {WEIGHTS}; only safetensors are loaded")
        try:
            self._settings = settings = json.loads(self.config.read_bytes())
            _check_settings(settings)
            with safe_open(self.weights, "np") as tensors:
                shapes = {key: tensors.get_slice(key).get_shape() for key in tensors.offset_keys()}
            self.pairs = _pairs(shapes, settings)
        except AdapterError:
            raise
        except (OSError, ValueError, TypeError, AttributeError, re.error, SafetensorError) as error:
            raise AdapterError(f"its files can't be read: {error}") from None

    def digest(self) -> str:
        return digest_files([self.config, self.weights])

    def check_fit(self, model: ModelInfo) -> None:
        base = self._settings.get("base_model_name_or_path")
        foreign = f"it is for another model ({base})" if base else "it is for another model"
        for name, pair in self.pairs.items():
            if name not in model.linears:
                raise AdapterError(f"{foreign}, or adapts what can't be adapted here: {name}")
            if pair.shape != model.linears[name]:
                raise AdapterError(f"{foreign}: {name} is {pair.shape}, not {model.linears[name]}")
            if pair.rank > model.settings.max_adapter_rank:
                limit = f"engine.max_adapter_rank of {model.settings.max_adapter_rank}"
                raise AdapterError(f"its rank of {pair.rank} is over the {limit}")
        targets = self._settings.get("target_modules")
        chosen = any(self._settings.get(key) is not None for key in _LAYER_CHOICES)
        if isinstance(targets, list) and not chosen:  # Then it covers all of its model's layers.
            for name in sorted(model.linears.keys() - self.pairs):
                if any(f".{name}".endswith(f".{target}") for target in targets):
                    raise AdapterError(f"{foreign}: it has nothing for {name}")


def _check_settings(settings: dict[str, Any]) -> None:
    if settings.get("peft_type") != "LORA":
        raise AdapterError(f"its peft_type is {settings.get('peft_type')!r}, not 'LORA'")
    for name in _VARIANTS:
        if settings.get(name):
            raise AdapterError(f"it sets {name}, which is not supported")
    start = settings.get("init_lora_weights")
    if start is not None and str(start).lower() not in _SAFE_STARTS:
        problem = f"its init_lora_weights is {start!s:.80}, which may have changed the base model"
        raise AdapterError(f"{problem}; have PEFT convert it to plain LoRA")


def _pairs(shapes: dict[str, list[int]], settings: dict[str, Any]) -> dict[str, Pair]:
    pairs = {}
    for key in shapes:
        if not (match := _TENSOR.fullmatch(key)):
            raise AdapterError(f"it has {key}, and only projections' LoRA weights are supported")
        name = match[1]
        down, up = (f"base_model.model.{name}.lora_{half}.weight" for half in "AB")
        if down not in shapes or up not in shapes or shapes[down][:1] != shapes[up][1:]:
            raise AdapterError(f"the two matrices of {name} are no pair")
        (rank, inputs), outputs = shapes[down], shapes[up][0]
        patterns = (settings.get("alpha_pattern") or {}).items()
        alphas = (alpha for end, alpha in patterns if re.fullmatch(rf"(.*\.)?({end})", name))
        divisor = math.sqrt(rank) if settings.get("use_rslora") else rank
        scale = next(alphas, settings.get("lora_alpha", 8)) / max(divisor, 1)
        pairs[name] = Pair(down, up, (outputs, inputs), rank, scale)
    if not pairs:
        raise AdapterError("it has no weights")
    return pairs
