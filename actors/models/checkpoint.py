"""A model's folder: its configs and safetensors files. No code in it is ever run."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import CONFIG_MAPPING, AutoConfig

from actors.config import UnsupportedModelError, digest_files, export_tokenizer
from actors.models.schemes import quantization_of
from actors.models.support import check_config, context_length

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_TOWER = re.compile(r"(model\.)?(vision_tower|vision_model|visual)\.")
# Some tensors are stored under other names than their modules have. They answer to both.
_RENAMED = ((r"^backbone\.", "model."),)
_BODY_ALONE = ((r"^(?=layers\.|embed_tokens\.|norm\.)", "model."),)  # as an embedder is saved
_MULTIMODAL = (
    (r"^(language_model\.)?model\.(?=layers\.|embed_tokens|norm\.)", "model.language_model."),
    (r"^language_model\.(?=lm_head\.)", ""),
    (r"^(?=vision_tower\.|visual\.|multi_modal_projector\.)", "model."),
    (r"^model\.vision_tower\.vision_model\.", "model.vision_tower."),
)


class Checkpoint:
    """Reads no weights until asked. Raises `UnsupportedModelError` for what can't be served."""

    def __init__(self, folder: Path, generates: bool = True) -> None:
        self.folder = folder
        self.config = read_config(folder, generates)
        generation = folder / "generation_config.json"
        self._generation = read_json(generation) if generation.exists() else {}
        self.quantization = quantization_of(read_json(folder / "config.json"))
        self._files: dict[str, tuple[Path, str]] = {}  # with the name that it has there
        self._shapes: dict[str, tuple[int, ...]] = {}
        matrix_types = []
        for file in _weight_files(folder):
            try:
                with safe_open(file, "pt") as tensors:
                    names = tensors.offset_keys()
                    slices = {name: tensors.get_slice(name) for name in names}
                    self._files |= {name: (file, name) for name in names}
                    self._shapes |= {name: tuple(each.get_shape()) for name, each in slices.items()}
                    matrix_types += [
                        each.get_dtype()
                        for name, each in slices.items()
                        if len(each.get_shape()) == 2
                        and (not self.quantization or self.config.vocab_size in each.get_shape())
                    ]
            except (OSError, SafetensorError) as error:
                raise UnsupportedModelError(f"can't read {file}: {error}") from error
        self.has_tower = any(map(_TOWER.match, self._files))
        multimodal = "vision_config" in read_json(folder / "config.json")
        for pattern, replacement in _RENAMED + (_MULTIMODAL if multimodal else _BODY_ALONE):
            for name in [*self._files]:
                other = re.sub(pattern, replacement, name)
                self._files.setdefault(other, self._files[name])
                self._shapes.setdefault(other, self._shapes[name])
        if self.quantization:  # Its type is that of the embedding, which is left in floats.
            matrix_types = [kind for kind in matrix_types if kind in DTYPES][:1] or ["BF16"]
        commonest = max(sorted(set(matrix_types)), key=matrix_types.count, default="absent")
        if commonest not in DTYPES:
            raise UnsupportedModelError(f"the weights are {commonest}, not {', '.join(DTYPES)}")
        self.dtype = DTYPES[commonest]

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def whole_config(self) -> Any:
        return read_whole_config(self.folder)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise UnsupportedModelError(f"the checkpoint is missing the tensor {name}")
        return self._shapes[name]

    def check_shape(self, name: str, *shape: int) -> None:
        if (found := self.shape(name)) != shape:
            raise UnsupportedModelError(f"{name} has shape {found}, but the config says {shape}")

    def raw(self, name: str, part: Sequence[range] = ()) -> torch.Tensor:
        """A tensor or a part of it, as stored, in memory of its own."""
        shape, index = self.shape(name), tuple(slice(each.start, each.stop) for each in part)
        if any(each.stop > size for each, size in zip(part, shape, strict=False)):
            raise UnsupportedModelError(f"{name} has shape {shape}, which is too small")
        # Opened for each tensor, since a mapped file's pages count against the process.
        file, stored = self._files[name]
        with safe_open(file, "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(stored)[index]
            return tensor.clone(memory_format=torch.contiguous_format)

    def read(self, name: str, *shape: int, part: Sequence[range] = ()) -> torch.Tensor:
        """`raw`, of a float tensor of this shape."""
        self.check_shape(name, *shape)
        if (tensor := self.raw(name, part)).dtype not in DTYPES.values():
            raise UnsupportedModelError(f"{name} is quantized to {tensor.dtype}")
        return tensor

    def same(self, name: str, other: str) -> bool:
        rows, step = self.shape(name)[0], 8192
        parts = ([range(first, min(first + step, rows))] for first in range(0, rows, step))
        alike = self.shape(name) == self.shape(other)
        return alike and all(self.raw(name, part).equal(self.raw(other, part)) for part in parts)

    def digest(self) -> str:
        """A hash of the config's and the weights' bytes, wherever they are kept."""
        files = sorted({file for file, _ in self._files.values()})
        return digest_files([self.folder / "config.json", *files])

    @property
    def context_length(self) -> int | None:
        return context_length(self.config)

    @property
    def eos_ids(self) -> frozenset[int]:
        ids = self._generation.get("eos_token_id")
        if ids is None:
            ids = getattr(self.config, "eos_token_id", None)
        own = [id for id in _tokenizers_eos(self.folder) if id < self.config.vocab_size]
        return frozenset([*own, *([ids] if isinstance(ids, int) else ids or ())])

    @property
    def sampling_defaults(self) -> dict[str, float]:
        values = {field: self._generation.get(field) for field in SAMPLING_FIELDS}
        return {field: value for field, value in values.items() if value is not None}


def _tokenizers_eos(folder: Path) -> list[int]:
    """A chat model's template ends its turns with this, and its configs don't always say so."""
    if not (folder / "tokenizer_config.json").exists():
        return []
    files = export_tokenizer(folder)
    name = json.loads(files["tokenizer_config.json"]).get("eos_token")
    added = json.loads(files["tokenizer.json"])["added_tokens"]
    return [token["id"] for token in added if token["content"] == name]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UnsupportedModelError(f"can't read {path}: {error}") from error


def read_config(folder: Path, generates: bool = True) -> Any:
    """The text config, of a model that can be served as far as that shows."""
    check_config(config := read_whole_config(folder), generates)
    return config.get_text_config()


def read_whole_config(folder: Path) -> Any:
    """Of which a multimodal checkpoint's text config is a part."""
    model_type = read_json(folder / "config.json").get("model_type")
    if model_type not in CONFIG_MAPPING:
        raise UnsupportedModelError(
            f"transformers doesn't know the model type {model_type!r}, "
            "and a checkpoint's own code is never run"
        )
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each config class validates in its own way
        raise UnsupportedModelError(f"{folder / 'config.json'} is invalid: {error}") from error


def _weight_files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists():
        return [whole]
    if not index.exists():
        raise UnsupportedModelError(f"{folder} has no {whole.name}; only safetensors are loaded")
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
