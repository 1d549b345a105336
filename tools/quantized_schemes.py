"""Random weights in each quantised scheme of safetensors, as the scheme's own library decodes them.

The libraries are those of tools/requirements-quantized.txt, and transformers.
"""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

Tensors = dict[str, torch.Tensor]


@dataclass
class Scheme:
    config: dict[str, Any] | None  # The quantization_config.
    # Given a module's outputs and inputs, returns its tensors and its weights in float32.
    make: Callable[[int, int], tuple[Tensors, torch.Tensor]]


def random_words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape).int()


def random_scales(shape: tuple[int, ...], level: float, inputs: int, dtype: Any) -> torch.Tensor:
    """Levels of about `level` then give weights of about 1 / sqrt(inputs)."""
    scales: torch.Tensor = (0.5 + torch.rand(shape)) / (level * inputs**0.5)
    return scales.to(dtype)


def group_of_each_input(inputs: int, group_size: int, shuffles: bool) -> torch.Tensor:
    groups = torch.arange(inputs, dtype=torch.int32) // group_size
    return groups[torch.randperm(inputs)] if shuffles else groups


def awq(group_size: int) -> Scheme:
    def make(outputs: int, inputs: int) -> tuple[Tensors, torch.Tensor]:
        num_groups = inputs // group_size
        words, zeros = random_words(inputs, outputs // 8), random_words(num_groups, outputs // 8)
        scales = random_scales((num_groups, outputs), 6, inputs, torch.float16)
        converter = AutoAWQConverter(group_size=group_size)
        decoded = dequantize(*converter._convert_gemm_module(words, scales.float(), zeros))
        return {"qweight": words, "qzeros": zeros, "scales": scales}, decoded

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}
    return Scheme(config | {"zero_point": True, "modules_to_not_convert": None}, make)


def auto_gptq_linear() -> Any:
    """The package itself imports only with an old transformers, so this loads the one module."""
    package = importlib.util.find_spec("auto_gptq")
    assert package and package.origin
    path = Path(package.origin).parent / "nn_modules/qlinear/qlinear_cuda.py"
    spec = importlib.util.spec_from_file_location("qlinear_cuda", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.QuantLinear


def gptq(bits: int, group_size: int, symmetric: bool, act_order: bool, v2: bool = False) -> Scheme:
    def make(outputs: int, inputs: int) -> tuple[Tensors, torch.Tensor]:
        size = inputs if group_size == -1 else group_size
        shape, middle = (outputs, -(-inputs // size)), 2 ** (bits - 1)
        scales = random_scales(shape, middle / 1.5, inputs, torch.float16).float()
        zeros = torch.full(shape, middle) if symmetric else torch.randint(1, 2 * middle, shape)
        groups = group_of_each_input(inputs, size, act_order)
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        codes = torch.randint(2 * middle, (outputs, inputs))
        linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
        packed = auto_gptq_linear()(bits, group_size, inputs, outputs, bias=False)
        packed.pack(linear, scales, zeros.float(), groups)
        decoded = packed(torch.eye(inputs)).T
        if v2:
            packed.pack(linear, scales, zeros.float(), groups)
            packed.qzeros += (2**32 - 1) // (2**bits - 1)
        tensors = {"qweight": packed.qweight, "qzeros": packed.qzeros, "g_idx": packed.g_idx}
        return tensors | {"scales": packed.scales.half()}, decoded

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": symmetric}
    config |= {"desc_act": act_order, "checkpoint_format": "gptq_v2" if v2 else "gptq"}
    return Scheme(config, make)


def compressed(format_name: str, dtype: Any = torch.bfloat16, **weights: Any) -> Scheme:
    group = {"targets": ["Linear"], "weights": weights}
    scheme = QuantizationScheme.model_validate(group)
    compressor = BaseCompressor.get_value_from_registry(format_name)
    level = 100 if weights["type"] == "float" else 2 ** weights["num_bits"] / 5

    def make(outputs: int, inputs: int) -> tuple[Tensors, torch.Tensor]:
        height, width = weights.get("block_structure", (1, weights.get("group_size", inputs)))
        is_single = weights["strategy"] == "tensor"
        shape = (1,) if is_single else (-(-outputs // height), inputs // width)
        scales = random_scales(shape, level, inputs, dtype)
        state = {"weight": torch.randn(outputs, inputs) / inputs**0.5}
        state["weight_scale"] = scales.float()
        if not weights.get("symmetric", True):
            state["weight_zero_point"] = torch.randint(-3, 4, shape, dtype=torch.int8)
        if weights.get("actorder"):
            state["weight_g_idx"] = group_of_each_input(inputs, width, shuffles=True)
        stored = compressor.compress(state, scheme)
        decoded = compressor.decompress(stored, scheme)["weight"]
        return stored | {"weight_scale": scales}, decoded

    config = {"quant_method": "compressed-tensors", "format": format_name, "ignore": ["lm_head"]}
    return Scheme(config | {"config_groups": {"group_0": group}}, make)


def fp8(block: list[int] | None, scale_name: str, has_config: bool = True) -> Scheme:
    def make(outputs: int, inputs: int) -> tuple[Tensors, torch.Tensor]:
        # Every code but NaN, so the denormals too.
        codes = torch.randint(127, (outputs, inputs)) + 128 * torch.randint(2, (outputs, inputs))
        weight = codes.to(torch.uint8).view(torch.float8_e4m3fn)
        grid = (outputs // block[0], inputs // block[1]) if block else (1, 1)
        scales = random_scales(grid, 100, inputs, torch.float32)
        decoded = Fp8Dequantize(None)._dequantize_one(weight, scales)
        if block:
            return {"weight": weight, scale_name: scales}, decoded
        tensors = {"weight": weight, scale_name: scales.reshape(()), "input_scale": torch.ones(())}
        return tensors, decoded

    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    return Scheme(config if has_config else None, make)


def mxfp4_experts(experts: int, inputs: int, outputs: int) -> tuple[Tensors, torch.Tensor]:
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, decoded


INT4 = {"type": "int", "num_bits": 4, "strategy": "group"}
INT8 = {"type": "int", "num_bits": 8}
FP8 = {"type": "float", "num_bits": 8}

SCHEMES = {
    "awq": awq(group_size=64),
    "gptq": gptq(4, 96, symmetric=True, act_order=False),
    "gptq_act_order": gptq(4, 32, symmetric=False, act_order=True),
    "gptq_int8": gptq(8, -1, symmetric=False, act_order=False),
    "gptq_v2": gptq(4, 64, symmetric=False, act_order=False, v2=True),
    "compressed_int4": compressed("pack-quantized", **INT4, group_size=32),
    "compressed_int4_act_order": compressed(
        "pack-quantized", torch.float16, **INT4, group_size=64, symmetric=False, actorder="group"
    ),
    "compressed_int8_packed": compressed(
        "pack-quantized", **INT8, strategy="group", group_size=64, symmetric=False
    ),
    "compressed_int8": compressed("int-quantized", **INT8, strategy="channel"),
    "compressed_int8_zero_points": compressed(
        "int-quantized", torch.float32, **INT8, strategy="channel", symmetric=False
    ),
    "compressed_fp8": compressed("float-quantized", **FP8, strategy="channel"),
    "compressed_fp8_block": compressed(
        "float-quantized", **FP8, strategy="block", block_structure=[16, 32]
    ),
    "fp8_block": fp8([32, 64], "weight_scale_inv"),
    "fp8_tensor": fp8(None, "weight_scale_inv"),
    "fp8_modelopt": fp8(None, "weight_scale", has_config=False),
}
