"""Starting, probes, overload and stopping."""

import contextlib
import http.client as http_client
import json
import os
import signal
import time

import pytest

import kvrelay
from harness.addresses import HTTP_PORT
from harness.calls import GREEDY, answer_of, http, ids, occupy
from harness.processes import eventually, run
from harness.proxies import ByteProxy
from harness.workers import pages


def connect(worker, timeout=60):
    return contextlib.closing(http_client.HTTPConnection(worker.host, HTTP_PORT, timeout=timeout))


def queue_up(pool, decode, client, **options):
    """A request that has got as far as the queue."""
    before = decode.metric("requests", state="waiting")
    future = pool.submit(client.generate, ids(5), **GREEDY, **options)
    eventually(lambda: decode.metric("requests", state="waiting") > before)
    return future


def test_threads_follow_the_cpus_that_the_process_may_use(fleet):
    decode = fleet.decode()
    decode.stop()
    place = decode.command.index("--threads")
    decode.command[place : place + 2] = []
    decode.command[:0] = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    assert fleet.client(decode.start()).model_info().num_threads == 1
    assert "limits: 1 CPUs" in decode.log()


def test_a_second_worker_on_one_port_exits(fleet):
    second = run(*fleet.prefill().command, "--http", "127.0.0.1:0", "--admin", "127.0.0.1:0")
    assert (second.returncode, "the port is taken" in second.stderr) == (1, True)


def test_an_http_connection_stays_open_for_its_idle_timeout(fleet):
    def is_reused(worker, gap):
        with connect(worker) as connection:
            try:
                for pause in (gap, 0):
                    connection.request("GET", "/v1/models")
                    connection.getresponse().read()
                    time.sleep(pause)
            except ConnectionError:
                return False
        return True

    assert is_reused(fleet.decode(), 5.5)
    assert not is_reused(fleet.decode("--http-idle-timeout", 0.2), 1.5)


def test_a_request_past_a_limit_costs_no_more_than_its_size(fleet):
    decode = fleet.decode()
    status, text = http(
        decode.url + "/v1/completions", {"prompt": ["a"] * 200, "stop": "x" * 5_000_000}
    )
    assert (status, "stop string" in text) == (400, True)
    assert decode.memory_bytes("VmHWM") < 200e6  # a copy for each prompt would be 1e9
    status, text = http(decode.url + "/v1/completions", {"model": "word " * 1_000_000})
    assert (status, len(text) < 3000) == (404, True)


def test_the_pages_of_idle_sessions_are_no_load(fleet):
    decode = fleet.decode("--gateway-metrics")
    fleet.client(decode).create_session().append(ids(160))
    eventually(lambda: decode.metric("kv_idle_session_pages") == 10)
    assert decode.metric("kv_pages", state="in_use") == 10
    assert "\nvllm:kv_cache_usage_perc 0\n" in http(decode.admin + "/metrics")[1]


@pytest.mark.sanitized
def test_a_full_queue_refuses_at_once_with_a_hint_and_stays_alive(fleet, pool):
    decode = fleet.decode("--max-batch", 1, "--max-requests", 3)
    client = fleet.client(decode)
    running = occupy(client)
    waiting = [queue_up(pool, decode, client) for _ in range(2)]
    with pytest.raises(kvrelay.ResourceExhaustedError, match="--max-requests") as refusal:
        client.generate(ids(5))
    assert refusal.value.retry_after >= 1
    with connect(decode) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "a"}))
        answer = connection.getresponse()
        assert (answer.status, int(answer.headers["Retry-After"]) >= 1) == (429, True)
    assert [decode.probe(path) for path in ("/live", "/health", "/ready")] == [200, 200, 503]
    running.close()
    assert all(each.result().choices for each in waiting)
    assert decode.probe("/ready") == 200


def test_an_urgent_request_displaces_the_least_urgent_and_passes_the_rest(fleet, pool):
    decode = fleet.decode("--max-batch", 1, "--max-requests", 3)
    client = fleet.client(decode)
    running = occupy(client)
    least, middling = (queue_up(pool, decode, client, priority=number) for number in (5, 2))
    body = {"prompt": "a", "priority": -1}
    assert http(decode.url + "/v1/completions", body)[0] == 200
    with pytest.raises(kvrelay.ResourceExhaustedError):
        least.result()
    assert not middling.done()
    running.close()
    assert middling.result().choices
    with pytest.raises(kvrelay.InvalidArgumentError, match="priority"):
        client.generate(ids(5), priority=-1001)


def test_a_request_that_would_queue_past_its_deadline_is_refused_on_arrival(fleet, pool):
    decode = fleet.decode("--max-batch", 1)
    client = fleet.client(decode)
    running = occupy(client)
    waiting = queue_up(pool, decode, client)
    time.sleep(2.2)
    hasty = fleet.client(decode, timeout=2)
    with pytest.raises(kvrelay.ResourceExhaustedError, match="past this one's deadline"):
        hasty.generate(ids(5))
    assert hasty.generate(ids(5), **GREEDY, priority=-1).choices
    running.close()
    assert waiting.result().choices


