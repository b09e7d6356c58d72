"""What a folder with nothing but `config.json` tells."""

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig

from actors.config import EngineSettings, UnsupportedModelError
from actors.models.footprint import footprint
from actors.models.preflight import check_model
from actors.worker.loading import load
from tests.architectures import ARCHITECTURES
from tests.tiny import DEFAULTS, save_tiny_model

AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
REORDERED = {"quantization_config": {"quant_method": "gptq", "bits": 4, "desc_act": True}}


@pytest.mark.parametrize(
    ("family", "fields", "settings", "cause"),
    [
        ("bert", {}, {}, "encoder"),
        ("llama", {"architectures": ["LlamaModel"]}, {}, "no head"),
        ("bloom", {}, {}, "AttentionInterface"),
        ("deepseek_v32", {}, {}, "layers of the kind indexed_attention"),
        ("doge", {}, {}, "another mask"),
        ("mamba", {}, {}, "no attention layer"),
        (
            "qwen3_next",
            {"num_hidden_layers": 4},
            {"reuses_chunks": True},
            "cache_reuse .* recurrent layers",
        ),
        ("t5", {}, {"reuses_chunks": True}, "cache_reuse .* an encoder"),
        ("gpt_oss", {}, {"reuses_chunks": True}, "cache_reuse .* sinks"),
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
    assert facts["ranks"][0] == (1, stored, load(tmp_path, settings)[1].settings.kv_cache, 0)
    assert (facts["own"], facts["probed"]) == (family == "qwen3", True)


def facts_of(folder, name, fields=(), **settings):
    family, overrides = ARCHITECTURES[name]
    AutoConfig.for_model(family, **DEFAULTS | overrides | dict(fields)).save_pretrained(folder)
    check_model(folder, settings := EngineSettings(device="cpu", **settings))
    facts = footprint(folder, settings)
    assert facts["probed"]
    return {ranks: (token, request) for ranks, _, token, request in facts["ranks"]}


def test_windows_count_for_a_request_and_not_for_each_token(tmp_path):
    layer = 2 * 2 * 16 * 4  # keys and values, heads, head size, float32
    held = 5 * 3 * 16 * layer  # in five layers, the three blocks that a window of 24 may touch
    assert facts_of(tmp_path, "gemma3")[1] == (layer, held)
    assert facts_of(tmp_path, "gemma3")[2] == (layer // 2, held // 2)
    assert facts_of(tmp_path, "gemma3", sliding_windows="keep")[1] == (6 * layer, 0)


def test_every_rank_has_a_whole_latent_and_a_whole_state(tmp_path):
    assert set(facts_of(tmp_path, "deepseek-v3").values()) == {(2 * (32 + 8) * 4, 0)}
    state = 2 * 4 * 64 * 64 * 4  # layers, heads, key size, value size, float32; and a convolution's
    ranks = facts_of(tmp_path, "qwen3.5", {"linear_key_head_dim": 64, "linear_value_head_dim": 64})
    assert (ranks[1][0], ranks[2][0]) == (256, 128)
    assert all(state < request < 1.2 * state for _, request in ranks.values())


@pytest.mark.parametrize("family", ["mistral3", "qwen2_5_vl", "llama4", "gemma4", "t5"])
def test_multimodal_and_encoder_decoder_models_are_sized(tmp_path, family):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    check_model(tmp_path, EngineSettings())
    assert footprint(tmp_path, EngineSettings())["ranks"][0][2] > 0


def test_experts_are_quantized_but_not_their_router_nor_what_was_left_out(tmp_path):
    sizes = DEFAULTS | {"hidden_size": 128, "intermediate_size": 256, "dtype": "float16"}
    awq = AWQ["quantization_config"] | {"modules_to_not_convert": ["self_attn"]}
    AutoConfig.for_model("mixtral", **sizes, quantization_config=awq).save_pretrained(tmp_path)
    facts, experts = footprint(tmp_path, EngineSettings()), 2 * 8 * 3 * 128 * 256
    assert facts["ranks"][0][1] == 2 * (facts["parameters"] - experts) + experts * (0.5 + 3 / 128)
