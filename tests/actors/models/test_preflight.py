"""What a folder with nothing but `config.json` tells."""

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig

from actors.config import EngineSettings, UnsupportedModelError
from actors.models.footprint import footprint
from actors.models.preflight import check_model
from actors.worker.loading import load
from tests.tiny import DEFAULTS, save_tiny_model

AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
REORDERED = {"quantization_config": {"quant_method": "gptq", "bits": 4, "desc_act": True}}


@pytest.mark.parametrize(
    ("family", "fields", "settings", "cause"),
    [
        ("bert", {}, {}, "encoder"),
        ("llama", {"architectures": ["LlamaModel"]}, {}, "no head"),
        ("bloom", {}, {}, "AttentionInterface"),
        ("gpt_oss", {}, {}, "sinks"),
        ("llama4_text", {}, {}, "uses chunked attention"),
        ("mistral3", {}, {}, "multimodal"),
        ("qwen2_5_vl", {}, {}, "multimodal"),
        ("mixtral", REORDERED, {}, "can't go with experts"),
        ("gpt_neox", AWQ, {}, "scaled its activation"),
        ("gpt2", AWQ, {}, "Conv1D"),
        ("llama", REORDERED, {"tensor_parallel": 2}, "can't go with tensor_parallel"),
        ("llama", {}, {"tensor_parallel": 3}, "the sizes that do are 1, 2, 4$"),
        ("gpt2", {}, {"tensor_parallel": 2}, "no plan"),
        ("llama", AWQ, {"quantization": "int8"}, "quantized already"),
        ("llama", {}, {"max_model_len": 2049}, "over the model's 2048"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_real_cause_is_named(tmp_path, family, fields, settings, cause):
    AutoConfig.for_model(family, **DEFAULTS | fields).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match=f"model can't be served: .*{cause}"):
        check_model(tmp_path, EngineSettings(**settings))


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_the_footprint_is_that_of_the_loaded_model(tmp_path, family):
    settings = EngineSettings(device="cpu", kernels="reference", kv_blocks=1, block_size=1)
    facts = footprint(save_tiny_model(tmp_path, family), settings)
    stored = sum(each.nbytes for each in load_file(tmp_path / "model.safetensors").values())
    assert facts["ranks"][0] == (1, stored, load(tmp_path, settings)[1].settings.kv_cache)
    assert (facts["own"], facts["probed"]) == (family == "qwen3", True)


def test_experts_are_quantized_but_not_their_router_nor_what_was_left_out(tmp_path):
    sizes = DEFAULTS | {"hidden_size": 128, "intermediate_size": 256, "dtype": "float16"}
    awq = AWQ["quantization_config"] | {"modules_to_not_convert": ["self_attn"]}
    AutoConfig.for_model("mixtral", **sizes, quantization_config=awq).save_pretrained(tmp_path)
    facts, experts = footprint(tmp_path, EngineSettings()), 2 * 8 * 3 * 128 * 256
    assert facts["ranks"][0][1] == 2 * (facts["parameters"] - experts) + experts * (0.5 + 3 / 128)
