"""Workers that run for the length of a `with` block."""

import json
import signal
import socket
import sys
import urllib.request

import pytest

import kvrelay
from harness.calls import GREEDY, ids
from harness.paths import BIN, TINY
from harness.processes import Process, eventually


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setenv("PATH", str(BIN), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def is_listening(target):
    host, port = target.rsplit(":", 1)
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def test_a_pair_serves_with_the_given_flags_until_the_block_ends(alone, capsys):
    flags = {"page_size": 8, "served_model_name": "-a b", "gateway_metrics": True, "threads": None}
    with kvrelay.launch(TINY, **flags) as client:
        reply = client.generate(ids(30), **GREEDY)
        assert reply.token_ids == alone.generate(ids(30), **GREEDY).token_ids
        assert reply.usage.remote_tokens == 29
        assert client.cache_stats().page_size == 8
        client.create_session()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert json.load(opener.open(f"{client.url}/v1/models"))["data"][0]["id"] == "-a b"
    assert not is_listening(client.target)
    assert "error" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [(TINY / "missing", {}, "missing"), (TINY, {"page_sise": 8}, "Did you mean --page-size")],
)
def test_a_failed_start_raises_with_the_cause(model, flags, cause):
    with pytest.raises(kvrelay.KvrelayError, match=cause), kvrelay.launch(model, **flags):
        pass


def test_a_block_that_raises_ends_without_an_error_of_the_workers(capsys):
    with pytest.raises(ZeroDivisionError), kvrelay.launch(TINY, state_dir=None) as client:
        client.create_session()
        raise ZeroDivisionError
    assert "error" not in capsys.readouterr().err


@pytest.mark.parametrize("value", [True, False])
def test_a_boolean_for_a_flag_that_takes_a_value_is_refused(value):
    with pytest.raises(TypeError, match="not a switch"), kvrelay.launch(TINY, share_weights=value):
        pass


def test_a_missing_program_is_named():
    with pytest.raises(FileNotFoundError, match="no-such"), kvrelay.launch(TINY, program="no-such"):
        pass


def test_the_workers_stop_if_python_is_killed():
    code = f"""
import kvrelay, time
with kvrelay.launch({str(TINY)!r}, program={str(BIN / "kvrelay")!r}) as client:
    print(client.target, flush=True)
    time.sleep(600)
"""
    with Process(sys.executable, "-c", code) as python:
        target = python.await_output("\n").strip()
        assert is_listening(target)
        python.send(signal.SIGKILL)
        eventually(lambda: not is_listening(target))
