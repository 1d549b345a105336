"""A worker that cannot start says why, and prints no ready line."""

import json
import os
import shutil

import pytest

from harness.paths import BIN, DATA, TINY
from harness.processes import run

SHARD = "model-00002-of-00003.safetensors"


def refusal(*flags, env=None):
    """The errors of a decode worker whose model and address come from its environment."""
    defaults = {"KVRELAY_MODEL": TINY, "KVRELAY_LISTEN": "127.0.0.1:0", "KVRELAY_THREADS": 1}
    result = run(BIN / "kvrelay-decode", *flags, env=defaults | (env or {}))
    assert result.returncode in (1, 2)
    assert result.stdout == ""
    return result.stderr


def test_a_second_decode_worker_gets_neither_the_ports_nor_the_state_folder(fleet, tmp_path):
    first = fleet.decode("--state-dir", tmp_path)
    assert "cannot listen" in refusal("--listen", first.grpc, "--http", "127.0.0.1:0")
    assert "change --http" in refusal("--http", first.url.removeprefix("http://"))
    assert "another worker is using --state-dir" in refusal("--state-dir", tmp_path)


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--kv-dtype", "f8", '--kv-dtype: "f8" is not one of'),
        ("--kv-memory", "lots", "is not a size"),
        ("--kv-memory", "1KiB", "holds no page"),
        ("--prefill", "127.0.0.1:1,nowhere", '"nowhere" is not HOST:PORT'),
        ("--max-context", 4096, "model's own limit of 2048"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flag, value, cause):
    assert cause in refusal(flag, value)


def test_a_bad_value_from_the_environment_is_refused_by_its_flags_name():
    assert '--page-size: "0"' in refusal(env={"KVRELAY_PAGE_SIZE": 0})


def edit_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


DAMAGES = {
    "missing shard": (lambda model: (model / SHARD).unlink(), SHARD),
    "short shard": (lambda model: os.truncate(model / SHARD, 20_000), SHARD),
    "rope": (lambda model: edit_json(model / "config.json", rope_scaling={"type": "warp"}), "warp"),
    "filter": (
        lambda model: (model / "chat_template.jinja").write_text("{{ x | shout }}"),
        "shout",
    ),
    "normalizer": (
        lambda model: edit_json(model / "tokenizer.json", normalizer={"type": "Odd"}),
        "Odd",
    ),
}


@pytest.mark.sanitized
@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_or_unknown_model_is_refused_by_name(tmp_path, name):
    for part in ("models/llama", "tokenizers/byte_level"):
        shutil.copytree(DATA / part, tmp_path, dirs_exist_ok=True)
    damage, cause = DAMAGES[name]
    damage(tmp_path)
    assert cause in refusal("--model", tmp_path)
