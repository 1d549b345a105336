"""Writes tests/data/quantized: a tiny checkpoint of random bits in each quantised encoding.

The encoding's own library decodes the weights, and transformers runs the result. Each folder has:

- `expected.safetensors`, as make_test_checkpoints.py describes
- `decoded.json`, whose `digests` has a digest of each decoded matrix, and whose `rounding_error` is
  how far the logits move if transformers too rounds the inputs of those matrices to int8

Needs tools/requirements-reference.txt, and tools/requirements-quantized.txt installed with
--no-deps.
"""

import argparse
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from checkpoint_cases import CASES, small
from make_test_checkpoints import ROOT, random_weight, write_expected, write_json
from quantized_schemes import SCHEMES, Scheme, Tensors, mxfp4_experts
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

NUM_TOKENS = 34
# Where a unit of each GGUF type has its f16 scale, and its f16 min if it has one.
GGUF_SCALES = {
    **dict.fromkeys(["Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()},
}
GGUF_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)


def qwen3(**sizes: Any) -> dict[str, Any]:
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    return small("qwen3", vocab_size=35, tie_word_embeddings=True, **heads) | sizes


def random_floats(config: dict[str, Any]) -> Tensors:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    return {
        name: random_weight(name, tensor.shape, config["model_type"]).bfloat16()
        for name, tensor in model.named_parameters()
    }


def digest_of(matrix: torch.Tensor) -> int:
    """The sum of each weight's bits times an odd number, modulo 2^64. Zeros count as positive."""
    bits = (matrix.float() + 0.0).contiguous().numpy().view(np.uint32).ravel().astype(np.uint64)
    return int((bits * (2 * np.arange(bits.size, dtype=np.uint64) + 1)).sum())


def round_inputs(_module: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    blocks = inputs[0].unflatten(-1, (-1, 32))
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    return (((blocks / scales).nan_to_num().round() * scales).flatten(-2), *inputs[1:])


def write_results(
    folder: Path, config: dict[str, Any], weights: Tensors, matrices: Tensors
) -> None:
    """`matrices` are the quantised ones of `weights`, as [outputs, inputs]."""
    with tempfile.TemporaryDirectory() as scratch:
        write_json(Path(scratch) / "config.json", config)
        floats = {name: tensor.float().contiguous() for name, tensor in weights.items()}
        save_file(floats, Path(scratch) / "model.safetensors", {"format": "pt"})
        write_expected(Path(scratch), "expected", NUM_TOKENS)
        shutil.move(Path(scratch) / "expected.safetensors", folder)
        model = AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.float32)
    for name, module in model.named_modules():
        is_tied = name == "lm_head" and "model.embed_tokens.weight" in matrices
        if (
            is_tied
            or name.endswith(".experts")
            or (f"{name}.weight" in matrices and "proj" in name)
        ):
            module.register_forward_pre_hook(round_inputs)
    expected = load_file(folder / "expected.safetensors")
    with torch.no_grad():
        logits = model(expected["tokens"][None].long()).logits[0, expected["positions"]]
    results = {
        "rounding_error": round(float((logits - expected["logits"]).abs().max()), 4),
        "digests": {name: digest_of(matrix) for name, matrix in matrices.items()},
    }
    write_json(folder / "decoded.json", results)


def write_scheme(folder: Path, scheme: Scheme) -> None:
    config = qwen3(hidden_size=128, intermediate_size=64, head_dim=32)
    weights = random_floats(config)
    stored, matrices = dict(weights), {}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        tensors, matrices[name] = scheme.make(*stored.pop(name).shape)
        if "g_idx" in tensors:  # AutoGPTQ saves a bias for every module.
            tensors["bias"] = torch.zeros(len(matrices[name]), dtype=torch.float16)
        prefix = name.removesuffix("weight")
        stored |= {prefix + part: tensor.contiguous() for part, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    write_json(folder / "config.json", config | {"quantization_config": scheme.config})
    write_results(folder, config, weights | matrices, matrices)


def write_gpt_oss(folder: Path) -> None:
    config = CASES["gpt_oss"].config | {"hidden_size": 64, "intermediate_size": 32}
    config |= {"num_local_experts": 3, "num_attention_heads": 2, "num_key_value_heads": 1}
    weights = random_floats(config)
    stored = dict(weights)
    matrices: dict[str, torch.Tensor] = {}
    for name in [name for name in weights if name.endswith("_proj")]:
        tensors, weights[name] = mxfp4_experts(*stored.pop(name).shape)
        stored |= {name + part: tensor for part, tensor in tensors.items()}
        experts, module = name.rsplit(".", 1)
        matrices |= {f"{experts}.{i}.{module}.weight": w.T for i, w in enumerate(weights[name])}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    write_json(folder / "config.json", config | {"quantization_config": {"quant_method": "mxfp4"}})
    write_results(folder, config, weights, matrices)


def random_gguf_units(kind: str, outputs: int, inputs: int) -> Any:
    """Random bits, with scales that give weights of mean 0 and of about 1 / sqrt(inputs)."""
    quantization = gguf.GGMLQuantizationType[kind]
    unit_size, unit_bytes = gguf.GGML_QUANT_SIZES[quantization]
    shape = (outputs, inputs // unit_size, unit_bytes)
    units = torch.randint(256, shape, dtype=torch.uint8).numpy()
    if kind == "MXFP4":
        units[..., 0] = units[..., 0] % 3 + 120
        return units.reshape(outputs, -1)

    def decode_with(*values: Any) -> Any:
        for offset, value in zip(GGUF_SCALES[kind], values, strict=False):
            halves = np.full((*shape[:2], 1), value, np.float16)
            units[..., offset : offset + 2] = halves.view(np.uint8)
        return gguf.quants.dequantize(units.reshape(outputs, -1), quantization)

    has_min = len(GGUF_SCALES[kind]) == 2
    centring_min = -decode_with(1, 0).mean() / decode_with(0, 1).mean() if has_min else 0
    scales = (0.5 + torch.rand(*shape[:2], 1).numpy()) / inputs**0.5
    scales /= decode_with(1, centring_min).std()
    decode_with(scales, centring_min * scales)
    return units.reshape(outputs, -1)


def write_gguf(
    folder: Path, config: dict[str, Any], kinds: list[str], tensors_per_file: int
) -> None:
    """Matrices take `kinds` in turn. Those whose rows are too short for K-quants take the rest."""
    writer = gguf.GGUFWriter(folder / "model.gguf", "qwen3", split_max_tensors=tensors_per_file)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"t{i}" for i in range(config["vocab_size"])])
    writer.add_token_scores([0.0] * config["vocab_size"])

    weights, matrices, waiting = random_floats(config), {}, list(kinds)
    for name, weight in weights.items():
        stored_name = GGUF_NAMES.get_name(name, try_suffixes=[".weight"])
        sizes = {kind: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] for kind in kinds}
        fitting = [kind for kind in [*waiting, *kinds] if weight.shape[-1] % sizes[kind] == 0]
        kind = "F32" if weight.ndim == 1 else [*fitting, "Q4_0"][0]
        waiting = [other for other in waiting if other != kind]
        if kind not in GGUF_SCALES:
            values = weight.float().numpy().astype(np.float32 if kind == "F32" else np.float16)
            weights[name] = torch.tensor(values)
            writer.add_tensor(stored_name, values)
            continue
        units, quantization = (
            random_gguf_units(kind, *weight.shape),
            gguf.GGMLQuantizationType[kind],
        )
        matrices[name] = torch.tensor(gguf.quants.dequantize(units, quantization))
        writer.add_tensor(stored_name, units, raw_dtype=quantization)
    assert not waiting, waiting
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    write_results(folder, config, weights | matrices, matrices)


def write_case(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    name = folder.name
    torch.manual_seed(zlib.crc32(name.encode()))
    narrow = {"intermediate_size": 32, "head_dim": 16}
    if name in SCHEMES:
        write_scheme(folder, SCHEMES[name])
    elif name == "mxfp4":
        write_gpt_oss(folder)
    elif name == "gguf_mixed":
        large = ["Q6_K", "Q4_K", "F16", "Q2_K", "Q3_K", "Q5_K", "IQ4_XS"]
        kinds = [*large, *(kind for kind in GGUF_SCALES if kind not in large)]
        write_gguf(folder, qwen3(hidden_size=512, num_hidden_layers=2, **narrow), kinds, 10)
    else:
        write_gguf(folder, qwen3(hidden_size=256, **narrow), [name[len("gguf_") :].upper()], 0)


def main() -> None:
    cases = [*SCHEMES, "mxfp4", "gguf_mixed", *(f"gguf_{kind.lower()}" for kind in GGUF_SCALES)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "tests/data/quantized")
    parser.add_argument("cases", nargs="*", default=cases, help="by default, all")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.cases:
        write_case(arguments.output / name)


if __name__ == "__main__":
    main()
