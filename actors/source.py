"""Where a model's files come from: a folder, or the Hugging Face hub."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from actors.settings import UnsupportedModelError

_WANTED = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.tiktoken", "merges.txt"]
_UNWANTED = ["*/*", "consolidated*"]  # other formats of the same weights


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
