"""Each `quantization_config` is shaped as its publisher's are, less the keys that we ignore."""

import pytest

from actors.models.schemes import (
    code_and_group,
    is_reordered,
    quantization_of,
    quantization_problem,
)
from tests.quantized import compressed

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
W4A16 = {"strategy": "group", "group_size": 128}


@pytest.mark.parametrize(
    ("settings", "layout", "reordered"),
    [
        (BLOCKS, (8, 128), False),  # Qwen's and DeepSeek's
        (BLOCKS | {"scale_fmt": "ue8m0"}, (8, 128), False),
        ({"quant_method": "fp8", "activation_scheme": "static"}, (8, None), False),
        ({"quant_method": "fbgemm_fp8"}, (8, None), False),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, (8, None), False),
        (AWQ | {"backend": "autoawq", "modules_to_not_convert": None}, (4, 128), False),
        (AWQ | {"version": "GEMM"}, (4, 128), False),
        (GPTQ | {"checkpoint_format": "gptq", "pack_dtype": "int32"}, (4, 128), False),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}, "+:.*down.*": {"bits": 8}}}, (4, 128), False),
        (GPTQ | {"desc_act": True, "is_marlin_format": False}, (4, 128), True),  # TheBloke's
        (GPTQ | {"desc_act": True, "group_size": -1, "bits": 8}, (8, None), False),
        (GPTQ | {"desc_act": True, "static_groups": True}, (4, 128), False),
        (compressed("naive-quantized", "float", 8, strategy="tensor"), (8, None), False),
        (compressed("pack-quantized", "int", 4, **W4A16, actorder="weight"), (4, 128), False),
        (compressed("pack-quantized", "int", 4, **W4A16, actorder="group"), (4, 128), True),
        (compressed("dense", "float", 8), (8, None), False),
        (compressed("int-quantized", "int", 4, **W4A16), (8, 128), False),
    ],
)
def test_what_we_can_read_is_taken(settings, layout, reordered):
    assert not quantization_problem(settings)
    assert (code_and_group(settings), is_reordered(settings)) == (layout, reordered)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (BLOCKS | {"fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"format": "bitblas"}, "bitblas"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"dynamic": {"+:.*down.*": {"bits": 2}}}, "2 bits"),
        (compressed("nvfp4-pack-quantized", "float", 4), "nvfp4"),
        (compressed("marlin-24", "int", 4), "marlin-24"),
        ({"group_size": 64, "bits": 4}, "unnamed"),  # MLX's
    ],
)
def test_what_we_would_misread_is_refused(settings, cause):
    assert cause in quantization_problem(settings)


def test_it_is_found_under_its_older_names():
    assert quantization_of({"compression_config": BLOCKS, "quantization": "fp8"}) == BLOCKS
    assert quantization_of({"text_config": {"quantization_config": AWQ}}) == AWQ
