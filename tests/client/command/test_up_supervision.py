"""How `kvrelay up` starts, restarts and stops its workers. Shell scripts stand in for them."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from harness.paths import BIN
from harness.processes import Process, eventually, run

DECODE_READY = "kvrelay-decode ready grpc=127.0.0.1:21 http=127.0.0.1:22"

# Records its arguments and its process id, does what the test asks, and then stays.
STAND_IN = """#!/bin/sh
[ "$1" = --check ] && exit
echo "$*" >"$0.arguments"
echo $$ >"$0.pid"
{action}
exec sleep 600
"""


class StandIns:
    """A folder with a copy of `kvrelay`, which looks for its workers beside itself."""

    def __init__(self, folder):
        self.folder = folder
        self.command = [shutil.copy(BIN / "kvrelay", folder), "up", "--model", folder]
        self.write("prefill", "echo kvrelay-prefill ready grpc=127.0.0.1:11 http=127.0.0.1:12")
        self.write("decode", f"echo {DECODE_READY}")

    def write(self, role, action):
        self.file(role).write_text(STAND_IN.format(action=action))
        self.file(role).chmod(0o700)

    def file(self, role, suffix=""):
        return self.folder / f"kvrelay-{role}{suffix}"

    def arguments(self, role):
        return self.file(role, ".arguments").read_text()

    def kill(self, role):
        os.kill(int(self.file(role, ".pid").read_text()), signal.SIGKILL)

    def is_gone(self, role):
        stat = Path("/proc", self.file(role, ".pid").read_text().strip(), "stat")
        try:
            return ") Z" in stat.read_text()  # An orphan stays a zombie where nothing reaps it.
        except OSError:
            return True

    def are_gone(self):
        return self.is_gone("prefill") and self.is_gone("decode")


@pytest.fixture
def workers(tmp_path):
    yield StandIns(tmp_path)
    (tmp_path / "kvrelay").unlink()  # pytest keeps tmp_path, and the copy is large.


@pytest.fixture
def start_up(fleet, workers):
    """Starts `kvrelay up`, and waits for its ready line."""

    def start_up(*flags):
        up = fleet.enter_context(Process(*workers.command, *flags))
        up.await_output("\n")
        return up

    return start_up


def test_up_connects_decode_to_prefill_and_passes_the_flags_on(start_up, workers):
    up = start_up("--listen", "127.0.0.1:0", "--threads", 3, "--state-dir", "kept")
    assert up.stdout == DECODE_READY + "\n"
    model = f"--model {workers.folder}"
    assert workers.arguments("prefill") == (
        f"{model} --threads 3 --http 127.0.0.1:0 --listen 127.0.0.1:0\n"
    )
    assert workers.arguments("decode") == (
        f"{model} --listen 127.0.0.1:0 --prefill 127.0.0.1:11 --remote-prefill-min 0"
        " --state-dir kept --threads 3\n"
    )


def test_allow_anonymous_goes_to_the_decode_worker_alone(start_up, workers):
    start_up("--allow-anonymous")
    assert " --allow-anonymous" in workers.arguments("decode")
    assert "--allow-anonymous" not in workers.arguments("prefill")


def test_sigterm_stops_both_workers_first(start_up, workers):
    up = start_up()
    up.send(signal.SIGTERM)
    assert up.wait() == 0
    assert workers.are_gone()


def test_ctrl_c_is_no_failure_though_it_ends_the_workers_too(start_up, workers):
    up = start_up()
    up.send_to_group(signal.SIGINT)
    assert up.wait() == 0
    assert workers.are_gone()


def test_a_signal_during_start_up_stops_the_worker_that_is_loading(workers):
    workers.write("prefill", "kill -INT $PPID")
    assert run(*workers.command).returncode == 0
    assert not workers.file("decode", ".pid").exists()


def test_the_workers_do_not_survive_a_sigkill_to_up(start_up, workers):
    start_up().send(signal.SIGKILL)
    eventually(workers.are_gone)


def test_up_fails_and_stops_prefill_when_decode_dies(start_up, workers):
    up = start_up()
    workers.kill("decode")
    assert up.wait() == 1
    assert "kvrelay-decode was ended by signal 9" in up.stderr
    assert workers.is_gone("prefill")


def test_up_fails_when_prefill_cannot_start_the_first_time(workers):
    workers.write("prefill", "exit 3")
    up = run(*workers.command)
    assert up.returncode == 1
    assert "kvrelay-prefill exited with status 3" in up.stderr
    assert not workers.file("decode", ".pid").exists()


def test_up_fails_and_stops_prefill_when_decode_cannot_start(workers):
    workers.write("decode", "echo port in use >&2; exit 3")
    up = run(*workers.command)
    assert up.returncode == 1
    assert "port in use\nkvrelay: kvrelay-decode exited with status 3" in up.stderr
    assert workers.is_gone("prefill")


def test_up_waits_longer_each_time_to_restart_a_prefill_worker_that_keeps_failing(
    start_up, workers
):
    up = start_up()
    tries = workers.file("prefill", ".tries")
    tries.touch()
    workers.write("prefill", 'echo >>"$0.tries"; exit 3')
    workers.kill("prefill")
    eventually(lambda: tries.stat().st_size >= 2)
    assert not workers.is_gone("decode")
    up.send(signal.SIGTERM)
    assert up.wait() == 0
    assert "signal 9 (Killed); starting it again in 0 s" in up.stderr
    assert "status 3; starting it again in 1 s" in up.stderr


def test_up_starts_nothing_when_a_worker_or_the_model_is_missing(workers):
    assert "no folder or file" in run(*workers.command, "--model", workers.folder / "typo").stderr
    workers.file("decode").unlink()
    assert "beside kvrelay" in run(*workers.command).stderr
    assert not workers.file("prefill", ".pid").exists()
