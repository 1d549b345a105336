"""`kvrelay up` with the real workers."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from fleet import eventually
from workers import BIN, GREEDY, TINY, http, ids

import kvrelay

KEY = "a-key-of-more-than-sixteen-characters"


def command(*flags, model=TINY):
    defaults = ["--listen", "127.0.0.1:0", "--threads", "1", "--log-level", "warning"]
    return [BIN / "kvrelay", "up", "--model", model, *defaults, *map(str, flags)]


class Up:
    def __init__(self, process):
        self.process = process
        self.grpc, http = re.search(r"grpc=(\S+) http=(\S+)", process.stdout.readline()).groups()
        self.url = f"http://{http}"

    def pid(self, role):
        """That of its running worker, if it has one."""
        own = self.process.pid
        for child in Path(f"/proc/{own}/task/{own}/children").read_text().split():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{child}/exe").readlink().name == f"kvrelay-{role}":
                    return int(child)
        return None


@pytest.fixture
def up(tmp_path):
    @contextlib.contextmanager
    def run(*flags, stderr=None):
        environment = {**os.environ, "XDG_STATE_HOME": str(tmp_path / "state")}
        with subprocess.Popen(
            command(*flags),
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            env=environment,
            start_new_session=True,
        ) as process:
            try:
                yield Up(process)
            finally:
                process.terminate()

    return run


def test_a_session_is_there_after_ctrl_c_and_a_new_up(up):
    with up() as first, kvrelay.Client(first.grpc) as client:
        session = client.create_session("ada")
        session.add_turn("My name is Ada.", "Hello, Ada!")
        contents, expected = session.contents(), session.fork().generate([9], **GREEDY).token_ids
        os.killpg(first.process.pid, signal.SIGINT)
        assert first.process.wait(60) == 0
    with up() as second, kvrelay.Client(second.grpc) as client:
        session = client.find_session("ada")
        assert session.contents() == contents
        assert session.generate([9], **GREEDY).token_ids == expected


@pytest.mark.parametrize("num_sessions", [0, 1])
def test_ctrl_c_fails_only_if_it_loses_a_session_and_says_so(up, num_sessions):
    with up("--state-dir", "off", stderr=subprocess.PIPE) as pair:
        with kvrelay.Client(pair.grpc) as client:
            for _ in range(num_sessions):
                client.create_session()
        assert os.getpgid(pair.pid("decode")) != pair.process.pid  # or it would get two signals
        os.killpg(pair.process.pid, signal.SIGINT)
        errors = pair.process.communicate(timeout=60)[1]
    assert (pair.process.returncode, errors.count("1 session is lost")) == (num_sessions,) * 2


def test_a_second_ctrl_c_kills_a_worker_that_does_not_stop(up):
    with up(stderr=subprocess.PIPE) as pair:
        decode = pair.pid("decode")
        status = Path(f"/proc/{decode}/status")
        os.kill(decode, signal.SIGSTOP)
        eventually(lambda: "(stopped)" in status.read_text())
        os.killpg(pair.process.pid, signal.SIGINT)
        eventually(lambda: re.search(r"ShdPnd:\s*0*2\n", status.read_text()))  # SIGINT is pending
        os.killpg(pair.process.pid, signal.SIGINT)
        errors = pair.process.communicate(timeout=8)[1]  # it would wait 10 s by itself
    assert pair.process.returncode == 1
    assert "kvrelay-decode was ended by signal 9" in errors


def test_decode_serves_on_while_a_killed_prefill_worker_is_started_again(up):
    with up() as pair, kvrelay.Client(pair.grpc) as client:
        decode, prompts = pair.pid("decode"), (ids(40, first) for first in range(10, 100))
        for _ in range(2):
            prefill = pair.pid("prefill")
            os.kill(prefill, signal.SIGKILL)
            assert len(client.generate(next(prompts), **GREEDY).token_ids) == GREEDY["max_tokens"]
            eventually(lambda old=prefill: pair.pid("prefill") not in (None, old))
            eventually(lambda: client.generate(os.urandom(16).hex(), **GREEDY).usage.remote_tokens)
        assert pair.pid("decode") == decode


def test_api_keys_need_no_other_flag_and_guard_the_prefill_worker_too(up, tmp_path, path):
    (keys := tmp_path / "keys").write_text(KEY)
    with up("--api-keys-file", keys) as pair, kvrelay.Client(pair.grpc, api_key=KEY) as client:
        assert client.generate(ids(40), **GREEDY).usage.remote_tokens == 39
        assert http(pair.url + "/v1/models")[0] == 401
        with pytest.raises(kvrelay.UnauthenticatedError):
            kvrelay.save_prefill(client.model_info().prefill_workers[0], ids(8), path)


def test_allowed_origins_reach_the_decode_worker(up):
    with up("--allow-origin", "http://a.test", "--allow-origin", "http://b.test") as pair:
        url = pair.url + "/v1/models"
        statuses = [http(url, headers={"Origin": f"http://{x}.test"})[0] for x in "abc"]
    assert statuses == [200, 200, 403]


def refusal(tmp_path, *flags):
    """Its errors, for a model that would be the first thing to fail if it were looked for."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    line = command(*flags, model="nobody/absent")
    result = subprocess.run(line, capture_output=True, text=True, env=environment, timeout=60)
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
