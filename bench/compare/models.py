"""The checkpoint that every engine runs: a real one, or random bf16 weights of a given shape."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # gives NumPy, and so safetensors, bfloat16
import numpy as np
import safetensors.numpy

from .system import BenchError, replacing, run, say, stamp

Config = dict[str, Any]
Sizes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int = 49152
    # Unless 0, the model is a Qwen3.5, whose recurrent layers have this many heads.
    recurrent_heads: int = 0
    # Unless 0, the layers have a sliding window, except for one in each `global_period`.
    window: int = 0
    global_period: int = 0


HYBRID = "qwen3_5_text"  # a model type
RECURRENT_DIM = 128
CONV_WIDTH = 4
ATTENTION_PERIOD = 4


SHAPES = {
    "135m": Shape(layers=30, hidden=576, heads=9, kv_heads=3, head_dim=64, mlp=1536),
    "0.5b": Shape(layers=24, hidden=1024, heads=8, kv_heads=2, head_dim=128, mlp=5120),
    # Qwen3.5-0.8B's text tower.
    "hybrid": Shape(
        layers=24,
        hidden=1024,
        heads=8,
        kv_heads=2,
        head_dim=256,
        mlp=3584,
        vocab=248320,
        recurrent_heads=16,
    ),
}


@dataclass(frozen=True)
class Model:
    name: str  # fit for a file name
    title: str
    folder: Path
    cache: Path  # for what is derived from this very checkpoint

    def config(self) -> Config:
        """The checkpoint's config, with the defaults for its attention heads filled in."""
        config: Config = json.loads((self.folder / "config.json").read_text())
        if "text_config" in config:
            raise BenchError(
                f"{self.folder} is a multimodal checkpoint, and peers are given only text models; "
                "use --shape, or leave out the peers"
            )
        defaults = {
            "num_key_value_heads": config["num_attention_heads"],
            "head_dim": config["hidden_size"] // config["num_attention_heads"],
        }
        return defaults | {key: value for key, value in config.items() if value is not None}


def real_model(model: str, programs: Path, cache: Path) -> Model:
    """`model` is a folder or a hub id."""
    if Path(model).is_dir():
        folder = Path(model).resolve()
        title = folder.name
    else:
        folder = Path(run(programs / "kvrelay", "pull", model).stdout.strip())
        title = model
    return _model(title.split("/")[-1].lower(), title, folder, cache)


def random_checkpoint(shape: Shape, cache: Path) -> Path:
    folder = cache / "shapes" / stamp([], repr(_config(shape)))
    if not (folder / "config.json").exists():
        say(f"writing random weights to {folder}")
        with replacing(folder / "model.safetensors") as partial:
            safetensors.numpy.save_file(dict(_random_tensors(shape)), partial)
        with replacing(folder / "config.json") as partial:
            partial.write_text(json.dumps(_config(shape), indent=2))
    return folder


def random_model(name: str, cache: Path) -> Model:
    shape = SHAPES[name]
    folder = random_checkpoint(shape, cache)
    title = (
        f"Random weights in the {name.upper()} shape ({shape.layers} layers, hidden "
        f"{shape.hidden:,}, {shape.heads} heads of {shape.head_dim}, {shape.kv_heads} KV heads, "
        f"FFN {shape.mlp:,}, vocabulary {shape.vocab:,})"
    )
    if shape.recurrent_heads:
        title += f", with {shape.recurrent_heads} recurrent heads in three layers of four"
    return _model(name, title, folder, cache)


def _model(name: str, title: str, folder: Path, cache: Path) -> Model:
    files = [folder / "config.json", *folder.glob("*.safetensors")]
    if len(files) == 1 or not files[0].exists():
        raise BenchError(f"{folder} must hold a config.json and *.safetensors")
    return Model(name, title, folder, cache / f"{name}-{stamp(files)}")


def _config(shape: Shape) -> Config:
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "torch_dtype": "bfloat16",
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
    if shape.window:
        period = shape.global_period or shape.layers + 1
        kinds = ["sliding" if (i + 1) % period else "full" for i in range(shape.layers)]
        return config | {
            "model_type": "ministral",
            "architectures": ["MinistralForCausalLM"],
            "max_position_embeddings": 32768,
            "sliding_window": shape.window,
            "layer_types": [f"{kind}_attention" for kind in kinds],
        }
    if not shape.recurrent_heads:
        return config
    return config | {
        "model_type": HYBRID,
        "architectures": ["Qwen3_5ForCausalLM"],
        "full_attention_interval": ATTENTION_PERIOD,
        "linear_num_key_heads": shape.recurrent_heads,
        "linear_num_value_heads": shape.recurrent_heads,
        "linear_key_head_dim": RECURRENT_DIM,
        "linear_value_head_dim": RECURRENT_DIM,
        "linear_conv_kernel_dim": CONV_WIDTH,
    }


def _mixer_sizes(shape: Shape, layer: int) -> Sizes:
    """The modules of a layer's attention, or of the recurrence that takes its place."""
    hidden, heads = shape.hidden, shape.recurrent_heads
    if heads and (layer + 1) % ATTENTION_PERIOD:
        values = heads * RECURRENT_DIM
        return {
            "linear_attn.in_proj_qkv": (3 * values, hidden),
            "linear_attn.in_proj_z": (values, hidden),
            "linear_attn.in_proj_b": (heads, hidden),
            "linear_attn.in_proj_a": (heads, hidden),
            "linear_attn.conv1d": (3 * values, 1, CONV_WIDTH),
            "linear_attn.A_log": (heads,),
            "linear_attn.dt_bias": (heads,),
            "linear_attn.norm": (RECURRENT_DIM,),
            "linear_attn.out_proj": (hidden, values),
        }
    queries = shape.heads * shape.head_dim
    sizes: Sizes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (shape.kv_heads * shape.head_dim, hidden),
        "self_attn.v_proj": (shape.kv_heads * shape.head_dim, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    if heads:
        sizes["self_attn.q_proj"] = (2 * queries, hidden)  # with the gates
        sizes["self_attn.q_norm"] = sizes["self_attn.k_norm"] = (shape.head_dim,)
    return sizes


def _random_tensors(shape: Shape) -> Iterator[tuple[str, Any]]:
    hidden = shape.hidden
    sizes: Sizes = {}
    for i in range(shape.layers):
        layer = {
            "input_layernorm": (hidden,),
            **_mixer_sizes(shape, i),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (shape.mlp, hidden),
            "mlp.up_proj": (shape.mlp, hidden),
            "mlp.down_proj": (hidden, shape.mlp),
        }
        sizes |= {f"layers.{i}.{name}": size for name, size in layer.items()}
    sizes |= {"embed_tokens": (shape.vocab, hidden), "norm": (hidden,)}
    random = np.random.default_rng(0)
    for name, size in sizes.items():
        is_vector = len(size) == 1
        values = np.ones(size) if is_vector else 0.02 * random.standard_normal(size, np.float32)
        suffix = "" if name.endswith(("A_log", "dt_bias")) else ".weight"
        yield f"model.{name}{suffix}", values.astype(ml_dtypes.bfloat16)
