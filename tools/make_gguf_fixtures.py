"""Writes tests/data/gguf: a tiny checkpoint of each architecture, as llama.cpp converts it.

Each folder has `model.gguf`, and the `expected.safetensors` that make_test_checkpoints.py
describes, from the checkpoint before conversion. Some also have `q8_0.gguf`. Needs
tools/requirements-reference.txt, and the source of llama.cpp for its converter.
"""

import argparse
import importlib
import json
import shutil
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from checkpoint_cases import CASES, ORIGINAL_CONTEXT, layer_types
from make_test_checkpoints import ROOT, model_class, write_case, write_json
from transformers import AutoConfig


@dataclass
class Conversion:
    base: str  # One of checkpoint_cases.py.
    # Changes to its config. They undo what GGUF cannot say, and spell out what the converter needs.
    settings: dict[str, Any] = field(default_factory=dict)
    tokenizer: str = ""  # One of tests/data/tokenizers. Otherwise the vocabulary is a placeholder.
    options: dict[str, Any] = field(default_factory=dict)  # Of the converter.
    has_q8_0: bool = False


def rope(theta: float = 1e4, **options: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta} | options}


WHOLE_BLOCKS = {"intermediate_size": 32}
HYBRID = rope(5000, partial_rotary_factor=0.5) | {"vocab_size": 67, "linear_value_head_dim": 8}
GEMMA4_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    "full_attention": {"rope_type": "proportional", "rope_theta": 2000.0}
    | {"partial_rotary_factor": 0.5},
}

CONVERSIONS = {
    "llama": Conversion("llama", WHOLE_BLOCKS, tokenizer="byte_level", has_q8_0=True),
    "llama_biased": Conversion(
        "llama_biased", {"hidden_act": "silu", "num_key_value_heads": 4}, options={"fuse_qkv": True}
    ),
    "llama3": Conversion("rope_llama3"),
    "linear_rope": Conversion("rope_linear"),
    "mixtral": Conversion("mixtral", rope(1e6) | {"num_experts_per_tok": 2}, "sentencepiece"),
    "ministral3": Conversion("ministral3"),
    "granite": Conversion("granite"),
    "granitemoe": Conversion("granitemoe", {"num_experts_per_tok": 2, "logits_scaling": 2.0}),
    "smollm3": Conversion(
        "smollm3",
        rope(2e6) | {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "sliding_window": None},
    ),
    "qwen2": Conversion(
        "rope_yarn", {"rope_scaling": {"type": "yarn", "factor": 4.0, ORIGINAL_CONTEXT: 512}}
    ),
    "qwen2_5_vl": Conversion("qwen2_5_vl", {"rope_theta": 1e6}),
    "qwen3": Conversion("qwen3", {"use_sliding_window": False, "layer_types": None}),
    "qwen3_vl": Conversion("qwen3_vl", {"rope_theta": 5e5}),
    "qwen3_moe": Conversion("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": []}),
    "qwen3_5": Conversion(
        "qwen3_5",
        HYBRID | WHOLE_BLOCKS | {"num_hidden_layers": 2, "layer_types": layer_types("lf")},
        has_q8_0=True,
    ),
    "qwen3_5_moe": Conversion(
        "qwen3_5_moe",
        HYBRID | {"linear_num_value_heads": 6},
        options={"fuse_gate_up_exps": True},
    ),
    "gemma": Conversion("gemma"),
    "gemma2": Conversion("gemma2", {"query_pre_attn_scalar": 12}),
    "gemma3": Conversion(
        "gemma3_text",
        {"query_pre_attn_scalar": 12, "sliding_window_pattern": 6, "num_hidden_layers": 6}
        | {"intermediate_size": 8},
    ),
    "gemma4_moe": Conversion(
        "gemma4", {"vocab_size": 67, "num_kv_shared_layers": 0, "rope_parameters": GEMMA4_ROPES}
    ),
    "gemma4": Conversion("gemma4_text", {"attention_bias": False, "rope_parameters": GEMMA4_ROPES}),
    "gpt_oss": Conversion("gpt_oss", WHOLE_BLOCKS | {"rope_theta": 150000.0}),
    "olmo2": Conversion("olmo2"),
    "olmo3": Conversion("olmo3"),
    "phi": Conversion("phi", {"partial_rotary_factor": 0.5}),
    "phi3": Conversion("phi3", {"rope_theta": 1e4, ORIGINAL_CONTEXT: 2048}),
    "phi3_longrope": Conversion("rope_longrope", {"rope_theta": 1e4}),
    "stablelm": Conversion("stablelm", {"partial_rotary_factor": 0.25}),
    "gpt2": Conversion("gpt2", {"n_ctx": 320, "layer_norm_epsilon": 1e-5}),
}


