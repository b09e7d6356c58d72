"""What a replica's engine is asked for, and what it turned out to be."""

import hashlib
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

_WANTED = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.tiktoken", "merges.txt"]
_UNWANTED = ["*/*", "consolidated*"]  # other formats of the same weights


@dataclass(frozen=True)
class EngineSettings:
    """The config's `engine` section. None means auto: resolved on the replica's own node."""

    device: str | None = None  # cpu, cuda
    kernels: str | None = None  # reference, cpu, cuda
    dtype: str | None = None  # float32, float16, bfloat16
    threads: int | None = None
    block_size: int = 16
    kv_blocks: int | None = None
    kv_cache: int | None = None  # bytes; an alternative to kv_blocks
    host_cache: int = 0  # bytes, as is the next
    disk_cache: int = 0
    gpu_fraction: float = 1.0
    cuda_graphs: bool = True  # where they apply: the Llama family, on the cuda kernels
    max_model_len: int | None = None
    max_step_tokens: int | None = None
    max_running: int | None = None
    max_step_ms: float | None = None
    step_timeout: float = 300  # seconds; far above one step of a large model on a CPU
    scheduling: str = "fair"  # fcfs
    capacity_policy: str = "max_utilization"  # guaranteed_no_evict
    max_adapters: int = 4  # on the device at once
    max_adapter_rank: int = 64
    adapter_cache: int = 2 << 30  # bytes of host memory


@dataclass(frozen=True)
class ModelInfo:
    """A loaded model and its engine's effective limits."""

    fingerprint: str  # equal only where KV is interchangeable: weights, config, dtype, layout
    vocab_size: int
    eos_ids: frozenset[int]
    sampling_defaults: Mapping[
        str, float
    ]  # `SamplingParams` fields that the generation config sets
    device: str
    kernels: str
    dtype: str
    threads: int
    block_size: int
    kv_blocks: int
    kv_cache: int
    max_model_len: int
    max_step_tokens: int
    max_running: int
    max_step_ms: float
    double_cost_context: int  # at which a token's attention costs as much as the rest of it
    scheduling: str
    capacity_policy: str
    can_shift: bool = False  # whether chunk reuse works with this model
    cuda_graphs: bool = False  # whether decode steps are replayed
    max_adapters: int = 4
    max_adapter_rank: int = 64
    linears: Mapping[str, tuple[int, int]] = field(default_factory=dict, repr=False)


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
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import IncompleteSnapshotError

        folder = Path(self.model)
        if not folder.is_absolute():
            try:
                folder = Path(
                    snapshot_download(
                        self.model,
                        revision=self.commit or self.revision,
                        allow_patterns=_WANTED,
                        ignore_patterns=_UNWANTED,
                    )
                )
            except IncompleteSnapshotError as error:  # Offline, and what is missing may not matter.
                folder = Path(error.snapshot_path)
            except Exception as error:  # The hub's errors share no narrower base.
                raise UnsupportedModelError(
                    f"model {self.model!r} is not a folder, and can't be fetched from the hub: "
                    + " ".join(str(error).split())
                ) from error
        if not folder.is_dir():
            raise UnsupportedModelError(f"model {self.model!r} is not a folder")
        for needed in "config.json", "*.safetensors":
            if not any(folder.glob(needed)):
                raise UnsupportedModelError(f"model {self.model!r} has no {needed}")
        return folder


def export_tokenizer(folder: Path) -> dict[str, bytes]:
    """Files from which `PreTrainedTokenizerFast` gives the ids that `AutoTokenizer` gives.

    The hub's own files don't always, and `AutoTokenizer` imports torch, which a gateway must not.
    """
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as target:
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False).save_pretrained(target)
        files = (file for file in Path(target).rglob("*") if file.is_file())
        return {str(file.relative_to(target)): file.read_bytes() for file in files}


def digest_files(paths: Iterable[Path]) -> str:
    def digest_of(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor() as threads:
        return hashlib.sha256(b"".join(threads.map(digest_of, paths))).hexdigest()
