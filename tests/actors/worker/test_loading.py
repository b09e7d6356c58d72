import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import psutil
import pytest
import torch
from numba.core.event import install_recorder
from safetensors.torch import load_file, save_file

from actors.config import EngineSettings, UnsupportedModelError
from actors.engine.plan import StepPlan
from actors.kernels.cpu import CpuKernels
from actors.kernels.interface import Chunk
from actors.protocol import SamplingParams
from actors.worker.loading import load
from tests.tiny import save_tiny_model

BLOCK_BYTES = 2 * 2 * 2 * 16 * 12 * 4  # layers, keys and values, heads, tokens, head size, float32
PLAN = [Chunk("a", [5, 6, 7], 3, 0, 3, [0], SamplingParams(temperature=0))]


@pytest.fixture
def folder(tmp_path):
    return save_tiny_model(tmp_path / "model")


def start(folder, **settings):
    return load(folder, EngineSettings(**{"device": "cpu", "threads": 1} | settings))


def info_of(folder, **settings):
    return start(folder, **settings)[1]


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_defaults_on_a_cpu(tmp_path):
    info = info_of(save_tiny_model(tmp_path, dtype="bfloat16"), threads=0)
    assert (info.settings.kernels, info.settings.dtype, info.vocab_size) == ("cpu", "float32", 257)
    assert (
        info.settings.max_model_len,
        info.settings.max_step_tokens,
        info.settings.max_running,
    ) == (2048, 512, 64)
    assert info.settings.kv_cache == info.settings.kv_blocks * BLOCK_BYTES <= 2 << 30
    assert info.settings.threads == torch.get_num_threads()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_gpu_replica_fills_its_fraction_and_no_more(tmp_path):
    runner, info = load(
        save_tiny_model(tmp_path, dtype="bfloat16"),
        EngineSettings(block_size=256, gpu_fraction=0.2),
    )
    assert (info.settings.device, info.settings.kernels, info.settings.dtype) == (
        "cuda",
        "cuda",
        "bfloat16",
    )
    assert 0.1 < info.settings.kv_cache / torch.cuda.mem_get_info()[1] < 0.2
    assert runner.step(PLAN)["a"].token is not None


def test_explicit_settings_win(folder):
    settings = {"kernels": "reference", "dtype": "float16", "threads": 3, "block_size": 5}
    settings |= {"kv_blocks": 2, "max_model_len": 9, "max_step_tokens": 1, "max_running": 1}
    assert settings.items() <= asdict(info_of(folder, **settings).settings).items()


def test_a_sixteen_bit_dtype_on_a_cpu_picks_the_reference_kernels(folder):
    assert info_of(folder, dtype="float16").settings.kernels == "reference"


def test_a_cache_size_becomes_whole_blocks_that_cost_nothing_until_used(folder):
    info_of(folder)  # so that compiling is not counted
    before = psutil.Process().memory_info().rss
    runner, info = start(folder, kv_cache=1 << 30)
    assert runner.pages.nbytes == info.settings.kv_cache == (1 << 30) // BLOCK_BYTES * BLOCK_BYTES
    assert psutil.Process().memory_info().rss - before < 100 << 20


def test_the_thread_count_follows_the_executor_to_another_thread(folder):
    runner, _ = start(folder, threads=2)
    tokens = runner.step(PLAN)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.set_num_threads, 1).result()
        assert pool.submit(runner.step, PLAN).result() == tokens
        assert pool.submit(torch.get_num_threads).result() == 2


def test_nothing_is_compiled_after_the_start(tmp_path):
    runner, _ = start(save_tiny_model(tmp_path, "qwen3", dtype="float16"))
    decode = Chunk("b", [1] * 9, 3, 8, 9, [4], SamplingParams())
    with install_recorder("numba:compiler_lock") as compilations:
        runner.step([Chunk("a", [5] * 40, 40, 0, 40, [3, 1, 2], SamplingParams()), decode])
        runner.step([decode])
    assert not compilations.buffer


def test_a_step_in_which_nothing_samples_returns_no_tokens(folder):
    runner, _ = start(folder)
    assert runner.step([Chunk("a", [5, 6, 7], 3, 0, 2, [0], SamplingParams())])["a"].token is None
    assert runner.submit(StepPlan()).result()[:2] == ({}, [])