def test_no_request_waits_in_the_queue_for_longer_than_its_limit(fleet):
    client = fleet.client(fleet.decode("--max-batch", 1, "--max-queue-time", 0.5))
    with contextlib.closing(occupy(client)) as running:
        with pytest.raises(kvrelay.ResourceExhaustedError, match="--max-queue-time"):
            client.generate(ids(5))
        assert next(running).choices


def test_readers_that_have_stopped_hold_up_no_request_and_no_probe(fleet, alone, pool):
    decode = fleet.decode(*pages(256))
    link = fleet.enter_context(ByteProxy(decode))
    slow = fleet.client(link)
    slow.model_info()
    link.plan("hold")
    options = {"max_tokens": 200, "ignore_eos": True, "logprobs": 20, "seed": 1}
    stuck = [pool.submit(lambda: answer_of(slow.stream(ids(5), **options))) for _ in range(60)]
    eventually(lambda: decode.metric("requests_ended_total", outcome="ok") == 60)
    assert decode.is_idle()
    assert decode.probe("/live") == 200
    assert fleet.client(decode).generate(ids(9), **GREEDY).choices
    link.release()
    expected = answer_of(alone.generate(ids(5), **options))
    assert all(each.result() == expected for each in stuck)


def test_liveness_fails_while_the_engine_is_stuck_in_a_step(fleet, pool):
    decode = fleet.decode("--liveness-timeout", 0.1, "--prefill-chunk", 65536)
    assert decode.probe("/live") == 200
    body = {"prompt": [ids(2000, i) for i in range(24)], "max_tokens": 1}
    request = pool.submit(http, decode.url + "/v1/completions", body)
    eventually(lambda: "--liveness-timeout" in http(decode.admin + "/live")[1])
    assert request.result()[0] == 200
    eventually(lambda: decode.probe("/live") == 200)


@pytest.mark.sanitized
def test_interrupting_a_worker_ends_its_streams_with_an_error(fleet):
    decode = fleet.decode()
    stream = occupy(fleet.client(decode, retry_timeout=0), n=64)
    decode.send(signal.SIGINT)
    with pytest.raises(kvrelay.UnavailableError, match="shutting down"):
        list(stream)
    assert decode.process.wait() == 0


def test_after_sigterm_it_is_unready_but_serves_for_the_delay(fleet):
    decode = fleet.decode("--drain-delay", 20, "--drain-timeout", 30)
    decode.send(signal.SIGTERM)
    eventually(lambda: decode.probe("/health") == 503)
    assert (decode.probe("/ready"), decode.probe("/live")) == (503, 200)
    assert fleet.client(decode).generate(ids(5), **GREEDY).choices
    with connect(decode) as connection:
        connection.request("GET", "/v1/models")
        answer = connection.getresponse()
        assert (answer.status, answer.headers["Connection"]) == (200, "close")


def test_a_second_signal_cuts_a_drain_short_and_is_no_success(fleet):
    decode = fleet.decode("--drain-delay", 20)
    decode.send(signal.SIGTERM)
    eventually(lambda: decode.probe("/health") == 503)
    time.sleep(1.2)  # Signals within a second of the first count as the same request.
    assert decode.stop(signal.SIGTERM) == 1


@pytest.mark.sanitized
def test_sigterm_lets_a_transfer_and_a_stream_finish_and_refuses_new_calls(fleet, alone, pool):
    prefill = fleet.prefill("--prefill-chunk", 1)
    link = fleet.enter_context(ByteProxy(prefill))
    decode = fleet.decode(prefill=[link])
    link.plan("hold", 20_000)
    stream = pool.submit(list, fleet.client(decode).stream(ids(2000), **GREEDY))
    assert link.has_struck.wait(30)
    for worker in (prefill, decode):
        worker.send(signal.SIGTERM)
    eventually(lambda: http(decode.url + "/v1/models")[0] == 503)
    link.release()
    assert stream.result()[-1].usage.remote_tokens == 1999
    assert answer_of(stream.result()) == answer_of(alone.generate(ids(2000), **GREEDY))
    assert [worker.process.wait() for worker in (prefill, decode)] == [0, 0]


def test_an_idle_http_connection_is_closed_rather_than_left_to_be_refused(fleet):
    decode = fleet.decode()
    endless = occupy(fleet.client(decode))
    with connect(decode, timeout=10) as connection:
        connection.request("GET", "/v1/models")
        connection.getresponse().read()
        decode.send(signal.SIGTERM)
        assert connection.sock.recv(1) == b""
    assert decode.probe("/live") == 200
    endless.close()


@pytest.mark.sanitized
def test_calls_that_never_end_do_not_keep_it_or_their_sessions(fleet):
    decode, peer = fleet.peers(2, "--drain-timeout", 4)
    client = fleet.client(decode, retry_timeout=0)
    session = client.create_session()
    session.append(ids(20))
    idle = session.interact(ids(3), **GREEDY)
    list(idle)
    endless = occupy(client)
    assert decode.stop(signal.SIGTERM) == 0, decode.log()
    for finish in (idle.finish, lambda: list(endless)):
        with pytest.raises(kvrelay.UnavailableError, match="shutting down"):
            finish()
    assert fleet.client(peer).session(session.id).info().tokens == 20
