"""The tiny checkpoints that make_test_checkpoints.py writes.

Each config.json is written as it stands here, so that the set covers old and new spellings and
transformers' defaults.
"""

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Case:
    dtype: torch.dtype
    config: dict[str, Any]
    num_tokens: int = 300
    num_shards: int = 1
    prefixes: dict[str, str] = field(default_factory=dict)  # from the module's to the file's
    num_short_tokens: int = 0
    # Whether experts are stored as in the model's releases, and not as transformers holds them.
    has_release_names: bool = False


def small(model_type: str, **options: Any) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "vocab_size": 67,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        **options,
    }


def small_rope(model_type: str, **options: Any) -> dict[str, Any]:
    """One wide head, which has frequencies in every band that a scaling treats differently."""
    return small(model_type, num_attention_heads=1, num_key_value_heads=1, **options)


def small_gpt2(**options: Any) -> dict[str, Any]:
    return {"model_type": "gpt2", "vocab_size": 67, "n_layer": 2, "eos_token_id": 2, **options}


def small_gemma(model_type: str, **options: Any) -> dict[str, Any]:
    """Its heads are not hidden_size / num_attention_heads wide, as in the real ones."""
    return small(model_type, num_attention_heads=2, num_key_value_heads=1, head_dim=12, **options)


def small_phi3(**options: Any) -> dict[str, Any]:
    return small("phi3", pad_token_id=0, eos_token_id=2, **options)


