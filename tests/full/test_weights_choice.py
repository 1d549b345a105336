"""Folders that offer several sets of weights: kvrelay must serve those that transformers loads."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from harness.paths import TINY
from harness.workers import client_of, run_worker

PROMPT = list(range(10, 30))
STANDARD = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
NAMED = ["own.safetensors", "own.safetensors.index.json", "sub/own.safetensors.index.json"]


def write_weights(folder, name):
    """Each name gets a final norm of its own, which scales every logit."""
    number = [*STANDARD, *NAMED, "model.fp16.safetensors"].index(name)
    tensors = load_file(TINY / "model.safetensors")
    tensors["model.norm.weight"] *= 0.1 * (1 + number)
    save, suffix = (save_file, "safetensors") if "safetensors" in name else (torch.save, "bin")
    (folder / name).parent.mkdir(exist_ok=True)
    if not name.endswith(".json"):
        save(tensors, folder / name)
        return
    shards = {key: f"shard-{number}-{i % 2}.{suffix}" for i, key in enumerate(tensors)}
    for shard in set(shards.values()):
        save({key: tensors[key] for key in tensors if shards[key] == shard}, folder / shard)
    (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def make_folder(folder, names, **config):
    shutil.copytree(TINY, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for name in names:
        write_weights(folder, name)
    settings = json.loads((TINY / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def best_logprob_in_transformers(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return float(model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).max())


CASES = [(list(names), {}) for names in itertools.combinations(STANDARD, 2)]
CASES += [([*STANDARD, *NAMED], {"transformers_weights": name}) for name in [*NAMED, None]]
CASES += [(["pytorch_model.bin", "model.fp16.safetensors"], {})]


@pytest.mark.parametrize(("names", "config"), CASES)
def test_the_weights_are_those_that_transformers_chooses(tmp_path, names, config):
    folder = make_folder(tmp_path / "model", names, **config)
    with client_of("up", "--kv-dtype", "f32", model=folder) as client:
        choice = client.generate(PROMPT, temperature=0, max_tokens=1, logprobs=1).choices[0]
    expected = best_logprob_in_transformers(folder)
    assert choice.logprobs[0].logprob == pytest.approx(expected, abs=1e-3)


def test_a_config_that_transformers_would_replace_is_refused(tmp_path):
    folder = make_folder(tmp_path / "model", STANDARD[:1])
    plain, settings = best_logprob_in_transformers(folder), (folder / "config.json").read_text()
    for name, keys in {
        "config.4.0.0.json": {"rms_norm_eps": 1.0},
        "config.json": {"configuration_files": ["config.4.0.0.json"]},
    }.items():
        (folder / name).write_text(json.dumps(json.loads(settings) | keys))
    assert best_logprob_in_transformers(folder) != pytest.approx(plain, abs=1e-2)

    result = run_worker("prefill", model=folder)
    assert result.returncode == 1
    assert "configuration_files" in result.stderr
