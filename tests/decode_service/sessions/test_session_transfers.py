"""Imports and exports that are large or slow, or would destroy something."""

import itertools
import threading
import time

import grpc
import pytest

import kvrelay
from harness.calls import GREEDY, command, ids
from harness.proxies import ByteProxy
from harness.session_calls import import_requests, next_tokens, session_call
from harness.workers import pages
from kvrelay._proto import message_class

STORAGE = [pytest.param((), id="disk"), pytest.param(("--state-dir", "off"), id="memory")]


def filled(client, count, first=10):
    session = client.create_session()
    session.append(ids(count, first))
    return session


@pytest.mark.sanitized
@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("dense", [False, True])
def test_an_export_that_is_larger_than_the_pool_can_be_imported(fleet, path, storage, dense):
    client = fleet.client(fleet.decode(*pages(20), *storage))
    sessions = [filled(client, 150 + number, first=number) for number in range(5)]
    client.export_sessions(sessions, path, dense=dense)
    for original, copy in zip(sessions, client.import_sessions(path), strict=True):
        assert copy.contents() == original.contents()
        assert next_tokens(copy) == next_tokens(original)


def test_an_import_replaces_a_conversation_only_when_told_to(client, target, path):
    filled(client, 30).save(path)
    session = client.create_session("ada")
    assert session.load(path).tokens == 30  # it was empty
    session.append([5])
    with pytest.raises(kvrelay.FailedPreconditionError, match="31 tokens"):
        session.load(path)
    refused = command(target, "session", "import", "ada", path)
    assert (refused.returncode, "--replace" in refused.stderr) == (1, True)
    assert session.info().tokens == 31
    assert command(target, "session", "import", "ada", path, "--replace").returncode == 0
    session.append([5, 6])
    assert session.load(path, replace=True).tokens == 30


@pytest.mark.sanitized
def test_a_turn_that_comes_during_an_import_is_served_and_not_replaced(client, target, session):
    requests = import_requests(target, filled(client, 30), session_id=session.id)

    def with_a_turn():
        yield from requests[:-1]
        time.sleep(0.2)
        session.append([5])
        yield requests[-1]

    with (
        session_call(target, "ImportSessions", "stream_unary") as call,
        pytest.raises(grpc.RpcError, match="--replace"),
    ):
        call(with_a_turn())
    assert session.contents().token_ids == [5]


@pytest.mark.parametrize("storage", STORAGE)
def test_a_slow_import_holds_no_pages(fleet, storage):
    worker = fleet.decode(*pages(20), "--stall-timeout", 60, *storage)
    client = fleet.client(worker, timeout=20)
    original = filled(client, 300)
    requests = import_requests(worker.grpc, original)
    may_finish = threading.Event()

    def slowly():
        yield from requests[:-1]
        may_finish.wait(60)
        yield requests[-1]

    with session_call(worker.grpc, "ImportSessions", "stream_unary") as call:
        importing = call.future(slowly())
        try:
            time.sleep(0.2)
            assert client.generate(ids(300, 77), **GREEDY).token_ids
        finally:
            may_finish.set()
        copy = client.session(importing.result().sessions[0].id)
    assert next_tokens(copy) == next_tokens(original)


def test_a_slow_export_holds_no_pages(fleet, path, pool):
    worker = fleet.decode(*pages(66), "--stall-timeout", 60)
    client = fleet.client(worker, timeout=20)
    session_id = filled(client, 1000).id
    link = fleet.enter_context(ByteProxy(worker))
    link.plan("hold", after_bytes=20_000)
    # Many sequences, so that the export is still under way when every buffer on its path is full.
    slow = fleet.client(link)
    sessions = [slow.session(session_id)] * 12
    exporting = pool.submit(slow.export_sessions, sessions, path, dense=True, dtype="f32")
    assert link.has_struck.wait(30)
    time.sleep(0.3)
    assert client.generate(ids(1000, 77), **GREEDY).token_ids
    assert not exporting.done()
    link.release()
    exporting.result()


def test_an_export_keeps_the_lead_that_buffers_give_it_while_its_reader_pauses(fleet):
    worker = fleet.decode("--stall-timeout", 0.3)
    session = filled(fleet.client(worker), 64)
    request = message_class("ExportSessionsRequest")(session_ids=[session.id] * 200, dense=True)
    # With a fixed flow-control window, the worker's writes block soon after the reader pauses.
    options = [("grpc.http2.bdp_probe", 0)]
    with session_call(worker.grpc, "ExportSessions", "unary_stream", options) as call:
        stream = call(request)
        chunks = [message.chunk.payload for message in itertools.islice(stream, 200)]
        # These 3 MiB are worth 48 s at 64 KiB a second. Without that lead, a write could wait only
        # for the stall timeout and for two chunks of 16 KiB, which is 0.8 s.
        assert max(map(len, chunks)) == 16 << 10
        time.sleep(2)
        chunks += [message.chunk.payload for message in stream]
    assert sum(map(len, chunks)) == 200 * 3 * (16 << 10)


@pytest.mark.parametrize(("num_tokens", "is_cut_off"), [(1000, False), (200, True)])
def test_an_import_needs_64_kib_a_second_however_large_its_chunks(fleet, num_tokens, is_cut_off):
    worker = fleet.decode("--stall-timeout", 0.3)
    opening, *chunks = import_requests(worker.grpc, filled(fleet.client(worker), num_tokens))

    def slowly():  # a chunk has 256 bytes for each token: 167 or 33 KiB a second
        yield opening
        time.sleep(1.5)
        yield from chunks

    with session_call(worker.grpc, "ImportSessions", "stream_unary") as call:
        importing = call.future(slowly())
        expected = grpc.StatusCode.DEADLINE_EXCEEDED if is_cut_off else grpc.StatusCode.OK
        assert importing.code() == expected


def test_the_command_finds_a_session_whose_name_looks_like_an_id(client, target):
    name, other = "0123456789abcdef" * 2, "f" * 32
    session = client.create_session(name)
    assert command(target, "session", "append", name, "--token-ids", "5,6").returncode == 0
    assert command(target, "session", "fork", name, other).returncode == 0
    assert (session.info().tokens, client.find_session(other).info().tokens) == (2, 2)
    assert command(target, "session", "delete", name, other).returncode == 0
    refused = command(target, "session", "append", name, "--token-ids", "5")
    assert "kvrelay session create" in refused.stderr
    assert client.list_sessions().sessions == []


def test_transfers_through_a_balancer_reach_the_worker_of_the_other_calls(fleet, path):
    workers = [fleet.decode(), fleet.decode()]

    def balancer():
        return fleet.enter_context(ByteProxy(*workers))

    client = fleet.client(balancer())
    session = client.create_session("ada")
    session.append(ids(40))
    for _ in range(3):
        session.save(path)
    for _ in range(2):
        assert client.import_sessions(path)[0].contents().token_ids == ids(40)
    assert command(balancer().grpc, "session", "export", "ada", path).stderr == ""
    assert command(balancer().grpc, "session", "import", "copy", path).stderr == ""
    assert client.find_session("copy").contents().token_ids == ids(40)
