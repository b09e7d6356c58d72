"""The engine's settings, what a loaded model turned out to be, and where a model comes from."""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from cache.checkpoints import KVCacheSpec

_WANTED = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.tiktoken", "merges.txt"]
_UNWANTED = ["*/*", "consolidated*"]  # other formats of the same weights
# What sentence-transformers keeps beside `config.json`. The first lists its modules' folders.
MODULES, ST_CONFIG, ST_INPUT = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)
_INDEX = "model.safetensors.index.json"
_OTHER_WEIGHTS = {".bin", ".gguf", ".h5", ".msgpack", ".onnx", ".pt", ".pth"}


AUTO = 0  # of a number: resolved on the replica's own node
EIGHT_BIT_KV = ("int8", "fp8")  # which chunk reuse would round again at every move


def _number(default: float, least: float = 1, most: float | None = None, unit: str = "") -> Any:
    return field(default=default, metadata={"least": least, "most": most, "unit": unit})


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """The settings that the scheduler reads."""

    task: Literal["auto", "generate", "embed", "rerank"] = "auto"  # as the model's files say
    block_size: int = _number(16, most=1024)
    kv_blocks: int = _number(AUTO)
    max_model_len: int = _number(AUTO, least=2)
    max_step_tokens: int = _number(AUTO)
    max_running: int = _number(AUTO)
    max_step_ms: float = _number(AUTO, least=1e-9)
    scheduling: Literal["fair", "fcfs"] = "fair"
    capacity_policy: Literal["max_utilization", "guaranteed_no_evict"] = "max_utilization"
    max_adapters: int = _number(4, most=1024)  # on the device at once
    # `auto` drafts where the steps' times say that it pays, and `ngram` whenever a draft is likely.
    speculation: Literal["auto", "ngram", False] = "auto"


@dataclass(frozen=True, kw_only=True)
class EngineSettings(SchedulerConfig):
    """The config's `engine` section, whose checks `cluster.config.engine` derives from these."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: Literal["auto", "reference", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    quantization: Literal["auto", "int8", "fp8"] = "auto"  # which leaves the checkpoint's as it is
    kv_dtype: Literal["auto", "float32", "float16", "bfloat16", "int8", "fp8"] = "auto"  # `dtype`
    sliding_windows: Literal["auto", "free", "keep"] = "auto"  # the KV that a window has passed
    tensor_parallel: int = _number(1, most=1024)  # devices in a replica; on CPUs, processes
    cuda_graphs: bool = True  # where they apply: the Llama family, on the cuda kernels
    threads: int = _number(AUTO)
    kv_cache: int = _number(AUTO, unit="bytes")  # an alternative to kv_blocks
    host_cache: int = _number(0, least=0, unit="bytes")
    disk_cache: int = _number(0, least=0, unit="bytes")
    gpu_fraction: float = _number(1.0, least=0.01, most=1)
    step_timeout: float = _number(300, most=86_400, unit="seconds")
    max_adapter_rank: int = _number(64, most=4096)
    adapter_cache: int = _number(2 << 30, least=0, unit="bytes")  # of host memory
    # Whether `cache_reuse` is set, which comes with each request. Out of the repr, as no key of
    # the config's, and since a change to it replaces no replica.
    reuses_chunks: bool = field(default=False, repr=False)

    @property
    def threads_per_rank(self) -> int:
        return max(1, self.threads // self.tensor_parallel)

    @property
    def activation_dtype(self) -> str:
        """The cpu kernels round to `dtype` only what they multiply."""
        return "float32" if self.kernels == "cpu" else self.dtype


@dataclass(frozen=True)
class Pooling:
    """What a gateway must know of a model that embeds or reranks."""

    task: Literal["embed", "rerank"]
    dimensions: int  # of `EngineOutput.pooled`
    causal: bool  # whether an input can be computed in chunks, and from a cached prefix
    normalized: bool = False
    # The rest are from its sentence-transformers files, as is `settings.max_model_len`.
    prompts: Mapping[str, str] = field(default_factory=dict)  # to go before a text, by name
    default_prompt: str = ""  # the text of the one that is used unless another is named
    lowercase: bool = False  # whether texts are lowercased before they are tokenized
    # For a decoder that reranks: the texts before the query, before the document, and after it.
    template: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelInfo:
    """A loaded model."""

    fingerprint: str  # equal only where KV is interchangeable: weights, config, dtype, layout
    vocab_size: int
    eos_ids: frozenset[int]
    sampling_defaults: Mapping[str, int | float]  # from its generation config
    settings: EngineSettings  # with nothing left on auto
    double_cost_context: int = 4096  # at which a token's attention costs as much as the rest of it
    can_shift: bool = False  # whether chunk reuse works with this model
    linears: Mapping[str, tuple[int, int]] = field(default_factory=dict, repr=False)  # whole
    cache: KVCacheSpec = field(default_factory=KVCacheSpec)
    decoder_prefix: tuple[int, ...] = ()  # with which an encoder-decoder's answers start
    # For a model that takes images: its `config.json` and its processor's settings, as JSON.
    vision: str = field(default="", repr=False)
    pooling: Pooling | None = None  # if it embeds or reranks, in place of generating

    @property
    def capacity(self) -> int:
        """The tokens of the longest request that its KV cache can run."""
        return self.cache.longest(self.settings.kv_blocks) * self.settings.block_size


class UnsupportedModelError(ValueError):
    """The model, or the settings for it, can't be served. The message names the cause."""


