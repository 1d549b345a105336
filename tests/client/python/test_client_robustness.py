"""The clients on slow links, under service managers, and in repeated load tests."""

import contextlib
import itertools
import json
import os
import signal
import socket
import threading
from pathlib import Path

import pytest

from harness.addresses import GRPC_PORT, new_host
from harness.calls import command, ids, occupy
from harness.paths import BIN
from harness.processes import TIMEOUT_SECONDS, eventually, output_of

# Only a connection that carries a file gets this far.
FILE_BYTES = 100_000


class Balancer:
    """Gives each connection to the next of `workers`, and notes which connections carry a file.

    While `may_flow` is clear, those connections stall, as they would on a very slow link.
    """

    def __init__(self, workers):
        self._workers = iter(workers)
        self._listener = socket.create_server((new_host(), GRPC_PORT))
        self.grpc = f"{self._listener.getsockname()[0]}:{GRPC_PORT}"
        self.file_connections = set()  # The first connection has the number 0.
        self.may_flow = threading.Event()
        self.may_flow.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.may_flow.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            for number, worker in enumerate(self._workers):
                near, _ = self._listener.accept()
                threading.Thread(
                    target=self._serve, args=[number, near, worker], daemon=True
                ).start()

    def _serve(self, number, near, worker):
        with near, socket.create_connection((worker.host, GRPC_PORT)) as far:
            back = threading.Thread(target=self._pump, args=[number, far, near], daemon=True)
            back.start()
            self._pump(number, near, far)
            back.join()

    def _pump(self, number, source, sink):
        num_bytes = 0
        with contextlib.suppress(OSError):
            while block := source.recv(1 << 16):
                num_bytes += len(block)
                if num_bytes > FILE_BYTES:
                    self.file_connections.add(number)
                    self.may_flow.wait()
                sink.sendall(block)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def workers(fleet, path):
    """Three workers that are not peers. The first has a session "ada", saved in `path` too."""
    workers = [fleet.decode() for _ in range(3)]
    session = fleet.client(workers[0]).create_session("ada")
    session.append(ids(400))
    session.save(path)
    assert path.stat().st_size > 2 * FILE_BYTES
    return workers


@pytest.mark.parametrize("direction", ["import", "export"])
def test_a_stalled_transfer_holds_up_no_other_call(fleet, workers, path, pool, direction):
    balancer = fleet.enter_context(Balancer(itertools.cycle(workers)))
    client = fleet.client(balancer, retry_timeout=0)
    session = client.find_session("ada")
    exported = path.with_name("exported")
    with client.interact("Hi", max_tokens=4) as interaction:
        next(iter(interaction))
        balancer.may_flow.clear()
        if direction == "import":
            transfer = pool.submit(client.import_sessions, path, ["copy"])
        else:
            transfer = pool.submit(session.save, exported)
        eventually(lambda: balancer.file_connections)
        assert 0 not in balancer.file_connections
        assert client.tokenize("a")
        assert interaction.finish().token_ids
    assert not transfer.done()
    balancer.may_flow.set()
    transfer.result(TIMEOUT_SECONDS)
    if direction == "import":
        assert fleet.client(workers[0]).find_session("copy").contents().token_ids == ids(400)
    else:
        assert exported.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("verb", ["import", "export"])
def test_the_command_moves_a_file_on_a_second_connection_to_its_worker(fleet, workers, path, verb):
    balancer = fleet.enter_context(Balancer(itertools.cycle(workers)))
    name = "copy" if verb == "import" else "ada"
    assert command(balancer.grpc, "session", verb, name, path).stderr == ""
    assert balancer.file_connections == {3}
    assert fleet.client(workers[0]).find_session(name).info().tokens == 400


def test_a_transfer_shares_the_connection_if_no_other_reaches_its_worker(fleet, workers, path):
    def balancer():
        return fleet.enter_context(Balancer([workers[0], *[workers[1]] * 1000]))

    fleet.client(balancer()).import_sessions(path, ["by python"])
    assert command(balancer().grpc, "session", "import", "by command", path).stderr == ""
    names = {session.name for session in fleet.client(workers[0]).list_sessions().sessions}
    assert names == {"ada", "by python", "by command"}


def test_a_signal_to_every_process_of_up_lets_the_decode_worker_drain(fleet):
    up = fleet.worker("up")
    own = up.process.pid
    children = Path(f"/proc/{own}/task/{own}/children").read_text().split()
    stream = occupy(fleet.client(up, retry_timeout=0))
    # Frozen, `up` gets its SIGTERM last, so the workers are draining when it passes the stop on.
    with up.frozen():
        up.send(signal.SIGTERM)
        for child in children:
            os.kill(int(child), signal.SIGTERM)
        eventually(lambda: up.probe("/health") == 503)
    for _ in range(200):
        next(stream)
    stream.close()
    assert up.process.wait() == 0, up.log()


@pytest.mark.parametrize("role", ["decode", "up"])
def test_a_signal_that_arrives_twice_is_one_request(fleet, role):
    worker = fleet.worker(role, *(["--drain-delay", 2] if role == "decode" else []))
    worker.send(signal.SIGTERM)
    # Two pending signals of one kind would be merged, so the first must have been taken.
    status = Path(f"/proc/{worker.process.pid}/status")
    eventually(lambda: "ShdPnd:\t0000000000004000" not in status.read_text(), period=0)
    assert worker.stop(signal.SIGTERM) == 0, worker.log()


def test_a_load_test_finds_its_own_prompts_in_the_cache_only_with_a_seed(fleet, tmp_path):
    worker = fleet.decode()
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(json.dumps({"prompt": "cats and dogs and " * 20, "max_tokens": 4}))

    def num_cached_tokens(*flags):
        load = [BIN / "kvrelay-load", "--target", worker.grpc, "--prompts", prompts]
        report = output_of(*load, "--concurrency", 1, "--json", "-", *flags)
        (tmp_path / "report.json").write_text(report)
        return json.loads(report)["series"][0]["runs"][0]["summary"]["cached_tokens"]

    assert [num_cached_tokens() for _ in range(2)] == [0, 0]
    # --verify must send the very words of its reference.
    assert num_cached_tokens("--verify", tmp_path / "report.json") > 0
    assert [num_cached_tokens("--seed", 0) > 0 for _ in range(2)] == [False, True]
