"""Sessions and state dicts that a worker with version 1 of the int4 quantiser stored.

tests/data/state/README.md says how the samples were made.
"""

import shutil
import signal

import numpy as np
import pytest

import kvrelay
from harness.calls import GREEDY, ids
from harness.paths import DATA

SAMPLES = DATA / "state/int4-v1"
INT4 = ("--weights", "int4", "--weight-cache", "off")


def load(path):
    return kvrelay.load_state_dict(path, tensors="numpy")


def kv_of(state):
    return np.array(list(kvrelay.to_dense(state).values()))


def exported(session, folder):
    session.save(folder / "exported", page_size=4)
    return load(folder / "exported")


@pytest.fixture
def state(tmp_path):
    return shutil.copytree(SAMPLES / "state-dir", tmp_path / "state")


@pytest.fixture(params=["record", "state dict"])
def open_sample(request, fleet, state):
    """Returns a worker with today's quantiser, and a sample as a session on it."""

    def open_sample(name):
        if request.param == "record":
            worker = fleet.decode(*INT4, "--state-dir", state)
            return worker, fleet.client(worker).find_session(name)
        worker = fleet.decode(*INT4)
        return worker, fleet.client(worker).import_sessions(SAMPLES / f"{name}.safetensors")[0]

    return open_sample


def test_kv_that_tokens_determine_is_computed_again(fleet, open_sample, tmp_path):
    _, session = open_sample("plain")
    twin = fleet.client(fleet.decode(*INT4)).create_session()
    twin.add_turn("Who are you?", "A tiny model.")
    assert session.contents() == twin.contents()
    assert session.info().derived_from_tokens

    old, new = load(SAMPLES / "plain.safetensors"), exported(session, tmp_path)
    assert old.fingerprint["quantization"] == "int4-v1"
    assert new.fingerprint["quantization"].startswith("int4-v3-")
    assert not np.array_equal(kv_of(new), kv_of(old))
    np.testing.assert_array_equal(kv_of(new), kv_of(exported(twin, tmp_path)))


@pytest.mark.parametrize("name", ["edited", "embedded"])
def test_other_kv_is_kept_with_a_warning(open_sample, tmp_path, name):
    worker, session = open_sample(name)
    old, new = load(SAMPLES / f"{name}.safetensors"), exported(session, tmp_path)
    assert (new.tokens, new.positions, new.chats) == (old.tokens, old.positions, old.chats)
    np.testing.assert_array_equal(kv_of(new), kv_of(old))
    assert "has KV from int4-v1 weights" in worker.log()
    assert len(session.generate(ids(3), **GREEDY).token_ids) == GREEDY["max_tokens"]


def test_kept_kv_does_not_pass_for_its_tokens_even_before_the_first_edit(open_sample):
    _, session = open_sample("edited")
    assert not session.truncate(2).derived_from_tokens


def test_a_kept_kv_file_still_opens_after_its_record_is_written_again(fleet, state, tmp_path):
    worker = fleet.decode(*INT4, "--state-dir", state)
    fleet.client(worker).find_session("edited").fork("fork")
    worker.stop(signal.SIGKILL)
    fork = fleet.client(worker.start()).find_session("fork")
    expected = kv_of(load(SAMPLES / "edited.safetensors"))
    np.testing.assert_array_equal(kv_of(exported(fork, tmp_path)), expected)


def test_the_default_state_folder_of_the_old_quantiser_is_found(fleet, tmp_path):
    def start():
        flags = ("--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--admin", "127.0.0.1:0")
        return fleet.decode(*INT4, *flags, env={"XDG_STATE_HOME": tmp_path})

    digest = load(SAMPLES / "plain.safetensors").fingerprint["weights"]
    shutil.copytree(SAMPLES / "state-dir", tmp_path / f"kvrelay/sessions/0-{digest[:12]}-int4-v1")
    sessions = fleet.client(start()).list_sessions().sessions
    assert {info.name for info in sessions} == {"plain", "edited", "embedded"}


def test_another_weight_format_still_refuses_them(fleet, state):
    worker = fleet.decode("--weights", "int8", "--weight-cache", "off", "--state-dir", state)
    client = fleet.client(worker)
    with pytest.raises(kvrelay.FailedPreconditionError, match="quantization"):
        client.find_session("plain").generate("Hi")
    with pytest.raises(kvrelay.FailedPreconditionError, match="quantization"):
        client.import_sessions(SAMPLES / "plain.safetensors")