def is_path(source: str) -> bool:
    """Looks at the disk: a folder of that name wins over a hub id."""
    return source.startswith((".", "/", "~")) or Path(source).exists()


@dataclass(frozen=True)
class ModelSource:
    model: str  # an absolute path or a hub id
    revision: str | None = None
    commit: str | None = field(default=None, compare=False, repr=False)  # that `revision` meant

    def pinned(self) -> "ModelSource":
        """At the commit that a hub model's revision means now. Blocks."""
        from huggingface_hub import hf_hub_download

        if Path(self.model).is_absolute():
            return self
        config = hf_hub_download(self.model, "config.json", revision=self.revision)
        return replace(self, commit=Path(config).parent.name)

    def fetch(self) -> Path:
        """The model's folder on this node, downloaded with progress bars if need be."""
        folder = self._with_modules(self._download(_WANTED))
        self._check_files([file.name for file in folder.glob("*")])
        return folder

    def fetch_config(self) -> Path:
        """The same folder, without the model's weights and tokenizer."""
        from huggingface_hub import list_repo_files

        if Path(self.model).is_absolute():
            return self.fetch()
        folder = self._with_modules(self._download(["config.json", MODULES, ST_CONFIG, ST_INPUT]))
        if has_weights(folder):
            return folder
        try:
            names = list_repo_files(self.model, revision=folder.name)
        except Exception:  # Offline, or a mirror that lists nothing. The download will tell.
            names = ["model.safetensors", *(file.name for file in folder.glob("*"))]
        self._check_files(names)
        return folder

    def _with_modules(self, folder: Path) -> Path:
        files = "config.json", "model.safetensors"
        if names := [
            f"{path}/{file}" for _, path in read_modules(folder) if path for file in files
        ]:
            replace(self, commit=folder.name)._download(names, unwanted=[])
        return folder

    def _download(self, patterns: list[str], unwanted: list[str] = _UNWANTED) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import IncompleteSnapshotError

        if (folder := Path(self.model)).is_absolute():
            if not folder.is_dir():
                raise UnsupportedModelError(f"model {self.model!r} is not a folder")
            return folder
        commit = self.commit
        with suppress(Exception):  # A mirror may list another commit than the one that it serves.
            commit = commit or self.pinned().commit
        try:
            return Path(
                snapshot_download(
                    self.model,
                    revision=commit or self.revision,
                    allow_patterns=patterns,
                    ignore_patterns=unwanted,
                )
            )
        except IncompleteSnapshotError as error:  # Offline, and what is missing may not matter.
            return Path(error.snapshot_path)
        except Exception as error:  # The hub's errors share no narrower base.
            raise UnsupportedModelError(
                f"model {self.model!r} is not a folder, and can't be fetched from the hub: "
                + " ".join(str(error).split())
            ) from error

    def _check_files(self, names: list[str]) -> None:
        refusal = f"this model can't be served: {self.model!r}"
        if "config.json" not in names and "adapter_config.json" in names:
            raise UnsupportedModelError(f"{refusal} is an adapter, and not a whole model")
        if not {"model.safetensors", _INDEX} & set(names):
            others = ", ".join(sorted({Path(name).suffix for name in names} & _OTHER_WEIGHTS))
            cause = f"has its weights as {others}" if others else "has no model.safetensors"
            raise UnsupportedModelError(f"{refusal} {cause}; only safetensors are loaded")
        if "config.json" not in names:
            raise UnsupportedModelError(f"{refusal} has no config.json")


def read_modules(folder: Path) -> list[tuple[str, str]]:
    """The class and the subfolder of each of its sentence-transformers modules, if it has any."""
    if not (file := folder / MODULES).exists():
        return []
    try:
        modules = [(each["type"].strip(), each["path"]) for each in json.loads(file.read_bytes())]
        if strays := [path for _, path in modules if not re.fullmatch(r"(\w[\w.-]*)?", path)]:
            raise ValueError(f"{strays[0]!r} is not the name of a subfolder")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UnsupportedModelError(f"can't read {file}: {error}") from error
    return modules


def has_weights(folder: Path) -> bool:
    """Whether a model's folder has all of them."""
    try:
        names = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
    except (OSError, ValueError, KeyError):
        names = {"model.safetensors"}
    return all((folder / name).exists() for name in names)


@lru_cache(1)
def export_tokenizer(folder: Path) -> dict[str, bytes]:
    """Files from which `PreTrainedTokenizerFast` gives the ids that `AutoTokenizer` gives.

    The hub's own files don't always, and `AutoTokenizer` imports torch, which a gateway must not.
    """
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # An older multimodal checkpoint keeps the template that knows images in its processor's file.
    older = Path(folder, "chat_template.json")
    if older.exists() and not older.with_suffix(".jinja").exists():
        tokenizer.chat_template = json.loads(older.read_bytes())["chat_template"]
    with tempfile.TemporaryDirectory() as target:
        tokenizer.save_pretrained(target)
        files = (file for file in Path(target).rglob("*") if file.is_file())
        return {str(file.relative_to(target)): file.read_bytes() for file in files}


def digest_files(paths: Iterable[Path]) -> str:
    def digest_of(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor() as threads:
        return hashlib.sha256(b"".join(threads.map(digest_of, paths))).hexdigest()
