"""Writes tests/data/torch: files as torch.save writes them, and what torch.load reads from them.

views/ has one state dict in each form of the format, and expected.safetensors with its tensors.
gpt2/ and qwen2/ have the weights of the checkpoints of those names in tests/data/models.
refused/ has files that hold something else. Needs tools/requirements-reference.txt.
"""

import argparse
import json
import pickle
import shutil
import struct
import types
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).resolve().parent.parent
LEGACY: dict[str, Any] = {"_use_new_zipfile_serialization": False}
StateDict = dict[str, torch.Tensor]


def views() -> StateDict:
    torch.manual_seed(0)
    block = torch.randn(4, 5, 6)
    state: StateDict = torch.nn.Linear(2, 3).state_dict()  # an OrderedDict with _metadata
    state |= {
        "whole": block,
        "tied": block,
        "offset": block[2],
        "transposed": block[1].T,
        "permuted": block.permute(2, 0, 1),
        "stepped": block[1:, ::2, 1::3],
        "expanded": block[3, 4].expand(3, 6),
        "one_row": block[0, 1].expand(1, 6),
        "scalar": block[1, 2, 3],
        "empty": torch.zeros(0, 3),
        "long_offset": torch.arange(300, dtype=torch.int16)[290:],
        "parameter": torch.nn.Parameter(torch.randn(3)),
    }
    for name in ["float16", "bfloat16", "float64", "int64", "int32", "int8", "uint8", "bool"]:
        state[name] = (9 * torch.rand(2, 3)).to(getattr(torch, name)).T
    return state


class Python2Pickler(pickle._Pickler):
    """Writes byte strings, and an OrderedDict as a call on a list of pairs."""

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        this: Any = self
        if isinstance(obj, str):
            this.write(pickle.SHORT_BINSTRING + struct.pack("B", len(obj)) + obj.encode())
        elif isinstance(obj, OrderedDict):
            this.save_reduce(OrderedDict, ([list(item) for item in obj.items()],), obj=obj)
        else:
            base: Any = super()
            base.save(obj, save_persistent_id)


def repack(source: Path, target: Path, compression: int) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(zipfile.ZipInfo(name), old.read(name), compression)


def write_views(folder: Path) -> None:
    state = views()
    torch.save(state, folder / "zip.bin")
    torch.save(state, folder / "protocol4.bin", pickle_protocol=4)
    torch.save(state, folder / "legacy.bin", **LEGACY)
    python2 = types.ModuleType("python2")
    vars(python2).update(Pickler=Python2Pickler, dump=pickle.dump)
    torch.save(state, folder / "python2.bin", pickle_module=python2, **LEGACY)
    with mock.patch("zipfile.ZIP64_LIMIT", 0):  # the fields of an archive of over 4 GiB
        repack(folder / "zip.bin", folder / "zip64.bin", zipfile.ZIP_STORED)
    for path in folder.glob("*.bin"):
        torch.testing.assert_close(torch.load(path, weights_only=False), state, rtol=0, atol=0)
    plain = torch.contiguous_format
    expected = {name: t.detach().clone(memory_format=plain) for name, t in state.items()}
    save_file(expected, folder / "expected.safetensors")


def write_refused(folder: Path) -> None:
    one = torch.ones(2)
    torch.save(torch.nn.Linear(1, 1), folder / "module.bin")
    torch.save({"model": {"w": one}, "loss": 0.5}, folder / "training.bin")
    torch.save({"w": one.to_sparse()}, folder / "sparse.bin")
    torch.save({"w": one._neg_view()}, folder / "negated.bin")
    torch.save({"w": one.expand(1 << 40, 2)}, folder / "expanded.bin")
    repack(folder / "negated.bin", folder / "compressed.bin", zipfile.ZIP_DEFLATED)


def state_dict_of(name: str) -> StateDict:
    """With the head, which shares the embedding's storage."""
    model = AutoModelForCausalLM.from_pretrained(ROOT / "tests/data/models" / name, dtype="auto")
    state: StateDict = model.state_dict()
    return state


def write_gpt2(folder: Path) -> None:
    """As old checkpoints are: the legacy format, saved masks, and matrices stored by column."""
    state = state_dict_of("gpt2")
    for name in [name for name in state if name.endswith("c_fc.weight")]:
        state[name] = state[name].T.contiguous().T
    state["transformer.h.0.attn.bias"] = torch.ones(4, 4, dtype=torch.uint8).tril()[None, None]
    state["transformer.h.0.attn.masked_bias"] = torch.tensor(-1e4)
    torch.save(state, folder / "pytorch_model.bin", **LEGACY)


def write_qwen2(folder: Path) -> None:
    """Two archives and their index."""
    state = state_dict_of("qwen2")
    weight_map = {
        name: f"pytorch_model-0000{2 if '.mlp.' in name else 1}-of-00002.bin" for name in state
    }
    for shard in set(weight_map.values()):
        torch.save({n: t for n, t in state.items() if weight_map[n] == shard}, folder / shard)
    index = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2)
    (folder / "pytorch_model.bin.index.json").write_text(index + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "tests/data/torch")
    output = parser.parse_args().output
    for write in (write_views, write_refused, write_gpt2, write_qwen2):
        folder = output / write.__name__.removeprefix("write_")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        write(folder)


if __name__ == "__main__":
    main()
