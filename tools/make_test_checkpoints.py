"""Writes tests/data/models: tiny random checkpoints, and the logits that transformers gives them.

checkpoint_cases.py lists them. `expected.safetensors` holds `tokens`, some `positions`, the float32
`logits` at those positions, and the first token's input `embedding`. A LongRoPE case also has
`expected_short.safetensors`, from a run within its original context, and
`expected_generation.json`, from a generation that crosses it. Needs
tools/requirements-reference.txt.
"""

import argparse
import json
import shutil
import zlib
from pathlib import Path
from typing import Any

import torch
from checkpoint_cases import CASES, Case
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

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


def norm_offset(name: str, model_type: str) -> int:
    """What the model adds to a norm's stored weights."""
    if model_type.startswith("qwen3_5"):
        return int("linear_attn" not in name)
    return int(model_type.startswith("gemma") and not model_type.startswith("gemma4"))


def random_weight(name: str, shape: torch.Size, model_type: str) -> torch.Tensor:
    """Far larger than a fresh model's, whose attention is too flat to show a wrong position."""
    noise = torch.randn(shape)
    if name.endswith("sinks"):
        return 2 + noise
    if name.endswith("A_log"):
        # The first head's state decays over hundreds of tokens, and the last one's over a few.
        return torch.linspace(-7, -1, shape[0]) + 0.2 * noise
    if name.endswith("router.scale"):
        return shape[0] ** 0.5 * (1 + 0.2 * noise)  # The model divides by that root.
    if name.endswith("gate_up_proj_bias"):
        # Gates and up projections alternate. These pass gpt-oss's limit of 7 in each way.
        noise[:, :6] = torch.tensor([30.0, -2, 1, -30, 1, 30])
    if name.endswith("bias"):
        return 0.3 * noise
    gain = 1.4 if any(part in name for part in QUERY_AND_KEY) else 1.0
    if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
        gain = 0.4  # Gemma 4 does not scale its scores down.
    if len(shape) == 1:
        return gain * (1 + 0.2 * noise) - norm_offset(name, model_type)
    num_inputs = shape[0] if ".c_" in name else shape[-1]  # GPT-2 stores its layers transposed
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


def model_class(folder: Path) -> Any:
    has_vision = "vision_config" in json.loads((folder / "config.json").read_text())
    return AutoModelForImageTextToText if has_vision else AutoModelForCausalLM


def write_expected(folder: Path, stem: str, num_tokens: int) -> None:
    model, report = model_class(folder).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        use_kernels=False,  # The reference is transformers' own PyTorch code.
        output_loading_info=True,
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
    model = model_class(folder).from_config(AutoConfig.from_pretrained(folder))
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    scalars = [(name, b) for name, b in model.named_buffers() if name.endswith("layer_scalar")]
    weights = {}
    for name, tensor in [*model.named_parameters(), *scalars]:
        weight = random_weight(name, tensor.shape, case.config["model_type"])
        dtype = torch.float32 if name.endswith("A_log") else case.dtype
        weights[stored_name(name, case.prefixes)] = weight.to(dtype)
    if case.has_release_names:
        renamed = revert_weight_conversion(model, weights)
        weights = {name: tensor.clone() for name, tensor in renamed.items()}
    write_weights(folder, weights, case.num_shards)
    write_expected(folder, "expected", case.num_tokens)
    if case.num_short_tokens:
        write_expected(folder, "expected_short", case.num_short_tokens)
        write_generation(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "tests/data/models")
    parser.add_argument("cases", nargs="*", default=CASES, help="by default, all")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.cases:
        write_case(arguments.output / name, CASES[name])


if __name__ == "__main__":
    main()
