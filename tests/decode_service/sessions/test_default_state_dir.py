"""Where a worker that was given no --state-dir keeps its sessions."""

import re
import signal
import stat

import pytest

import kvrelay
from harness.addresses import new_address, new_host
from harness.calls import command
from harness.session_calls import edited, next_tokens
from harness.workers import run_worker


def names_on(worker):
    with worker.client() as client:
        return [info.name for info in client.list_sessions().sessions]


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def env(home):
    return {"HOME": home, "XDG_CACHE_HOME": home.parent / "cache", "XDG_STATE_HOME": None}


@pytest.fixture
def start(fleet, env):
    """Starts a decode worker that has `home` as its home folder."""

    # The command line helps a worker to find its folder, so it must not vary between starts.
    host, any_port = new_host(), "127.0.0.1:0"

    def start(*flags, listen=any_port):
        ports = ("--listen", listen, "--http", any_port, "--admin", any_port)
        return fleet.decode(*ports, *flags, host=host, env=env)

    return start


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_session_is_still_there_after_a_restart_and_only_its_user_can_read_it(
    fleet, start, home, number
):
    worker = start()
    expected = next_tokens(edited(fleet.client(worker), "ada"))
    assert worker.stop(number) == 0
    paths = list(home.rglob("*"))
    assert any(path.is_relative_to(home / ".local/state/kvrelay") for path in paths)
    for path in paths:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
    assert next_tokens(fleet.client(start()).find_session("ada")) == expected


@pytest.mark.parametrize("differ_in", ["address", "weights", "other flags"])
def test_workers_on_one_machine_each_find_their_own_sessions_in_any_order(fleet, start, differ_in):
    addresses = [new_address() for _ in range(2)]

    def start_number(number):
        if differ_in == "address":
            return start(listen=addresses[number])
        flags = ("--weights", "int8") if differ_in == "weights" else ("--max-sessions", "9")
        return start(*flags * number)

    workers = [start_number(number) for number in (0, 1)]
    for number, worker in enumerate(workers):
        fleet.client(worker).create_session(f"of {number}")
    for worker in workers:
        worker.stop(signal.SIGKILL)
    assert [names_on(start_number(number)) for number in (1, 0)] == [["of 1"], ["of 0"]]


@pytest.mark.parametrize("changes", ["address", "weights"])
def test_a_restart_with_another_address_or_model_says_where_the_sessions_are(
    fleet, start, home, changes
):
    worker = start()
    session_id = fleet.client(worker).create_session("ada").id
    worker.stop(signal.SIGINT)
    (folder,) = (home / ".local/state/kvrelay/sessions").iterdir()

    worker = start(listen=new_address()) if changes == "address" else start("--weights", "int8")
    refused = command(worker.grpc, "generate", "--session", "ada", "--prompt", "Hi")
    assert refused.returncode == 1
    assert f"--state-dir {folder}" in refused.stderr
    with pytest.raises(kvrelay.FailedPreconditionError, match=re.escape(str(folder))):
        fleet.client(worker).session(session_id).info()
    assert (
        fleet.client(worker).create_session("ada").id == fleet.client(worker).find_session("ada").id
    )
    worker.stop(signal.SIGINT)
    assert str(folder) in worker.log()
    assert fleet.client(start("--state-dir", folder)).find_session("ada").id == session_id


def test_a_worker_without_sessions_leaves_nothing_behind(fleet, start, home):
    start("--weights", "int8").stop(signal.SIGKILL)
    worker = start()
    edited(fleet.client(worker)).delete()
    assert worker.stop(signal.SIGINT) == 0
    assert list((home / ".local/state").iterdir()) == []


def test_off_writes_nothing_and_owns_up_to_the_loss(fleet, start, home):
    assert start("--state-dir", "off").stop(signal.SIGINT) == 0
    worker = start("--state-dir", "off")
    fleet.client(worker).create_session("ada")
    assert worker.stop(signal.SIGINT) == 1
    assert "1 session is lost" in worker.log()
    assert list(home.iterdir()) == []


def test_without_a_usable_home_the_worker_says_what_to_do(env, home):
    (home / ".local").write_text("not a folder")
    result = run_worker("decode", env=env)
    assert (result.returncode, result.stdout) == (1, "")
    assert "--state-dir off" in result.stderr
    assert str(home) in result.stderr
