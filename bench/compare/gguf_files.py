"""A checkpoint in the GGUF files that llama.cpp and its forks read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
import safetensors.numpy

from . import gguf_hybrid
from .cases import SHARED_GGUF
from .models import HYBRID, Config, Model
from .system import BenchError, replacing, run, say, stamp

# Each value of kvrelay's --weights, with the GGUF types that it is set against.
GGUF_TYPES = {
    "auto": ["F16", "BF16"],
    "int8": ["Q8_0"],
    "int4": ["Q4_0"],
    SHARED_GGUF: [SHARED_GGUF],
}
# The model types that are converted.
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    HYBRID: gguf.MODEL_ARCH.QWEN35,
}
FLOAT_TYPES = {"F16": np.float16, "BF16": ml_dtypes.bfloat16}


class GgufFiles:
    """Makes each file on first use. All peers read the same ones.

    Their vocabulary is a placeholder: the peers are given token ids, never text.
    """

    def __init__(self, model: Model, quantizer_folder: Path) -> None:
        self._model = model
        self._quantizer = quantizer_folder / "llama-quantize"

    def get(self, kind: str) -> Path:
        return self._converted(kind) if kind in FLOAT_TYPES else self._quantized(kind)

    def weight_bytes(self, kind: str) -> int:
        return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(self.get(kind)).tensors)

    def _converted(self, kind: str) -> Path:
        path = self._model.cache / f"{kind}.gguf"
        if path.exists():
            return path
        config = _convertible_config(self._model)
        say(f"writing {path}")
        with replacing(path) as partial:
            architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config["model_type"]]]
            writer = gguf.GGUFWriter(partial, architecture)
            writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
            _add_settings(writer, config)
            _add_placeholder_vocabulary(writer, config["vocab_size"])
            _add_tensors(writer, self._model.folder, config, kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
        return path

    def _quantized(self, kind: str) -> Path:
        if not self._quantizer.exists():
            raise BenchError(f"{self._quantizer} is missing; the first peer makes the {kind} file")
        path = self._model.cache / f"{kind}-{stamp([self._quantizer])}.gguf"
        if not path.exists():
            source = self._converted("F16")
            say(f"writing {path}")
            with replacing(path) as partial:
                run(self._quantizer, source, partial, kind)
        return path


def _convertible_config(model: Model) -> Config:
    """The checkpoint's config with its defaults filled in, if it needs no more than we convert."""
    config = model.config()
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    settings: list[tuple[str, object, list[Any]]] = [
        ("model_type", config.get("model_type"), list(ARCHITECTURES)),
        ("rope_type", rope.get("rope_type", rope.get("type", "default")), ["default"]),
        ("hidden_act", config.get("hidden_act", "silu"), ["silu"]),
        ("attention_bias", config.get("attention_bias", False), [False]),
        ("mlp_bias", config.get("mlp_bias", False), [False]),
    ]
    defaults = {"rope_theta": rope.get("rope_theta", 10000)}
    if config.get("model_type") == HYBRID:
        config = gguf_hybrid.with_defaults(config, rope)
        settings += gguf_hybrid.requirements(config)
    for setting, found, wanted in settings:
        if found not in wanted:
            raise BenchError(
                f"{model.folder} has {setting} {found}, and only "
                f"{' or '.join(map(str, wanted))} is converted to GGUF; "
                "use --shape, or leave out --peer"
            )
    return defaults | config


def _add_settings(writer: Any, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    if config["model_type"] == HYBRID:
        gguf_hybrid.add_settings(writer, config)
    else:
        writer.add_rope_dimension_count(config["head_dim"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _add_placeholder_vocabulary(writer: Any, size: int) -> None:
    kind = gguf.TokenType
    tokens = {"<unk>": kind.UNKNOWN, "<s>": kind.CONTROL, "</s>": kind.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)}
    tokens |= {f"t{index}": kind.NORMAL for index in range(len(tokens), size)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * size)
    writer.add_add_bos_token(False)


def _read_tensors(file: Path) -> Iterator[tuple[str, Any]]:
    """Granite stacks its experts' gate and up projections, which GGUF keeps apart."""
    for name, values in safetensors.numpy.load_file(file).items():
        if not name.endswith("input_linear.weight"):
            yield name, values
            continue
        for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
            yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", np.ascontiguousarray(half)


def _add_tensors(writer: Any, folder: Path, config: Config, kind: str) -> None:
    names = gguf.get_tensor_name_map(
        ARCHITECTURES[config["model_type"]], config["num_hidden_layers"]
    )
    for file in sorted(folder.glob("*.safetensors")):
        for name, values in _read_tensors(file):
            if name == "lm_head.weight" and config.get("tie_word_embeddings"):
                continue
            gguf_name = names.get_name(name, try_suffixes=[".weight"])
            if name.endswith(".dt_bias"):  # The library's map lacks it.
                gguf_name = f"blk.{name.split('.')[2]}.ssm_dt.bias"
            if gguf_name is None:
                raise BenchError(f"{file} holds {name}, which has no name in GGUF")
            if config["model_type"] == HYBRID:
                values = gguf_hybrid.converted(name, values, config)
            elif name.endswith(("q_proj.weight", "k_proj.weight")):
                # The checkpoint's RoPE pairs a head's two halves; GGUF's pairs neighbours.
                halves = values.reshape(-1, 2, config["head_dim"] // 2, values.shape[1])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            # Norms, routers and convolutions.
            if values.ndim == 1 or "ffn_gate_inp" in gguf_name or "ssm_conv1d" in gguf_name:
                writer.add_tensor(gguf_name, values.astype(np.float32))
            else:
                bits = values.astype(FLOAT_TYPES[kind], copy=False).view(np.uint16)
                writer.add_tensor(gguf_name, bits, raw_dtype=gguf.GGMLQuantizationType[kind])
