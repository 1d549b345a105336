"""Writes tests/data/models: tiny random checkpoints, and the logits that transformers gives them.

Each config.json is written as it stands below, so that the set covers old and new spellings and
transformers' defaults. `expected.safetensors` holds `tokens`, some `positions`, and the float32
`logits` at those positions, and the first token's input `embedding`. A LongRoPE case also has
`expected_short.safetensors`, from a run within its original context, and
`expected_generation.json`, from a generation that crosses it. Needs
tools/requirements-reference.txt.
"""

import argparse
import json
import shutil
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).resolve().parent.parent

# Around the edges of pages and windows, then far enough for scaled RoPE to differ.
POSITIONS = [0, 1, 15, 16, 17, 33, 64, 130, 299, 1099]
QUERY_AND_KEY = (
    "q_proj",
    "k_proj",
    "q_norm",
    "k_norm",
    "q_layernorm",
    "k_layernorm",
    "c_attn",
    "qkv_proj",
)


@dataclass
class Case:
    dtype: torch.dtype
    config: dict[str, Any]
    num_tokens: int = 300
    num_shards: int = 1
    prefixes: dict[str, str] = field(default_factory=dict)  # from the module's to the file's
    num_short_tokens: int = 0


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


TINY_VISION = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
    "vision_use_head": False,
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


def random_weight(name: str, shape: torch.Size, norm_offset: int) -> torch.Tensor:
    """Far larger than a fresh model's, whose attention is too flat to show a wrong position."""
    noise = torch.randn(shape)
    if name.endswith("bias"):
        return 0.3 * noise
    gain = 1.4 if any(part in name for part in QUERY_AND_KEY) else 1.0
    if len(shape) == 1:
        return gain * (1 + 0.2 * noise) - norm_offset
    num_inputs = shape[0] if ".c_" in name else shape[1]  # GPT-2 stores its layers transposed
    return gain * noise / num_inputs**0.5


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_weights(folder: Path, weights: dict[str, torch.Tensor], num_shards: int) -> None:
    if num_shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    # Dealt out in turn, so that the parts of a fused matrix come from different files.
    weight_map = {
        name: f"model-{index % num_shards + 1:05}-of-{num_shards:05}.safetensors"
        for index, name in enumerate(weights)
    }
    for shard in set(weight_map.values()):
        held = {name: tensor for name, tensor in weights.items() if weight_map[name] == shard}
        save_file(held, folder / shard, {"format": "pt"})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def write_expected(folder: Path, stem: str, num_tokens: int) -> None:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    tokens = torch.randint(model.config.get_text_config().vocab_size, (num_tokens,))
    positions = torch.tensor([position for position in POSITIONS if position < num_tokens])
    with torch.no_grad():
        logits = model(tokens[None]).logits[0, positions]
        embedding = model.get_input_embeddings()(tokens[:1])[0]
    expected = {"tokens": tokens.int(), "positions": positions.int(), "logits": logits}
    save_file(expected | {"embedding": embedding}, folder / f"{stem}.safetensors")


def write_generation(folder: Path) -> None:
    """`next` has the likeliest tokens after that many of `tokens`, with their logprobs."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    prompt = torch.randint(3, model.config.vocab_size, (1, 120))
    output = model.generate(
        prompt,
        max_new_tokens=24,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences

    def likeliest(logits: torch.Tensor) -> dict[int, float]:
        values, ids = logits.log_softmax(-1).topk(3)
        return {int(token): round(float(x), 5) for token, x in zip(ids, values, strict=True)}

    with torch.no_grad():
        rows = {40: likeliest(model(tokens[:, :40]).logits[0, -1])}
        kept = torch.tensor([[*range(10), *range(20, 140)]])
        gapped = model(
            tokens[:, kept[0]], position_ids=kept, attention_mask=torch.ones_like(kept)
        ).logits[0, -1]
    rows |= {120 + i: likeliest(logits[0]) for i, logits in enumerate(output.logits)}
    expected = {
        "tokens": tokens[0].tolist(),
        "next": rows,
        "next_without_10_to_20": likeliest(gapped),
    }
    (folder / "expected_generation.json").write_text(json.dumps(expected) + "\n")


def stored_name(name: str, prefixes: dict[str, str]) -> str:
    for old, new in prefixes.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def write_case(folder: Path, case: Case) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_json(folder / "config.json", case.config)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    norm_offset = int(case.config["model_type"].startswith("gemma"))
    weights = {
        stored_name(name, case.prefixes): random_weight(name, p.shape, norm_offset).to(case.dtype)
        for name, p in model.named_parameters()
    }
    write_weights(folder, weights, case.num_shards)
    write_expected(folder, "expected", case.num_tokens)
    if case.num_short_tokens:
        write_expected(folder, "expected_short", case.num_short_tokens)
        write_generation(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "tests/data/models")
    output = parser.parse_args().output
    torch.set_num_threads(1)
    for name, case in CASES.items():
        write_case(output / name, case)


if __name__ == "__main__":
    main()
