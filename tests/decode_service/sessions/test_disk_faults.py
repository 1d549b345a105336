"""A state directory whose worker is killed, whose files are damaged, or whose disk fails."""

import contextlib
import os
import shutil
import signal

import pytest

import kvrelay
from harness.calls import GREEDY, command, ids
from harness.paths import DATA
from harness.processes import eventually, output_of
from harness.session_calls import edited, next_tokens
from harness.workers import pages

# While a file of the right name is in $FAULTS, these calls fail as they do on a bad disk.
FAULTY_DISK = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int has_fault(const char* name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("FAULTS"), name);
  return access(path, F_OK) == 0;
}

int fsync(int fd) {
  struct stat file;
  fstat(fd, &file);
  if (S_ISDIR(file.st_mode) && has_fault("folder")) return errno = EIO, -1;
  if (S_ISREG(file.st_mode) && has_fault("full")) return errno = ENOSPC, -1;
  return syscall(SYS_fsync, fd);
}
"""


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture(scope="module")
def faulty_disk(tmp_path_factory):
    library = tmp_path_factory.mktemp("disk") / "faulty.so"
    output_of("cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library, stdin=FAULTY_DISK)
    return library


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-min(1 << 15, path.stat().st_size // 8), os.SEEK_END)
        file.write(b"\x3c" * min(1 << 15, path.stat().st_size // 8))


DAMAGES = {
    "overwritten": overwrite,
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 8),
    "emptied": lambda path: os.truncate(path, 0),
}


def change_number(number, session):
    """Makes one of a series of changes. Every other one leaves KV that must be saved."""
    if number % 2:
        session.remove(1, 6)
    else:
        session.generate(ids(3, 10 + number), **GREEDY | {"max_tokens": 3})


def next_choices(session):
    with session.fork() as fork:
        return fork.generate([9], **GREEDY, logprobs=2).choices


@pytest.mark.sanitized
def test_every_acknowledged_change_survives_a_kill(fleet, state, pool):
    twin = fleet.client(fleet.decode()).create_session()
    worker = fleet.decode("--state-dir", state)
    session_id = fleet.client(worker).create_session().id
    num_acknowledged = num_applied = 0

    def change_until_killed(session):
        nonlocal num_acknowledged
        with contextlib.suppress(kvrelay.UnavailableError):
            while True:
                change_number(num_acknowledged, session)
                num_acknowledged += 1

    for life in range(6):
        with worker.client(retry_timeout=0) as client:
            changes = pool.submit(change_until_killed, client.session(session_id))
            eventually(lambda c=changes, n=num_applied + life: num_acknowledged > n or c.done())  # noqa: B023
            worker.stop()
            changes.result()
        assert num_acknowledged > num_applied + life

        with worker.start().client() as client:
            session = client.session(session_id)
            for number in range(num_applied, num_acknowledged):
                change_number(number, twin)
            # The change that was in flight may have been made too.
            if session.contents().token_ids != twin.contents().token_ids:
                change_number(num_acknowledged, twin)
                num_acknowledged += 1
            num_applied = num_acknowledged
            assert session.contents().token_ids == twin.contents().token_ids
            assert next_choices(session) == next_choices(twin)


@pytest.mark.parametrize("damage", [*DAMAGES, "removed", "swapped"])
def test_a_kv_file_that_changes_after_use_is_data_loss_for_its_session_alone(fleet, state, damage):
    worker = fleet.decode("--state-dir", state, *pages(32))
    client = fleet.client(worker, retry_timeout=0)
    session = edited(client, count=400)
    (path,) = state.glob("*.kv")
    good, expected = path.read_bytes(), next_tokens(session)
    other = client.create_session()
    other.append(ids(450, 300))
    other.remove(0, 5)
    assert session.info().residence == "disk"

    if damage == "swapped":
        shutil.copy(max(state.glob("*.kv"), key=lambda each: each.stat().st_size), path)
    else:
        DAMAGES.get(damage, os.remove)(path)
    for use in (lambda: session.generate(ids(3), **GREEDY), lambda: session.save(state / "x")):
        with pytest.raises(kvrelay.DataLossError, match=path.name):
            use()
    assert other.generate(ids(3), **GREEDY).token_ids
    assert path.name in worker.log()
    assert worker.metric("state_dir_errors_total", operation="read") == 2
    path.write_bytes(good)
    assert next_tokens(session) == expected


def test_a_peer_hears_that_a_kv_file_is_damaged(fleet, tmp_path):
    owner, other = fleet.peers(2, state=tmp_path)
    session = edited(fleet.client(owner))
    overwrite(next((tmp_path / owner.host).glob("*.kv")))
    with pytest.raises(kvrelay.DataLossError, match=owner.grpc):
        fleet.client(other).session(session.id).info()


def test_what_is_popped_leaves_the_kv_file_too(fleet, state):
    session = edited(fleet.client(fleet.decode("--state-dir", state)))
    (before,) = state.glob("*.kv")
    size = before.stat().st_size
    session.pop(150)
    (after,) = set(state.glob("*.kv")) - {before}
    assert after.stat().st_size < size / 3


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_record_keeps_its_name_and_says_so_until_it_is_deleted(fleet, state, damage):
    worker = fleet.decode("--state-dir", state)
    session = edited(fleet.client(worker), "ada")
    worker.stop()
    DAMAGES[damage](state / f"{session.id}.session")
    client = fleet.client(worker.start())

    with pytest.raises(kvrelay.DataLossError, match="record is damaged"):
        client.session(session.id).info()
    refused = command(worker.grpc, "generate", "--session", "ada", "--prompt", "Hi")
    assert (refused.returncode, "record is damaged" in refused.stderr) == (1, True)
    with pytest.raises(kvrelay.AlreadyExistsError, match="record is damaged"):
        client.create_session("ada")
    assert "record is damaged" in command(worker.grpc, "session", "list").stdout
    assert worker.metric("sessions", standing="unreadable") == 1
    assert command(worker.grpc, "session", "delete", "ada").returncode == 0
    assert client.create_session("ada").id != session.id


def test_a_damaged_record_without_a_label_keeps_its_name_too(fleet, state):
    shutil.copytree(DATA / "state/v1/state-dir", state)
    for path in state.glob("*.session"):
        DAMAGES["truncated"](path)
    client = fleet.client(fleet.decode("--state-dir", state))
    for name in ("plain", "windowed"):
        with pytest.raises(kvrelay.DataLossError, match=name):
            client.find_session(name).info()


def test_a_record_of_other_weights_says_so_and_is_left_whole(fleet, state, tmp_path):
    worker = fleet.decode("--state-dir", state)
    expected = next_tokens(edited(fleet.client(worker), "ada"))
    worker.stop()
    cache = {"XDG_CACHE_HOME": str(tmp_path)}
    other = fleet.decode("--state-dir", state, "--weights", "int8", env=cache)
    with pytest.raises(kvrelay.FailedPreconditionError, match=r"another model.*quantization"):
        fleet.client(other).find_session("ada").generate("Hi")
    other.stop(signal.SIGTERM)
    assert next_tokens(fleet.client(worker.start()).find_session("ada")) == expected


@pytest.mark.parametrize("is_on_peer", [False, True])
def test_a_name_means_the_readable_one_of_two_sessions(fleet, tmp_path, is_on_peer):
    asked, peer = fleet.peers(2, state=tmp_path)
    damaged = fleet.client(asked).create_session("ada")
    asked.stop()
    # While its files are away, the name can be given again.
    (tmp_path / asked.host).rename(tmp_path / "away")
    asked.start()
    readable = fleet.client(peer if is_on_peer else asked).create_session("ada")
    asked.stop()
    for path in (tmp_path / "away").glob(f"{damaged.id}.*"):
        shutil.copy(path, tmp_path / asked.host)
    os.truncate(tmp_path / asked.host / f"{damaged.id}.session", 0)
    asked.start()

    client = fleet.client(asked, retry_timeout=0)
    assert client.find_session("ada").id == readable.id
    assert fleet.client(peer).find_session("ada").id == readable.id
    with pytest.raises(kvrelay.AlreadyExistsError) as refusal:
        client.create_session("ada")
    assert "damaged" not in str(refusal.value)
    assert command(asked.grpc, "session", "delete", "ada").returncode == 0
    assert [info.id for info in client.list_sessions().sessions] == [damaged.id]
    peer.stop()
    with pytest.raises(kvrelay.UnavailableError, match=peer.grpc):
        client.find_session("ada")


def test_a_peer_hears_that_a_record_is_damaged(fleet, tmp_path):
    owner, other = fleet.peers(2, state=tmp_path)
    session = fleet.client(owner).create_session("ada")
    owner.stop()
    os.truncate(tmp_path / owner.host / f"{session.id}.session", 0)
    owner.start()
    with pytest.raises(kvrelay.DataLossError, match=f"record is damaged.*{owner.grpc}"):
        fleet.client(other).find_session("ada").info()


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("folder", kvrelay.FailedPreconditionError, "Input/output error"),
        ("full", kvrelay.ResourceExhaustedError, "No space left"),
    ],
)
def test_a_change_that_the_disk_refuses_is_not_made_and_shows(
    fleet, state, tmp_path, faulty_disk, fault, error, words
):
    env = {"LD_PRELOAD": str(faulty_disk), "FAULTS": str(tmp_path)}
    worker = fleet.decode("--state-dir", state, env=env)
    client = fleet.client(worker)
    plain, cut = client.create_session("plain"), edited(client, "cut")
    plain.append(ids(10))
    expected = next_tokens(cut)

    (tmp_path / fault).touch()
    changes = [lambda: plain.append([5]), lambda: cut.append([5]), cut.clear, cut.fork]
    changes += [lambda: client.create_session("new"), *([cut.delete] if fault == "folder" else [])]
    for change in changes:
        with pytest.raises(error, match=words):
            change()
    assert words in worker.log()
    assert worker.metric("state_dir_errors_total", operation="write") == len(changes)

    worker.stop()
    (tmp_path / fault).unlink()
    client = fleet.client(worker.start())
    listed = {info.name: info.tokens for info in client.list_sessions().sessions}
    assert listed == {"plain": 10, "cut": 190}
    assert next_tokens(client.find_session("cut")) == expected
