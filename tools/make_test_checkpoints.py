"""Writes tests/data/models: tiny random checkpoints, and the logits that transformers gives them.

Each config.json is written as it stands below, so that the set covers old and new spellings and
transformers' defaults. `expected.safetensors` holds `tokens`, some `positions`, and the float32
`logits` at those positions. Needs tools/requirements-reference.txt.
"""

import argparse
import json
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).resolve().parent.parent

# Around the edges of pages and windows, then far enough for scaled RoPE to differ.
POSITIONS = [0, 1, 15, 16, 17, 33, 64, 130, 299, 1099]
QUERY_AND_KEY = ("q_proj", "k_proj", "q_norm", "k_norm", "c_attn")


@dataclass
class Case:
    dtype: torch.dtype
    config: dict[str, Any]
    num_tokens: int = 300
    num_shards: int = 1
    strip_prefix: str = ""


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
        strip_prefix="model.",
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
        strip_prefix="transformer.",
    ),
    "gpt2_unscaled": Case(
        torch.float16,
        small_gpt2(n_embd=16, n_head=4, n_positions=320, n_inner=40, scale_attn_weights=False)
        | {"reorder_and_upcast_attn": True, "tie_word_embeddings": False},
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


def random_weight(name: str, shape: torch.Size) -> torch.Tensor:
    """Far larger than a fresh model's, whose attention is too flat to show a wrong position."""
    noise = torch.randn(shape)
    if name.endswith("bias"):
        return 0.3 * noise
    gain = 1.4 if any(part in name for part in QUERY_AND_KEY) else 1.0
    if len(shape) == 1:
        return gain * (1 + 0.2 * noise)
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


def write_expected(folder: Path, num_tokens: int) -> None:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    tokens = torch.randint(model.config.vocab_size, (num_tokens,))
    positions = torch.tensor([position for position in POSITIONS if position < num_tokens])
    with torch.no_grad():
        logits = model(tokens[None]).logits[0, positions]
    expected = {"tokens": tokens.int(), "positions": positions.int(), "logits": logits}
    save_file(expected, folder / "expected.safetensors")


def write_case(folder: Path, case: Case) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_json(folder / "config.json", case.config)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    weights = {
        name.removeprefix(case.strip_prefix): random_weight(name, parameter.shape).to(case.dtype)
        for name, parameter in model.named_parameters()
    }
    write_weights(folder, weights, case.num_shards)
    write_expected(folder, case.num_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "tests/data/models")
    output = parser.parse_args().output
    torch.set_num_threads(1)
    for name, case in CASES.items():
        write_case(output / name, case)


if __name__ == "__main__":
    main()
