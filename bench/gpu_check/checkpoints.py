"""Llama checkpoints of random weights, written with the standard library alone."""

import dataclasses
import functools
import json
import math
import random
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NUM_TOKENS = 1024  # In the tokenizer of models/tiny, which every checkpoint borrows.
NOISE_VALUES = 1 << 18


@dataclasses.dataclass(frozen=True)
class Shape:
    """The fields are those of config.json."""

    num_hidden_layers: int = 32
    hidden_size: int = 4096
    intermediate_size: int = 14336
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 128256


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The models that the steps use, and how far they scale down their counts of tokens."""

    full: Shape  # For speed.
    shallow: Shape  # For correctness, where more layers would only take longer.
    narrow: Shape  # For a comparison with the CPU.
    divisor: int = 1

    @property
    def is_tiny(self) -> bool:
        return self.divisor > 1

    def count(self, real: int) -> int:
        return min(real, max(2, real // self.divisor))


_SPECK = Shape(1, 64, 64, 2, 1, 64, NUM_TOKENS)
REAL = Sizes(Shape(), Shape(num_hidden_layers=4), Shape(2, 1024, 2816, 8, 2, 128, 4096))
TINY = Sizes(_SPECK, _SPECK, _SPECK, divisor=256)


def random_prompt(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(16, NUM_TOKENS), k=length)


@functools.cache
def _noise(deviation: float) -> bytes:
    """Normally distributed values in bf16, which is the upper half of an f32."""
    generator = random.Random(0)
    values = (struct.pack("<f", generator.gauss(0, deviation)) for _ in range(NOISE_VALUES))
    return b"".join(value[2:] for value in values)


def _write_shard(path: Path, tensors: dict[str, tuple[list[int], float]]) -> None:
    """`tensors` gives shapes and deviations. Each row is a random window on the same noise."""
    header, end = {}, 0
    for name, (shape, _) in tensors.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    generator = random.Random(path.name)
    with path.open("wb", buffering=8 << 20) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape, deviation in tensors.values():
            noise, width = memoryview(_noise(deviation)), shape[-1]
            starts = generator.choices(range(NOISE_VALUES - width), k=math.prod(shape[:-1]))
            file.writelines(noise[2 * start : 2 * (start + width)] for start in starts)


def _shards_of(shape: Shape) -> dict[str, dict[str, tuple[list[int], float]]]:
    hidden, mlp = shape.hidden_size, shape.intermediate_size
    queries = shape.num_attention_heads * shape.head_dim
    keys = shape.num_key_value_heads * shape.head_dim
    unit = hidden**-0.5  # With this deviation, a product is as large as its inputs.
    layer = {
        "input_layernorm": ([hidden], 1.0),
        # Large queries make attention sharp, so that a fault in it moves the logprobs.
        "self_attn.q_proj": ([queries, hidden], 3 * unit),
        "self_attn.k_proj": ([keys, hidden], unit),
        "self_attn.v_proj": ([keys, hidden], unit),
        "self_attn.o_proj": ([hidden, queries], unit),
        "post_attention_layernorm": ([hidden], 1.0),
        "mlp.gate_proj": ([mlp, hidden], unit),
        "mlp.up_proj": ([mlp, hidden], unit),
        "mlp.down_proj": ([hidden, mlp], unit / 3),
    }
    shards = {
        "embeddings": {"model.embed_tokens.weight": ([shape.vocab_size, hidden], 1.0)},
        "head": {
            "model.norm.weight": ([hidden], 1.0),
            "lm_head.weight": ([shape.vocab_size, hidden], unit),
        },
    }
    for i in range(shape.num_hidden_layers):
        shards[f"layer{i}"] = {f"model.layers.{i}.{name}.weight": layer[name] for name in layer}
    return {f"{name}.safetensors": tensors for name, tensors in shards.items()}


class Checkpoints:
    """Writes each checkpoint when it is first needed."""

    def __init__(self, scratch: Path, tokenizer: Path) -> None:
        self._scratch = scratch
        self._tokenizer = tokenizer

    def folder_of(self, shape: Shape) -> Path:
        folder = self._scratch / "-".join(map(str, dataclasses.astuple(shape)))
        if (folder / "config.json").exists():
            return folder
        folder.mkdir(exist_ok=True)
        shards = _shards_of(shape)
        for deviation in {each for shard in shards.values() for _, each in shard.values()}:
            _noise(deviation)  # Or every thread would make it.
        with ThreadPoolExecutor() as pool:
            list(pool.map(_write_shard, [folder / name for name in shards], shards.values()))
        index = {tensor: name for name, tensors in shards.items() for tensor in tensors}
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": index})
        )
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(self._tokenizer / name, folder)
        config = dataclasses.asdict(shape) | {
            "model_type": "llama",
            "dtype": "bfloat16",
            "max_position_embeddings": 65536,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000.0,
            "tie_word_embeddings": False,
        }
        (folder / "config.json").write_text(json.dumps(config))
        return folder
