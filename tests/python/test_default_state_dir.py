"""Where a worker that was given no --state-dir keeps its sessions."""

import contextlib
import os
import re
import signal
import stat
import subprocess

import pytest
from fleet import new_host
from session_calls import command, edited, next_tokens
from workers import BIN, TINY

import kvrelay


class Decode:
    """A running decode worker, with `home` as its home folder."""

    def __init__(self, home, flags, listen):
        env = {**os.environ, "HOME": str(home), "XDG_CACHE_HOME": str(home.parent / "cache")}
        env.pop("XDG_STATE_HOME", None)
        self.process = subprocess.Popen(
            [BIN / "kvrelay-decode", "--model", TINY, "--threads", "1", "--listen", listen, *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=env,
        )
        ready = re.search(r"grpc=(\S+)", self.process.stdout.readline())
        self.grpc = ready and ready[1]
        self.client = ready and kvrelay.Client(self.grpc, timeout=60)

    def names(self):
        return [info.name for info in self.client.list_sessions().sessions]

    def stop(self, number=signal.SIGINT):
        """Returns its exit code and its log."""
        if self.client:
            self.client.close()
            self.process.send_signal(number)
        log = self.process.communicate(timeout=60)[1]
        return self.process.returncode, log


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def start(home):
    with contextlib.ExitStack() as stack:

        def start(*flags, listen="127.0.0.1:0"):
            worker = Decode(home, flags, listen)
            stack.enter_context(worker.process)
            stack.callback(worker.process.kill)
            return worker

        yield start


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_session_is_still_there_after_a_restart_and_only_its_user_can_read_it(
    start, home, number
):
    worker = start()
    expected = next_tokens(edited(worker.client, "ada"))
    assert worker.stop(number)[0] == 0
    paths = list(home.rglob("*"))
    assert any(path.is_relative_to(home / ".local/state/kvrelay") for path in paths)
    for path in paths:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
    assert next_tokens(start().client.find_session("ada")) == expected


@pytest.mark.parametrize("differ_in", ["address", "weights", "other flags"])
def test_workers_on_one_machine_each_find_their_own_sessions_in_any_order(start, differ_in):
    addresses = [f"{new_host()}:7100" for _ in range(2)]

    def start_number(number):
        if differ_in == "address":
            return start("--http", "127.0.0.1:0", listen=addresses[number])
        flags = ("--weights", "int8") if differ_in == "weights" else ("--max-sessions", "9")
        return start(*flags * number)

    workers = [start_number(number) for number in (0, 1)]
    for number, worker in enumerate(workers):
        worker.client.create_session(f"of {number}")
    for worker in workers:
        worker.stop(signal.SIGKILL)
    assert [start_number(number).names() for number in (1, 0)] == [["of 1"], ["of 0"]]


@pytest.mark.parametrize("changes", ["address", "weights"])
def test_a_restart_with_another_address_or_model_says_where_the_sessions_are(start, home, changes):
    worker = start()
    session_id = worker.client.create_session("ada").id
    worker.stop()
    (folder,) = (home / ".local/state/kvrelay/sessions").iterdir()

    if changes == "address":
        worker = start("--http", "127.0.0.1:0", listen=f"{new_host()}:7100")
    else:
        worker = start("--weights", "int8")
    refused = command(worker.grpc, "generate", "--session", "ada", "--prompt", "Hi")
    assert refused.returncode == 1
    assert f"--state-dir {folder}" in refused.stderr
    with pytest.raises(kvrelay.FailedPreconditionError, match=re.escape(str(folder))):
        worker.client.session(session_id).info()
    assert worker.client.create_session("ada").id == worker.client.find_session("ada").id
    assert str(folder) in worker.stop()[1]
    assert start("--state-dir", folder).client.find_session("ada").id == session_id


def test_a_worker_without_sessions_leaves_nothing_behind(start, home):
    start("--weights", "int8").stop(signal.SIGKILL)
    worker = start()
    edited(worker.client).delete()
    assert worker.stop()[0] == 0
    assert list((home / ".local/state").iterdir()) == []


def test_off_writes_nothing_and_owns_up_to_the_loss(start, home):
    assert start("--state-dir", "off").stop()[0] == 0
    worker = start("--state-dir", "off")
    worker.client.create_session("ada")
    code, log = worker.stop()
    assert (code, "1 session is lost" in log) == (1, True)
    assert list(home.iterdir()) == []


def test_without_a_usable_home_the_worker_says_what_to_do(start, home):
    (home / ".local").write_text("not a folder")
    worker = start()
    assert worker.grpc is None
    code, log = worker.stop()
    assert code == 1
    assert "--state-dir off" in log
    assert str(home) in log
