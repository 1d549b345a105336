"""Edited copies of the tiny models."""

import json
import shutil

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from harness.paths import DATA, TINY


def scaled_weights(factors):
    """The tiny model's weights file, with some tensors multiplied by their factors."""
    data = bytearray((TINY / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    for name, factor in factors.items():
        first, end = (start + offset for offset in header[name]["data_offsets"])
        values = np.frombuffer(data[first:end], ml_dtypes.bfloat16).astype(np.float32)
        data[first:end] = (values * factor).astype(ml_dtypes.bfloat16).tobytes()
    return bytes(data)


def tiny_copy(folder, factors=None, **config):
    """Copies the tiny model to `folder`, with scaled tensors and more keys in its config."""
    shutil.copytree(TINY, folder)
    (folder / "model.safetensors").write_bytes(scaled_weights(factors or {}))
    settings = json.loads((TINY / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def widened(folder):
    """Turns a checkpoint's weights into f32, so that no device rounds its activations."""
    tensors = load_file(folder / "model.safetensors")
    wide = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    save_file(wide, folder / "model.safetensors")
    return folder


def chat_format_copy(folder, name, kind="special"):
    """A random_copy() with the chat template and the markers of one of the tests' chat formats."""
    random_copy(folder, seed=1)
    spec = json.loads((DATA / "chat/expected.json").read_text())[name]
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "config.json").read_text())
    for text in spec["special"]:
        marker = {"id": config["vocab_size"], "content": text, "special": kind == "special"}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | marker)
        config["vocab_size"] += 1
    tensors = load_file(folder / "model.safetensors")
    rows = tensors["model.embed_tokens.weight"]
    tensors["model.embed_tokens.weight"] = np.resize(rows, (config["vocab_size"], rows.shape[1]))
    save_file(tensors, folder / "model.safetensors")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(spec["template"])
    return folder


def mixture_copy(folder, num_experts=16):
    """Copies the tiny model as a Mixtral whose experts are all its MLP, so it answers alike."""
    tiny_copy(folder, model_type="mixtral", num_local_experts=num_experts)
    tensors = load_file(TINY / "model.safetensors")
    for name in [name for name in tensors if ".mlp." in name]:
        weights = tensors.pop(name)
        for expert in range(num_experts):
            tensors[name.replace(".mlp.", f".mlp.experts.{expert}.")] = weights
        if "up_proj" in name:
            tensors[name.replace("up_proj", "gate")] = weights[:num_experts]
    save_file(tensors, folder / "model.safetensors")
    return folder


def deep_copy(folder, num_layers=48):
    """Copies the tiny model with its layers repeated, so that a prompt is worth sharing."""
    shutil.copytree(TINY, folder)
    tensors = load_file(TINY / "model.safetensors")
    for name in [name for name in tensors if ".layers.2." in name]:
        for layer in range(3, num_layers):
            factor = ml_dtypes.bfloat16(
                0.1 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
            )
            tensors[name.replace(".2.", f".{layer}.")] = tensors[name] * factor
    save_file(tensors, folder / "model.safetensors")
    settings = json.loads((TINY / "config.json").read_text()) | {"num_hidden_layers": num_layers}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def random_copy(folder, seed):
    """Copies the tiny model to `folder`, with random matrices, so that it has learnt nothing."""
    shutil.copytree(TINY, folder)
    data = bytearray((TINY / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    rng = np.random.default_rng(seed)
    for tensor in json.loads(data[8:start]).values():
        if len(tensor.get("shape", ())) == 2:
            first, end = (start + offset for offset in tensor["data_offsets"])
            values = rng.normal(scale=0.1, size=tensor["shape"])
            data[first:end] = values.astype(ml_dtypes.bfloat16).tobytes()
    (folder / "model.safetensors").write_bytes(data)
    return folder