def small_hybrid(model_type: str, **options: Any) -> dict[str, Any]:
    """Qwen3.5. In its recurrent layers, two heads share each query and key."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    recurrent = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    recurrent |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
    return small(model_type, intermediate_size=24, **heads) | recurrent | options


def small_gemma4(**options: Any) -> dict[str, Any]:
    sizes = {"intermediate_size": 20, "head_dim": 8, "hidden_size_per_layer_input": 0}
    return small("gemma4_text", sliding_window=20, **sizes) | options


def layer_types(letters: str) -> list[str]:
    kinds = {"f": "full", "s": "sliding", "l": "linear"}
    return [f"{kinds[letter]}_attention" for letter in letters]


TINY_VISION = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
    "vision_use_head": False,
}

TINY_GEMMA4_VISION = {"num_key_value_heads": 1, "head_dim": 4, "position_embedding_size": 4}

TINY_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_heads": 1,
    "out_hidden_size": 32,
    "patch_size": 1,
    "num_position_embeddings": 4,
}

ORIGINAL_CONTEXT = "original_max_position_embeddings"

# Its queries are scaled up after every 16 positions.
SMALL_MINISTRAL3 = small(
    "ministral3",
    head_dim=12,
    rope_parameters={"rope_type": "yarn", "rope_theta": 1e6, "factor": 128.0, ORIGINAL_CONTEXT: 16}
    | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
)

SMALL_MIXTRAL = small("mixtral", vocab_size=512, intermediate_size=20, num_local_experts=4)

QWEN3_5_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 10} | {
    "shared_expert_intermediate_size": 14
}

CASES = {
    "llama": Case(
        torch.bfloat16,
        small("llama", vocab_size=512, head_dim=16, rope_theta=50000.0, torch_dtype="bfloat16")
        | {"rms_norm_eps": 1e-5, "eos_token_id": 2},
        num_tokens=1100,
        num_shards=3,
    ),
    "llama_biased": Case(
        torch.float16,
        small("llama", attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
        | {"num_key_value_heads": None, "hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.01},
        prefixes={"model.": ""},
    ),
    "mistral": Case(
        torch.float16,
        small("mistral", vocab_size=512, head_dim=None, sliding_window=24, dtype="float16")
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "eos_token_id": 2},
        num_tokens=1100,
    ),
    "qwen2": Case(
        torch.float32,
        small("qwen2", tie_word_embeddings=True, num_hidden_layers=3, rope_scaling=None)
        | {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 2},
        num_shards=2,
    ),
    "qwen3": Case(
        torch.bfloat16,
        small("qwen3", head_dim=16, num_attention_heads=6, attention_bias=True)
        | {"use_sliding_window": True, "sliding_window": 20}
        | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gpt2": Case(
        torch.float32,
        small_gpt2(n_embd=24, n_head=3, n_positions=320),
        prefixes={"transformer.": ""},
    ),
    "gpt2_unscaled": Case(
        torch.float16,
        small_gpt2(n_embd=16, n_head=4, n_positions=320, n_inner=40, scale_attn_weights=False)
        | {"reorder_and_upcast_attn": True, "tie_word_embeddings": False},
    ),
    "gemma": Case(torch.bfloat16, small_gemma("gemma", hidden_act="gelu"), num_tokens=1100),
    "gemma2": Case(
        torch.bfloat16,
        small_gemma("gemma2", num_hidden_layers=3, sliding_window=12, query_pre_attn_scalar=7)
        | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 2.0},
        num_tokens=1100,
    ),
    "gemma3_text": Case(
        torch.bfloat16,
        small_gemma("gemma3_text", num_hidden_layers=3, sliding_window=20, sliding_window_pattern=2)
        | {"query_pre_attn_scalar": 9, "final_logit_softcapping": 3.0, "rope_local_base_freq": 100}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        num_tokens=1100,
    ),
    "gemma3": Case(
        torch.bfloat16,
        {
            "model_type": "gemma3",
            "mm_tokens_per_image": 4,
            "vision_config": TINY_VISION,
            "text_config": small_gemma("gemma3_text", sliding_window=20, query_pre_attn_scalar=12)
            | {"layer_types": ["full_attention", "sliding_attention"], "attention_bias": True}
            | {
                "rope_parameters": {
                    "full_attention": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5000.0}
                    | {"original_max_position_embeddings": 512},
                    "sliding_attention": {"rope_type": "default"},
                }
            },
        },
        prefixes={"model.language_model.": "language_model.model.", "model.": ""},
    ),
    "phi": Case(torch.float16, small("phi", num_key_value_heads=None), num_tokens=1100),
    "phi_normed": Case(
        torch.float16,
        small("phi", num_attention_heads=2, qk_layernorm=True, tie_word_embeddings=True)
        | {"partial_rotary_factor": 0.4, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ),
    "phi3": Case(torch.bfloat16, small_phi3(sliding_window=23), num_tokens=1100),
    "stablelm": Case(
        torch.float16, small("stablelm", num_attention_heads=2, use_qkv_bias=True), num_tokens=1100
    ),
    "stablelm_parallel": Case(
        torch.bfloat16,
        small("stablelm", use_parallel_residual=True, qk_layernorm=True, layer_norm_eps=0.01)
        | {"rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5}},
    ),
    "granite": Case(
        torch.bfloat16,
        small("granite", tie_word_embeddings=True, attention_multiplier=0.25, logits_scaling=2.0)
        | {"embedding_multiplier": 6.0, "residual_multiplier": 0.6},
        num_tokens=1100,
    ),
    "smollm3": Case(
        torch.bfloat16,
        small("smollm3", num_hidden_layers=3, no_rope_layer_interval=2, pad_token_id=0)
        | {"use_sliding_window": True, "sliding_window": 14, "eos_token_id": 2},
        num_tokens=1100,
    ),
    "olmo2": Case(
        torch.float16, small("olmo2", attention_bias=True, eos_token_id=2), num_tokens=1100
    ),
    "olmo3": Case(
        torch.bfloat16,
        small("olmo3", num_hidden_layers=4, sliding_window=18, rope_theta=500000, eos_token_id=2)
        | {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, ORIGINAL_CONTEXT: 256}},
        num_tokens=1100,
    ),
    "ministral": Case(
        torch.bfloat16,
        small("ministral", head_dim=12, sliding_window=21)
        | {"layer_types": ["sliding_attention", "full_attention"]},
        num_tokens=1100,
    ),
    "ministral3": Case(torch.bfloat16, SMALL_MINISTRAL3, num_tokens=1100),
    "mistral3": Case(
        torch.bfloat16,
        {"model_type": "mistral3", "tie_word_embeddings": False, "image_token_index": 10}
        | {"text_config": SMALL_MINISTRAL3}
        | {"vision_config": TINY_VISION | {"model_type": "pixtral", "head_dim": 4}},
        num_tokens=1100,
        prefixes={"model.language_model.": "language_model.model.", "model.": ""}
        | {"lm_head.": "language_model.lm_head."},
    ),
    "qwen2_5_vl": Case(
        torch.bfloat16,
        small("qwen2_5_vl", eos_token_id=2, vision_config=TINY_QWEN_VISION)
        | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}},
        num_tokens=1100,
        prefixes={"model.language_model.": "model.", "model.": ""},
    ),
    "qwen3_vl": Case(
        torch.bfloat16,
        {"model_type": "qwen3_vl", "tie_word_embeddings": True}
        | {"vision_config": TINY_QWEN_VISION | {"deepstack_visual_indexes": [0]}}
        | {
            "text_config": small("qwen3_vl_text", head_dim=12)
            | {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 2, 2]}}
        },
        num_tokens=1100,
    ),
    "qwen3_moe": Case(
        torch.bfloat16,
        small("qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1], head_dim=12)
        | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 18},
        num_tokens=1100,
        has_release_names=True,
    ),
    "mixtral": Case(torch.bfloat16, SMALL_MIXTRAL, num_tokens=1100, has_release_names=True),
    "mixtral_stacked": Case(torch.float16, SMALL_MIXTRAL | {"sliding_window": 19}),
    "granitemoe": Case(
        torch.bfloat16,
        small("granitemoe", num_local_experts=5, intermediate_size=20, tie_word_embeddings=True)
        | {"attention_multiplier": 0.4, "embedding_multiplier": 6.0, "residual_multiplier": 0.6},
        num_tokens=1100,
        has_release_names=True,
    ),
    "gpt_oss": Case(
        torch.bfloat16,
        small("gpt_oss", num_local_experts=5, num_experts_per_tok=2, intermediate_size=24)
        | {"head_dim": 16, "sliding_window": 12, "max_position_embeddings": 2048}
        | {
            "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False}
            | {"original_max_position_embeddings": 64}
        },
        num_tokens=1100,
    ),
    # The engine's tests use this one. Its state takes several pages of 16 tokens.
    "qwen3_5": Case(
        torch.bfloat16,
        {"model_type": "qwen3_5", "vision_config": TINY_QWEN_VISION}
        | {
            "text_config": small_hybrid("qwen3_5_text", vocab_size=512, eos_token_id=2)
            | {"num_hidden_layers": 5, "layer_types": layer_types("llflf")}
            | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
            | {
                "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}
                | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
            }
        },
        num_tokens=1100,
    ),
    "qwen3_5_text": Case(
        torch.float16,
        small_hybrid("qwen3_5_text", num_hidden_layers=3, full_attention_interval=2)
        | {"attention_bias": True, "tie_word_embeddings": True, "linear_conv_kernel_dim": 3}
        | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, ORIGINAL_CONTEXT: 512}},
        num_tokens=1100,
    ),
    "qwen3_5_moe": Case(
        torch.bfloat16,
        {"model_type": "qwen3_5_moe", "vision_config": TINY_QWEN_VISION}
        | {
            "text_config": small_hybrid("qwen3_5_moe_text", full_attention_interval=2)
            | QWEN3_5_EXPERTS
        },
        num_tokens=1100,
    ),
    "qwen3_5_moe_text": Case(
        torch.bfloat16,
        small_hybrid("qwen3_5_moe_text", layer_types=layer_types("fl"), linear_num_key_heads=4)
        | QWEN3_5_EXPERTS,
        has_release_names=True,
    ),
    # Like the large Gemma 4 models: experts, and global layers whose values come from their keys.
    "gemma4": Case(
        torch.bfloat16,
        {"model_type": "gemma4", "vision_config": TINY_VISION | TINY_GEMMA4_VISION}
        | {
            "text_config": small_gemma4(num_hidden_layers=4, layer_types=layer_types("sfsf"))
            | {"vocab_size": 512, "eos_token_id": 2, "final_logit_softcapping": 5.0}
            | {"global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
            | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
            | {"moe_intermediate_size": 8, "use_bidirectional_attention": "vision"}
        },
        num_tokens=1100,
    ),
    # Like the small ones: per-layer embeddings, and last layers that read the KV of earlier ones.
    "gemma4_text": Case(
        torch.bfloat16,
        small_gemma4(num_hidden_layers=6, layer_types=layer_types("sfsfsf"), num_kv_shared_layers=2)
        | {"num_attention_heads": 2, "use_double_wide_mlp": True, "attention_bias": True}
        | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 70}
        | {"per_layer_config": {i: {"head_dim": 12, "num_key_value_heads": 1} for i in "135"}}
        | {
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
                "full_attention": {"rope_type": "proportional", "rope_theta": 2000.0}
                | {"partial_rotary_factor": 0.6, "factor": 2.0},
            }
        },
        num_tokens=1100,
    ),
    "rope_longrope": Case(
        torch.bfloat16,
        small_phi3(
            num_attention_heads=2,
            num_key_value_heads=1,
            partial_rotary_factor=0.75,
            original_max_position_embeddings=131,
            rope_scaling={"type": "longrope", "short_factor": [1.0, 1.05, 1.1, 1.3, 1.6, 2.0]}
            | {"long_factor": [1.1, 1.5, 3.0, 7.0, 12.0, 16.0]},
        ),
        num_tokens=1100,
        num_short_tokens=131,
    ),
    "rope_linear": Case(
        torch.bfloat16, small_rope("llama", rope_scaling={"type": "linear", "factor": 3.0})
    ),
    "rope_llama3": Case(
        torch.bfloat16,
        small_rope(
            "llama",
            rope_theta=500000.0,
            rope_scaling={"rope_type": "llama3", "factor": 8.0}
            | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | {"original_max_position_embeddings": 256},
        ),
        num_tokens=1100,
    ),
    "rope_yarn": Case(
        torch.bfloat16,
        small_rope(
            "qwen2",
            max_position_embeddings=512,
            sliding_window=8,  # unused without use_sliding_window
            max_window_layers=0,
            rope_scaling={"type": "yarn", "factor": 4.0},
        ),
        num_tokens=1100,
    ),
    "rope_yarn_mscale": Case(
        torch.float16,
        small_rope(
            "llama",
            rope_parameters={"rope_type": "yarn", "rope_theta": 20000.0, "factor": None}
            | {"original_max_position_embeddings": 128, "mscale": 1.5, "mscale_all_dim": 0.5}
            | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        ),
    ),
    "rope_yarn_attention_factor": Case(
        torch.bfloat16,
        small_rope(
            "mistral",
            sliding_window=None,
            rope_parameters={"rope_type": "yarn", "factor": 8.0, "attention_factor": 0.8}
            | {"original_max_position_embeddings": 256},
        ),
    ),
}
