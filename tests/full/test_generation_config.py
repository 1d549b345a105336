"""A request without settings gets the tokens that transformers' generate() gives without any."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.calls import command_json
from harness.paths import TINY
from harness.workers import started

PROMPT = [40, 300, 41, 300, 42]

# Each leaves one token to choose at every step, so that the two can be compared.
HOT = {"do_sample": True, "temperature": 5.0, "max_new_tokens": 24}
CASES = [
    ("generation_config.json", HOT | {"top_k": 1}),
    ("generation_config.json", HOT | {"top_p": 0.0, "repetition_penalty": 1.7}),
    ("generation_config.json", HOT | {"min_p": 1.0, "suppress_tokens": list(range(250, 400))}),
    ("generation_config.json", HOT | {"do_sample": False, "min_new_tokens": 24}),
    ("config.json", HOT | {"top_k": 1, "repetition_penalty": 1.7}),
]


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_the_models_settings_are_the_defaults(tmp_path, name, settings):
    shutil.copytree(TINY, tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / name).read_text()) | settings
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / name).write_text(json.dumps(settings))

    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = model.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()
    with started("up", "--kv-dtype", "f32", model=tmp_path) as pair:
        answer = command_json(
            pair.grpc, "generate", "--token-ids", ",".join(map(str, PROMPT)), "-n", 4
        )
    assert [choice["token_ids"] for choice in answer["choices"]] == [expected] * 4
