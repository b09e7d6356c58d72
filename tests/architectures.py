"""Tiny configs of today's text families, for `save_tiny_model`: `name: (model_type, overrides)`."""

from tests.hybrids import HYBRIDS

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOWED = {"head_dim": 16, "sliding_window": 24}


def layers(*types):
    return {"num_hidden_layers": len(types), "layer_types": list(types)}


GEMMA4 = WINDOWED | {"global_head_dim": 32, "vocab_size_per_layer_input": 257}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "v_head_dim": 10}
LATENT |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "first_k_dense_replace": 1}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}

ARCHITECTURES = {
    "gemma2": (
        "gemma2",
        WINDOWED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 12},
    ),
    "gemma3": (
        "gemma3_text",
        WINDOWED | layers(*[SLIDING] * 5, FULL) | {"query_pre_attn_scalar": 12},
    ),
    # With inputs for each layer. The last two layers read the KV of the two before.
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | layers(SLIDING, SLIDING, FULL, SLIDING, FULL)
        | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | layers(SLIDING, FULL)
        | {"global_head_dim": 512, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 20, "hidden_size_per_layer_input": 0},
    ),
    "gpt-oss": (
        "gpt_oss",
        WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    ),
    # The last layer scales its queries by their position, in steps of `floor_scale`.
    "llama4": (
        "llama4_text",
        {"num_hidden_layers": 3, "no_rope_layer_interval": 3, "attention_chunk_size": 24}
        | {"head_dim": 16, "floor_scale": 20, "attn_scale": 0.5}
        | {"num_local_experts": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 40},
    ),
    "ministral": ("ministral", WINDOWED | layers(FULL, SLIDING, SLIDING)),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 16,
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 64.0}
            | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.5},
        },
    ),
    # Transformers takes the long factors too, for any sequence of over 8 tokens.
    "phi3": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 8}),
    "deepseek-v2": ("deepseek_v2", LATENT | {"q_lora_rank": None}),
    "deepseek-v3": ("deepseek_v3", LATENT | {"q_lora_rank": 24, "n_group": 2, "topk_group": 1}),
    "qwen3.5": HYBRIDS["qwen3_5"],
    "qwen3-next": HYBRIDS["qwen3_next"],
    "granite4": HYBRIDS["granite4"],
    "nemotron-h": HYBRIDS["nemotron_h"],
}
