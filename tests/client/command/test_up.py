"""`kvrelay up` with the real workers."""

import contextlib
import os
import re
import signal
import socket
import time
from pathlib import Path

import pytest

import kvrelay
from harness.calls import GREEDY, http, ids
from harness.paths import BIN
from harness.processes import eventually, run
from harness.workers import started

KEY = "a-key-of-more-than-sixteen-characters"


def pid_of(pair, role):
    """The process id of that worker of `kvrelay up`, or None if it is not running."""
    own = pair.process.pid
    for child in Path(f"/proc/{own}/task/{own}/children").read_text().split():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{child}/exe").readlink().name == f"kvrelay-{role}":
                return int(child)
    return None


def test_a_session_is_there_after_ctrl_c_and_a_new_up(fleet):
    pair = fleet.worker("up", "--listen", "127.0.0.1:0")
    session = fleet.client(pair).create_session("ada")
    session.add_turn("My name is Ada.", "Hello, Ada!")
    contents, expected = session.contents(), session.fork().generate([9], **GREEDY).token_ids
    pair.process.send_to_group(signal.SIGINT)
    assert pair.process.wait() == 0

    session = fleet.client(pair.start()).find_session("ada")
    assert session.contents() == contents
    assert session.generate([9], **GREEDY).token_ids == expected


@pytest.mark.parametrize("num_sessions", [0, 1])
def test_ctrl_c_fails_only_if_it_loses_a_session_and_says_so(fleet, num_sessions):
    pair = fleet.worker("up", "--state-dir", "off", "--log-level", "warning")
    for _ in range(num_sessions):
        fleet.client(pair).create_session()
    # A worker in the same process group would get the signal twice.
    assert os.getpgid(pid_of(pair, "decode")) != pair.process.pid
    pair.process.send_to_group(signal.SIGINT)
    assert (pair.process.wait(), pair.log().count("1 session is lost")) == (num_sessions,) * 2


def test_a_second_ctrl_c_kills_a_worker_that_does_not_stop():
    with started("up") as pair:
        decode = pid_of(pair, "decode")
        status = Path(f"/proc/{decode}/status")
        os.kill(decode, signal.SIGSTOP)
        eventually(lambda: "(stopped)" in status.read_text())
        pair.process.send_to_group(signal.SIGINT)
        eventually(lambda: re.search(r"ShdPnd:\s*0*2\n", status.read_text()))  # SIGINT is pending
        time.sleep(1.2)  # Signals within a second of the first count as the same request.
        pair.process.send_to_group(signal.SIGINT)
        assert pair.process.wait(7) == 1  # Without the second signal it would wait for 10 s.
    assert "kvrelay-decode was ended by signal 9" in pair.log()


def test_decode_serves_on_while_a_killed_prefill_worker_is_started_again():
    with started("up") as pair, pair.client() as client:
        decode, prompts = pid_of(pair, "decode"), (ids(40, first) for first in range(10, 100))
        for _ in range(2):
            prefill = pid_of(pair, "prefill")
            os.kill(prefill, signal.SIGKILL)
            assert len(client.generate(next(prompts), **GREEDY).token_ids) == GREEDY["max_tokens"]
            eventually(lambda old=prefill: pid_of(pair, "prefill") not in (None, old))
            eventually(lambda: client.generate(os.urandom(16).hex(), **GREEDY).usage.remote_tokens)
        assert pid_of(pair, "decode") == decode


def test_api_keys_need_no_other_flag_and_guard_the_prefill_worker_too(tmp_path, path):
    (keys := tmp_path / "keys").write_text(KEY)
    with started("up", "--api-keys-file", keys) as pair, pair.client(api_key=KEY) as client:
        assert client.generate(ids(40), **GREEDY).usage.remote_tokens == 39
        assert http(pair.url + "/v1/models")[0] == 401
        with pytest.raises(kvrelay.UnauthenticatedError):
            kvrelay.save_prefill(client.model_info().prefill_workers[0], ids(8), path)


def test_up_prints_the_address_of_its_page(fleet):
    pair = fleet.worker("up")
    eventually(lambda: f"Open {pair.url}/ in a browser" in pair.log())


def test_allowed_origins_reach_the_decode_worker():
    with started(
        "up", "--allow-origin", "http://a.test", "--allow-origin", "http://b.test"
    ) as pair:
        url = pair.url + "/v1/models"
        statuses = [http(url, headers={"Origin": f"http://{x}.test"})[0] for x in "abc"]
    assert statuses == [200, 200, 403]


def refusal(tmp_path, *flags):
    """Its errors, for a model that would be the first thing to fail if it were looked for."""
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": tmp_path}
    result = run(
        BIN / "kvrelay",
        "up",
        "--model",
        "nobody/absent",
        "--listen",
        "127.0.0.1:0",
        *flags,
        env=env,
    )
    assert result.returncode == 1
    assert "absent" not in result.stderr
    return result.stderr


@pytest.mark.parametrize("flag", ["--listen", "--http", "--admin"])
def test_a_port_in_use_is_refused_before_the_model_is_fetched(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        errors = refusal(tmp_path, "--http", "127.0.0.1:0", flag, address)
    assert address in errors
    assert flag in errors


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-dtype", "f64"], "f64"),
        (["--api-keys-file", "/nowhere/keys"], "/nowhere/keys"),
        (["--listen", "0.0.0.0:0"], "--allow-anonymous"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_is_fetched(tmp_path, flags, cause):
    assert cause in refusal(tmp_path, *flags)
