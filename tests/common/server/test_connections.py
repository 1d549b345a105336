"""Ports: how many connections each takes, and when a worker finds that it cannot have one."""

import contextlib
import re
import resource
import socket

import pytest

import kvrelay
from harness.addresses import ADMIN_PORT, GRPC_PORT, HTTP_PORT
from harness.calls import GREEDY, http, ids
from harness.mock_hub import hub_environment
from harness.paths import BIN
from harness.processes import eventually, output_of, run
from harness.workers import Worker, run_worker, started

MAX_FILES = 240
PORTS = {"grpc": GRPC_PORT, "http": HTTP_PORT, "admin": ADMIN_PORT}
# The start of an HTTP/2 connection: its preface, and a SETTINGS frame that sets nothing.
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


def with_few_files(worker):
    worker.stop()
    worker.command[:0] = ["prlimit", f"--nofile={MAX_FILES}"]
    return worker.start()


@contextlib.contextmanager
def flood(worker, port, greeting=b""):
    """More connections than the worker may have files. Each has been answered, if it greets."""
    with contextlib.ExitStack() as stack:
        for _ in range(MAX_FILES + 20):
            connection = socket.create_connection((worker.host, PORTS[port]), timeout=10)
            stack.enter_context(connection)
            if greeting:
                with contextlib.suppress(ConnectionError):
                    connection.sendall(greeting)
                    connection.recv(4096)
        yield


def assert_serves(fleet, decode):
    assert fleet.client(decode, timeout=20).generate(ids(5), **GREEDY).choices
    assert http(decode.url + "/v1/completions", {"prompt": "a"})[0] == 200
    assert [decode.probe(path) for path in ("/live", "/health", "/ready")] == [200, 200, 200]


def test_connections_that_send_nothing_keep_nobody_out(fleet, tmp_path):
    decode = with_few_files(fleet.decode("--state-dir", tmp_path))
    with flood(decode, "grpc"), flood(decode, "http"), flood(decode, "admin"):
        assert_serves(fleet, decode)
        assert fleet.client(decode).create_session().append(ids(20))  # which opens files
    assert_serves(fleet, decode)


def test_unused_http_connections_make_room_for_new_ones(fleet):
    decode = with_few_files(fleet.decode())
    with flood(decode, "http", b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n"):
        assert_serves(fleet, decode)


@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_a_full_grpc_port_fails_readiness_and_recovers(fleet, role):
    worker = with_few_files(fleet.worker(role))
    with flood(worker, "grpc", HTTP2_GREETING):
        assert worker.num_descriptors() < MAX_FILES / 2
        status, text = http(worker.url + "/ready")
        assert (status, "ulimit -n" in text) == (503, True)
        assert worker.probe("/live") == 200
    eventually(lambda: worker.probe("/ready") == 200)
    assert "ulimit -n" in worker.log()
    client = fleet.client(worker if role == "decode" else fleet.decode(prefill=[worker]))
    assert not client.generate(ids(30), **GREEDY).usage.fallback


def test_a_request_that_awaits_its_answer_is_not_closed_to_make_room(fleet, pool):
    prefill = fleet.prefill()
    decode = with_few_files(fleet.decode("--stall-timeout", 60, prefill=[prefill]))
    with prefill.frozen():
        answer = pool.submit(http, decode.url + "/v1/completions", {"prompt": ids(30)})
        eventually(lambda: decode.metric("requests") == 1)
        with flood(decode, "http", b"GET /live HTTP/1.1\r\n\r\n"):
            assert not answer.done()
    assert answer.result()[0] == 200


def test_a_worker_that_ran_out_of_descriptors_accepts_again(fleet):
    decode = fleet.decode()
    limits = resource.prlimit(decode.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(decode.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    with socket.create_connection((decode.host, GRPC_PORT), timeout=0.5) as waiting:
        waiting.sendall(HTTP2_GREETING)
        with pytest.raises(TimeoutError):
            waiting.recv(1)
        resource.prlimit(decode.process.pid, resource.RLIMIT_NOFILE, limits)
        waiting.settimeout(10)
        assert waiting.recv(1)
    assert_serves(fleet, decode)


@pytest.mark.parametrize("host", ["localhost", "0.0.0.0"])
def test_a_name_or_a_wildcard_is_served_at_its_addresses(host):
    with started("decode", "--listen", f"{host}:0", "--allow-anonymous") as decode:
        assert decode.grpc.startswith(f"{host}:")
        with kvrelay.Client(decode.grpc.replace(host, "127.0.0.1"), timeout=30) as client:
            assert client.model_info()


@pytest.mark.parametrize("role", ["decode", "prefill"])
@pytest.mark.parametrize("flag", ["--listen", "--http", "--admin"])
def test_a_port_in_use_is_refused_before_the_model_is_looked_for(role, flag, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        taken = f"127.0.0.1:{holder.getsockname()[1]}"
        flags = ["--state-dir", "off"] if role == "decode" else []
        result = run_worker(
            role, "--http", "127.0.0.1:0", flag, taken, *flags, model=tmp_path / "absent"
        )
    assert result.returncode == 1
    assert f"cannot listen on {taken}: the port is taken; change {flag}" in result.stderr


def test_a_worker_that_is_still_fetching_its_model_holds_its_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(30)
        env = hub_environment(hub.getsockname()[1], tmp_path)
        with Worker("prefill", model="org/name", env=env) as first:
            first.launch()
            with hub.accept()[0]:
                second = run(
                    *first.command, "--http", "127.0.0.1:0", "--admin", "127.0.0.1:0", env=env
                )
                first.stop()
    assert (second.returncode, "the port is taken" in second.stderr) == (1, True)


def test_an_unused_http_connection_outlasts_a_proxys_hour_by_default():
    usage = output_of(BIN / "kvrelay-decode", "--help")
    assert int(re.search(r"--http-idle-timeout.*?default\s+(\d+)", usage, re.DOTALL)[1]) > 3600
