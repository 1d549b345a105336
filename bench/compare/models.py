"""One model in the forms that the engines read: a checkpoint for kvrelay, GGUF for the peers."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # gives NumPy, and so safetensors, bfloat16
import numpy as np
import safetensors.numpy

from .system import BenchError, replacing, run, say, stamp

Config = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int = 49152


SHAPES = {
    "135m": Shape(layers=30, hidden=576, heads=9, kv_heads=3, head_dim=64, mlp=1536),
    "0.5b": Shape(layers=24, hidden=1024, heads=8, kv_heads=2, head_dim=128, mlp=5120),
}


@dataclass(frozen=True)
class Model:
    name: str  # fit for a file name
    title: str
    folder: Path
    cache: Path  # for what is derived from this very checkpoint


def real_model(model: str, programs: Path, cache: Path) -> Model:
    """`model` is a folder or a hub id."""
    if Path(model).is_dir():
        folder = Path(model).resolve()
        title = folder.name
    else:
        folder = Path(run(programs / "kvrelay", "pull", model).stdout.strip())
        title = model
    return _model(title.split("/")[-1].lower(), title, folder, cache)


def random_model(name: str, cache: Path) -> Model:
    shape = SHAPES[name]
    folder = cache / "shapes" / stamp([], repr(shape))
    if not (folder / "config.json").exists():
        say(f"writing random weights to {folder}")
        with replacing(folder / "model.safetensors") as partial:
            safetensors.numpy.save_file(dict(_random_tensors(shape)), partial)
        with replacing(folder / "config.json") as partial:
            partial.write_text(json.dumps(_config(shape), indent=2))
    title = (
        f"Random weights in the {name.upper()} shape ({shape.layers} layers, hidden "
        f"{shape.hidden:,}, {shape.heads} heads of {shape.head_dim}, {shape.kv_heads} KV heads, "
        f"FFN {shape.mlp:,}, vocabulary {shape.vocab:,})"
    )
    return _model(name, title, folder, cache)


def f16_gguf(model: Model) -> Path:
    """Its vocabulary is a placeholder: the peers are given token ids, never text."""
    path = model.cache / "F16.gguf"
    if path.exists():
        return path
    config = _plain_llama_config(model.folder)
    say(f"writing {path}")
    with replacing(path) as partial:
        writer = gguf.GGUFWriter(partial, "llama")
        _add_settings(writer, config)
        _add_placeholder_vocabulary(writer, config["vocab_size"])
        _add_tensors(writer, model.folder, config)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return path


def gguf_weight_bytes(path: Path) -> int:
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def _model(name: str, title: str, folder: Path, cache: Path) -> Model:
    files = [folder / "config.json", *folder.glob("*.safetensors")]
    if len(files) == 1 or not files[0].exists():
        raise BenchError(f"{folder} must hold a config.json and *.safetensors")
    return Model(name, title, folder, cache / f"{name}-{stamp(files)}")


def _config(shape: Shape) -> Config:
    return {
        "model_type": "llama",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "intermediate_size": shape.mlp,
        "vocab_size": shape.vocab,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100000,
        "tie_word_embeddings": True,
    }


def _random_tensors(shape: Shape) -> Iterator[tuple[str, Any]]:
    hidden, queries = shape.hidden, shape.heads * shape.head_dim
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (shape.kv_heads * shape.head_dim, hidden),
        "self_attn.v_proj": (shape.kv_heads * shape.head_dim, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (shape.mlp, hidden),
        "mlp.up_proj": (shape.mlp, hidden),
        "mlp.down_proj": (hidden, shape.mlp),
    }
    sizes = {f"layers.{i}.{name}": layer[name] for i in range(shape.layers) for name in layer}
    sizes |= {"embed_tokens": (shape.vocab, hidden), "norm": (hidden,)}
    random = np.random.default_rng(0)
    for name, size in sizes.items():
        is_norm = len(size) == 1
        values = np.ones(size) if is_norm else 0.02 * random.standard_normal(size, np.float32)
        yield f"model.{name}.weight", values.astype(ml_dtypes.bfloat16)


def _plain_llama_config(folder: Path) -> Config:
    """The checkpoint's config with its defaults filled in, if it needs no more than we convert."""
    config: Config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for setting, found, wanted in [
        ("model_type", config.get("model_type"), "llama"),
        ("rope_type", rope.get("rope_type", rope.get("type", "default")), "default"),
        ("hidden_act", config.get("hidden_act", "silu"), "silu"),
        ("attention_bias", config.get("attention_bias", False), False),
        ("mlp_bias", config.get("mlp_bias", False), False),
    ]:
        if found != wanted:
            raise BenchError(
                f"{folder} has {setting} {found}, and only {wanted} is converted for peers; "
                "use --shape, or leave out --peer"
            )
    defaults = {
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        "rope_theta": rope.get("rope_theta", 10000),
    }
    return defaults | {key: value for key, value in config.items() if value is not None}


def _add_settings(writer: Any, config: Config) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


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


def _add_tensors(writer: Any, folder: Path, config: Config) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in sorted(folder.glob("*.safetensors")):
        for name, values in safetensors.numpy.load_file(file).items():
            if name == "lm_head.weight" and config.get("tie_word_embeddings"):
                continue
            gguf_name = names.get_name(name, try_suffixes=[".weight"])
            if gguf_name is None:
                raise BenchError(f"{file} holds {name}, which has no name in GGUF")
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # The checkpoint's RoPE pairs a head's two halves; GGUF's pairs neighbours.
                halves = values.reshape(-1, 2, config["head_dim"] // 2, values.shape[1])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            values = values.astype(np.float32)
            writer.add_tensor(gguf_name, values if values.ndim == 1 else values.astype(np.float16))
