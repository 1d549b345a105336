"""Which weights a worker serves, and what it does when they change or do not fit their type."""

import json
import os

import pytest

import kvrelay
from harness.calls import GREEDY, http, ids
from harness.checkpoints import scaled_weights, tiny_copy
from harness.paths import TINY
from harness.workers import remote, run_worker, started

OTHER = {"model.norm.weight": 0.5}
LAYER = "model.layers.0.self_attn."
# Powers of two that cancel, so the logits are the tiny model's, bit for bit.
HUGE_VALUES = {LAYER + "v_proj.weight": 2**20, LAYER + "o_proj.weight": 2**-20}
HUGE_KEYS = {LAYER + "k_proj.weight": 2**20, LAYER + "q_proj.weight": 2**-20}


def ask(worker):
    with worker.client(retry_timeout=0) as client:
        return client.generate(ids(40), **GREEDY, logprobs=1).choices[0].logprobs


def answer(model, *flags):
    with started("decode", *flags, model=model) as worker:
        return ask(worker)


def refusal(model, *flags):
    result = run_worker("prefill", *flags, model=model)
    assert result.returncode == 1
    return result.stderr


@pytest.fixture(scope="module")
def original():
    return answer(TINY)


def add_index(folder, weights):
    (folder / "shard.safetensors").write_bytes(weights)
    index = {"weight_map": {"model.norm.weight": "shard.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_a_single_file_comes_before_an_index_unless_the_index_is_named(tmp_path, original):
    folder = tiny_copy(tmp_path / "model")
    add_index(folder, scaled_weights(OTHER))
    assert answer(folder) == original
    assert answer(folder / "model.safetensors.index.json") != original


def test_the_config_may_name_the_weights(tmp_path, original):
    folder = tiny_copy(tmp_path / "model", OTHER, transformers_weights="named.safetensors")
    assert "has no named.safetensors" in refusal(folder)
    (folder / "named.safetensors").write_bytes(scaled_weights({}))
    assert answer(folder) == original


@pytest.mark.parametrize("name", ["../model.safetensors", "adapter_model.bin", 3])
def test_the_config_may_name_only_safetensors_in_its_own_folder(tmp_path, name):
    assert "transformers_weights" in refusal(tiny_copy(tmp_path / "m", transformers_weights=name))


def test_a_folder_with_an_adapter_is_refused_unless_the_base_weights_are_named(tmp_path, original):
    folder = tiny_copy(tmp_path / "model")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "adapter_config.json" in refusal(folder)
    assert answer(folder / "model.safetensors") == original


def overwrite(path):
    times = path.stat()
    with path.open("r+b") as file:
        file.write(bytes(times.st_size // 2))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def truncate(path):
    os.truncate(path, 0)


@pytest.mark.parametrize("damage", [overwrite, truncate])
@pytest.mark.parametrize("weights", ["auto", "int8"])
def test_a_worker_whose_offloaded_weights_change_names_the_file_and_exits(
    tmp_path, damage, weights
):
    flags = ["--offload-dir", tmp_path, "--weights", weights, "--weight-cache", "off"]
    with started("decode", *flags) as worker:
        expected = ask(worker)
        path = min(tmp_path.glob("*.packed"))
        damage(path)
        with pytest.raises(kvrelay.UnavailableError):
            ask(worker)
        assert worker.process.wait() == 1
        assert path.name in worker.log()
    assert answer(TINY, *flags) == expected


def test_offloaded_files_may_be_touched_replaced_or_deleted_under_a_worker(tmp_path, original):
    with started("decode", "--offload-dir", tmp_path) as worker:
        touched, replaced, deleted, *_ = tmp_path.glob("*.packed")
        touched.touch()
        deleted.unlink()
        (tmp_path / "junk").write_text("junk")
        (tmp_path / "junk").replace(replaced)
        assert ask(worker) == original


@pytest.mark.parametrize("factors", [HUGE_KEYS, HUGE_VALUES], ids=["keys", "values"])
def test_kv_beyond_the_range_of_f16_is_an_error_that_names_a_type_which_holds_it(tmp_path, factors):
    folder = tiny_copy(tmp_path / "model", factors)
    assert "--kv-dtype bf16" in refusal(folder, "--device", "cpu", "--kv-dtype", "f16")
    assert answer(folder, "--kv-dtype", "bf16") == answer(TINY, "--kv-dtype", "bf16")


def test_kv_beyond_the_range_of_f16_is_not_clamped_on_the_wire_or_in_a_file(tmp_path, path):
    folder, wide = tiny_copy(tmp_path / "model", HUGE_VALUES), ("--kv-dtype", "f32")
    with started("prefill", *wide, model=folder) as prefill:
        flags = [*remote(prefill), "--wire-dtype", "f16"]
        with (
            started("decode", *wide, *flags, model=folder) as decode,
            pytest.raises(kvrelay.KvrelayError, match="--wire-dtype f16"),
        ):
            ask(decode)

    with started("decode", *wide, model=folder) as decode, decode.client() as client:
        session = client.create_session()
        session.append(ids(40))
        with pytest.raises(kvrelay.KvrelayError, match="f16 cannot hold"):
            session.save(path, dtype="f16")
        assert not path.exists()
        session.save(path, dtype="bf16")


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_weights_too_large_for_their_f16_scales_are_refused_by_name(tmp_path, weights):
    folder = tiny_copy(tmp_path / "model", {LAYER + "o_proj.weight": 2**30})
    error = refusal(folder, "--weights", weights, "--weight-cache", "off")
    assert "cannot quantise layers.0.self_attn.o_proj.weight" in error


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_metrics_name_the_device(role):
    with started(role, "--device", "cpu") as worker:
        (line,) = [
            line
            for line in http(f"{worker.url}/metrics")[1].splitlines()
            if line.startswith('kvrelay_device_layers{device="cpu-')
        ]
    assert line.endswith('"} 3')