def test_the_fingerprint_changes_exactly_when_kv_would(folder, tmp_path):
    original = info_of(folder).fingerprint
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert info_of(copy, kv_blocks=3, max_model_len=99).fingerprint == original
    edit(copy / "config.json", rms_norm_eps=0.1)
    others = [
        info_of(copy),
        info_of(folder, block_size=8),
        info_of(folder, kernels="reference"),
        info_of(folder, kernels="reference", dtype="float16"),
        info_of(save_tiny_model(folder, seed=1)),
    ]
    assert len({original, *(info.fingerprint for info in others)}) == 6


def test_the_generation_config_supplies_every_eos_and_only_the_defaults_it_sets(folder):
    edit(folder / "generation_config.json", eos_token_id=[2, 7], temperature=0.6, top_k=0)
    info = info_of(folder)
    assert (info.eos_ids, info.sampling_defaults) == ({2, 7}, {"temperature": 0.6, "top_k": 0})
    (folder / "generation_config.json").unlink()
    info = info_of(folder)
    assert (info.eos_ids, info.sampling_defaults) == ({2}, {})


def test_the_tokenizers_own_eos_ends_the_output_too(folder, real_model):
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(real_model / name, folder)
    edit(folder / "generation_config.json", eos_token_id=7)
    assert info_of(folder).eos_ids == {2, 7}


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_kernel_that_disagrees_with_the_reference_stops_the_start(folder, monkeypatch, factor):
    attend = CpuKernels.attend
    monkeypatch.setattr(CpuKernels, "attend", lambda *args: attend(*args) * factor)
    with pytest.raises(UnsupportedModelError, match="attend differs from the reference"):
        start(folder)


def test_a_llama_on_the_reference_kernels_imports_little(folder):
    script = (
        "import sys, pathlib; from actors.worker.loading import EngineSettings, load;"
        "load(pathlib.Path(sys.argv[1]), EngineSettings(device='cpu', kernels='reference'));"
        "print(*sorted({'numba', 'ray', 'redis', 'transformers.modeling_utils'} & {*sys.modules}))"
    )
    root = Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", script, folder], cwd=root) == b"\n"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_model_len": 2049}, "max_model_len is 2049, over the model's 2048"),
        ({"kv_cache": 100}, "one block takes"),
        ({"kv_cache": 1 << 60}, "no memory"),
        ({"kernels": "fast"}, "unknown kernels"),
    ],
    ids=str,
)
def test_impossible_settings_are_refused(folder, settings, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        start(folder, **settings)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"architectures": ["LlamaForTokenClassification"]}, "no head that predicts"),
        ({"model_type": "mamba"}, "state-space"),
        ({"model_type": "falcon", "alibi": True}, "ALiBi"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "x.Y"}}, "own code is never run"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "GPTQ to 3 bits"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized by bitsandbytes"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ({"intermediate_size": 38}, "gate_proj.weight has shape"),
        ({"attention_bias": True}, "missing the tensor .*q_proj.bias"),
        ({"hidden_size": "wide"}, "config.json is invalid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configs_that_cannot_be_served_are_refused_by_name(folder, fields, cause):
    if fields.get("model_type") == "falcon":  # whose head size is not a setting
        (folder / "config.json").write_text("{}")
    edit(folder / "config.json", **fields)
    with pytest.raises(UnsupportedModelError, match=cause):
        start(folder)


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("bert", {}, "encoder"),
        ("xlm", {}, "can't be served"),
        ("bloom", {}, "AttentionInterface"),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, "logits are not its own"),
    ],
)
def test_modules_that_paged_attention_cannot_run_are_refused(tmp_path, family, overrides, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        start(save_tiny_model(tmp_path, family, **overrides))


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "model.norm.weight"), ("gpt2", "transformer.ln_f.weight")]
)
def test_a_missing_tensor_is_named(tmp_path, family, name):
    file = save_tiny_model(tmp_path, family) / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items() if key != name}
    save_file(tensors, file)
    with pytest.raises(UnsupportedModelError, match=f"missing the tensor {name}"):
        start(tmp_path)


def test_damaged_or_absent_files_are_refused(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UnsupportedModelError, match=r"can't read .*model\.safetensors"):
        start(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(UnsupportedModelError, match="only safetensors"):
        start(folder)
    with pytest.raises(UnsupportedModelError, match=r"can't read .*config\.json"):
        start(folder / "nowhere")