def write_source(folder: Path, conversion: Conversion) -> int:
    """Writes the checkpoint that is to be converted, and returns the size of its vocabulary."""
    case = CASES[conversion.base]
    config = json.loads(json.dumps(case.config))
    text = config.get("text_config", config)
    text |= {"layer_norm_eps" if conversion.base in ("phi", "stablelm") else "rms_norm_eps": 1e-5}
    text |= conversion.settings
    write_case(folder, replace(case, config=config, num_shards=1, num_short_tokens=0))

    model = model_class(folder).from_config(AutoConfig.from_pretrained(folder))
    write_json(folder / "config.json", config | {"architectures": [type(model).__name__]})
    if conversion.tokenizer:
        tokenizer = ROOT / "tests/data/tokenizers" / conversion.tokenizer
        shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
        write_json(folder / "generation_config.json", {"temperature": 0.5, "top_k": 7})
    return int(text["vocab_size"])


def convert(source: Path, target: Path, kind: str, conversion: Conversion, num_tokens: int) -> None:
    llama_cpp, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    name = json.loads((source / "config.json").read_text())["architectures"][0]
    converter_class = llama_cpp.get_model_class(name)
    converter_class.no_mtp = True
    file_type = gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]
    converter = converter_class(source, file_type, target, eager=True, **conversion.options)
    text_converter = getattr(converter, "impl", converter)

    def set_placeholder_vocabulary() -> None:
        writer = text_converter.gguf_writer
        writer.add_tokenizer_model("llama")
        writer.add_token_list([f"t{i}" for i in range(num_tokens)])
        writer.add_token_scores([0.0] * num_tokens)

    # The converter knows a real tokenizer's way of cutting text by a hash, and ours is SmolLM's.
    text_converter.get_vocab_base_pre = lambda _tokenizer: "smollm"
    if not conversion.tokenizer:
        text_converter.set_vocab = set_placeholder_vocabulary
        # Gemma's converter counts the tokens here, and cuts the embedding to that.
        placeholder = {"model": {"vocab": [0] * num_tokens}, "added_tokens": []}
        write_json(source / "tokenizer.json", placeholder)
    converter.write()


def write_conversion(folder: Path, conversion: Conversion) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    kinds = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / folder.name
        num_tokens = write_source(source, conversion)
        shutil.move(source / "expected.safetensors", folder)
        kind = kinds[CASES[conversion.base].dtype]
        convert(source, folder / "model.gguf", kind, conversion, num_tokens)
        if conversion.has_q8_0:
            convert(source, folder / "q8_0.gguf", "Q8_0", conversion, num_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its source")
    parser.add_argument("--output", type=Path, default=ROOT / "tests/data/gguf")
    parser.add_argument("cases", nargs="*", default=CONVERSIONS, help="by default, all")
    arguments = parser.parse_args()
    sys.path[:0] = [str(arguments.llama_cpp), str(arguments.llama_cpp / "gguf-py")]
    torch.set_num_threads(1)
    for name in arguments.cases:
        write_conversion(arguments.output / name, CONVERSIONS[name])


if __name__ == "__main__":
    main()
