"""Tiny random models of the architectures that people train, each with what is unusual about it.

A family is saved as its makers publish it. So one with a vision tower has that tower, and its
language layers sit under a prefix.
"""

from tiny import END, GPT2_SIZES, SIZES, make_tokenizer

WINDOW = 6  # tokens; shorter than the tests' prompts and replies, so that it matters
_TOKENS = {"vocab_size": 512, "eos_token_id": END, "pad_token_id": END, "bos_token_id": None}
_TEXT = SIZES | _TOKENS
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0] * 12,
    "long_factor": [1.0 + index for index in range(12)],
}
_QWEN35_TEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_GEMMA4_TEXT = {
    "num_hidden_layers": 4,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 512,
    "hidden_size_per_layer_input": 16,
    "final_logit_softcapping": 3.0,
}

# By the name that the manual uses: the `model_type`, and the arguments of its config.
FAMILIES = {
    "Llama 3": ("llama", _TEXT | {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True}),
    "Qwen2.5": ("qwen2", _TEXT | {"tie_word_embeddings": True}),
    "Qwen3": ("qwen3", _TEXT),
    "Qwen3-MoE": ("qwen3_moe", _TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "Qwen3.5": (
        "qwen3_5",
        {
            "text_config": _TEXT | _QWEN35_TEXT,
            "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
            | {"out_hidden_size": 64, "num_position_embeddings": 16},
        },
    ),
    "Gemma 2": (
        "gemma2",
        _TEXT | _SLIDING | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "Gemma 3": (
        "gemma3",
        {
            "text_config": _TEXT | _SLIDING | {"query_pre_attn_scalar": 32},
            "vision_config": _TOWER | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            "initializer_range": 0.1,
        },
    ),
    "Gemma 4": (
        "gemma4",
        {
            "text_config": _TEXT | _GEMMA4_TEXT,
            "vision_config": _TOWER
            | {"num_key_value_heads": 1, "head_dim": 32, "position_embedding_size": 16, "use_clipped_linears": True},
            "initializer_range": 0.1,
        },
    ),
    "Mistral": ("mistral", _TEXT | {"sliding_window": WINDOW}),
    "Mistral 3": (
        "mistral3",
        {
            "text_config": _TEXT | {"model_type": "ministral3"},
            "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 32, "image_size": 28, "patch_size": 14},
        },
    ),
    "Phi-4-mini": (
        "phi3",
        _TEXT | {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 256, "sliding_window": 1024},
    ),
    "gpt-oss": ("gpt_oss", _TEXT | _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "SmolLM3": ("smollm3", _TEXT | {"no_rope_layers": [1, 0]}),
    "GPT-2": ("gpt2", GPT2_SIZES | _TOKENS),
}


def save_family(folder, name, seed=0):
    import copy

    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    kind, arguments = copy.deepcopy(FAMILIES[name])
    auto_class = AutoModelForImageTextToText if "vision_config" in arguments else AutoModelForCausalLM
    torch.manual_seed(seed)
    auto_class.from_config(AutoConfig.for_model(kind, **arguments)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)
