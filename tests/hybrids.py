"""Tiny configs of the families with recurrent layers, as `save_tiny_model` takes them."""

DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
QWEN = DELTA_NET | {"head_dim": 16}
QWEN_EXPERTS = QWEN | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
MAMBA = {
    "mamba_n_heads": 4,
    "mamba_d_head": 12,
    "mamba_expand": 1,
    "mamba_n_groups": 2,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
}

HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", QWEN),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", QWEN_EXPERTS),
    "olmo_hybrid": ("olmo_hybrid", DELTA_NET),
    "granite4": (
        "granitemoehybrid",
        MAMBA
        | {
            "layer_types": ["mamba", "attention", "mamba"],
            "num_hidden_layers": 3,
            "num_local_experts": 4,
            "shared_intermediate_size": 16,
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            "hybrid_override_pattern": "M*-ME",
            "num_hidden_layers": 5,
            "head_dim": 12,
            "mamba_num_heads": 4,
            "mamba_head_dim": 12,
            "n_groups": 2,
            "ssm_state_size": 8,
            "chunk_size": 16,
            "n_routed_experts": 4,
            "moe_intermediate_size": 16,
            "moe_shared_expert_intermediate_size": 16,
        },
    ),
    "bamba": ("bamba", MAMBA | {"attn_layer_indices": [1], "num_hidden_layers": 3}),
    "falcon_h1": ("falcon_h1", MAMBA | {"mamba_d_ssm": 48, "head_dim": 12}),
    "lfm2": (
        "lfm2",
        {
            "layer_types": ["conv", "full_attention", "conv"],
            "num_hidden_layers": 3,
            "block_auto_adjust_ff_dim": False,
        },
    ),
}
