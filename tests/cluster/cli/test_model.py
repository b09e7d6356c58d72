import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from actors.config import EngineSettings, ModelSource, UnsupportedModelError
from actors.models import preflight
from cluster.cli import model
from cluster.cli.main import main
from tests.servers import write_config

LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
LLAMA_70B |= {"vocab_size": 128256, "max_position_embeddings": 131072, "dtype": "bfloat16"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """One repository, which notes what is asked of it."""
    hub = SimpleNamespace(files=["config.json", "model.safetensors"], asked=[])
    (folder := tmp_path / "snapshot").mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA_70B))

    def download(_, allow_patterns, **options):
        hub.asked += allow_patterns
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **options: hub.files)
    return hub


def check(*words):
    return CliRunner().invoke(main, ["check", *map(str, words)])


def test_check_sizes_a_model_from_its_config_and_the_settings(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "_preflight", preflight._answer)  # in this process, to save time
    config = write_config(tmp_path, 8000, engine={"device": "cuda", "kv_dtype": "fp8"})
    lines = check(config, "--model", "acme/large", "--device-memory", "80GB").output.splitlines()
    assert lines[:4] == [
        "acme/large can be served, by Warmfront's own forward pass.",
        "Weights: 141.1 GB on a GPU, for 70,553,706,496 parameters in bfloat16.",
        "KV: 169.0 kB a token in fp8, and 22.1 GB for a request of 131,072 tokens.",
        "tensor_parallel can be 1, 2, 4, 8, 16, 32, 64.",
    ]
    assert lines[4].startswith("Devices of 80GB: it needs 2,") and lines[4].endswith("needs 4.")
    assert all(name.endswith(".json") and "*" not in name for name in hub.asked)


def test_serve_refuses_before_it_fetches_weights(hub):
    with pytest.raises(UnsupportedModelError, match="tensor_parallel is 3"):
        model.fetch_if_servable(ModelSource("acme/large"), EngineSettings(tensor_parallel=3))
    assert all(name.endswith(".json") and "*" not in name for name in hub.asked)


def test_serve_does_not_wait_to_judge_a_model_that_is_here(tiny_model, monkeypatch):
    monkeypatch.delattr(model, "_preflight")
    model.fetch_if_servable(ModelSource(str(tiny_model)), EngineSettings())


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["config.json", "pytorch_model.bin"], "has its weights as .bin"),
        (["large-q4.gguf"], "has its weights as .gguf"),
        (["adapter_config.json", "adapter_model.safetensors"], "is an adapter"),
    ],
)
def test_weights_of_another_kind_are_named(hub, files, cause):
    hub.files = files
    result = check("--model", "acme/large")
    assert result.exit_code == 1 and cause in result.output


def test_a_device_size_needs_its_unit_and_check_needs_something_to_check():
    assert "such as 80GB" in check("--model", "acme/large", "--device-memory", "80").output
    assert "give a CONFIG" in check().output


def test_too_few_devices_and_too_small_ones_are_told():
    facts = {"own": False, "probed": True, "parameters": 1, "format": "awq", "kv_dtype": "int8"}
    facts |= {"length": 100, "ranks": [(1, 40e9, 1e5, 3e6), (2, 20e9, 5e4, 0), (4, 10e9, 2.5e4, 0)]}
    text = model.report("a", facts, EngineSettings(tensor_parallel=2), {"S": 8e9, "M": 16e9})
    assert "3.0 MB a request for windows and recurrent state, and 13.0 MB for a request" in text
    assert "S: no tensor_parallel makes the weights fit." in text
    assert "M: it needs 4," in text and "The config's 2 are too few." in text
