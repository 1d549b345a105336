"""Making sessions among peers, and keeping all of them through a drain."""

import itertools
import os
import re
import signal
import threading

import pytest

import kvrelay
from harness.addresses import GRPC_PORT, new_address, new_host
from harness.calls import GREEDY, ids
from harness.paths import TINY
from harness.processes import eventually
from harness.proxies import MessageProxy
from harness.session_calls import edited, import_requests, next_tokens, session_call
from kvrelay._proto import message_class


@pytest.mark.sanitized
def test_a_drain_gives_a_peer_more_than_its_limits_would_let_a_client_make(fleet, alone):
    leaving, staying = fleet.peers(2, "--max-sessions", 100, "--session-memory", "200KiB")
    contents = {}
    for worker in (leaving, staying):
        client = fleet.client(worker)
        for number in range(59):
            session = client.create_session(f"{worker.host} {number}")
            session.append(ids(3, number))
            contents[session.id] = ids(3, number)
        cut = edited(client, f"{worker.host} cut")  # 143 KiB
    assert leaving.stop(signal.SIGTERM) == 0, leaving.log()

    assert staying.metric("sessions", standing="owned") == staying.metric("sessions") == 120
    assert {each: client.session(each).contents().token_ids for each in contents} == contents
    with pytest.raises(kvrelay.ResourceExhaustedError, match="--max-sessions"):
        client.create_session()
    cut.delete()
    moved = client.find_session(f"{leaving.host} cut")
    with edited(alone) as expected:
        assert moved.generate(ids(3), **GREEDY).token_ids == next_tokens(expected)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_drain_moves_many_sessions_in_few_calls(fleet, tmp_path, on_disk):
    state = tmp_path if on_disk else None
    leaving, staying = fleet.peers(2, "--log-level", "debug", state=state)
    client = fleet.client(leaving)
    made = {client.create_session().id for _ in range(200)}
    assert leaving.stop(signal.SIGTERM) == 0, leaving.log()
    assert {info.id for info in fleet.client(staying).list_sessions().sessions} == made
    assert staying.metric("sessions", standing="owned") == 200
    assert staying.log().count("took session") < 50  # each of these was a takeover of its own


def behind_a_link(fleet, *flags):
    """A worker with 40 sessions, its link to a peer, and that peer.

    The peer cannot ask the worker which sessions it has fenced, so the only sessions that become
    active there are those that move in bulk and are then activated.
    """
    staying = fleet.decode("--peers", new_address())
    link = fleet.enter_context(MessageProxy(staying.grpc))
    leaving = fleet.decode("--peers", link.grpc, *flags)
    client = fleet.client(leaving)
    for _ in range(40):
        client.create_session()
    return leaving, link, staying


def test_sessions_that_cannot_move_with_their_kv_move_without_it_however_long_the_drain(fleet):
    leaving, _, staying = behind_a_link(fleet, "--drain-timeout", 600)
    assert leaving.stop(signal.SIGTERM) == 0, leaving.log()
    assert staying.metric("sessions", standing="owned") == 40


def test_a_drain_asks_again_for_an_activation_that_failed(fleet):
    leaving, link, staying = behind_a_link(fleet, "--drain-timeout", 8)
    tries = itertools.count()
    link.passes = lambda method, *_: method != "ActivateSessions" or next(tries) >= 2
    assert leaving.stop(signal.SIGTERM) == 0, leaving.log()
    assert staying.metric("sessions", standing="owned") == 40
    assert "taken over 40 sessions" in leaving.log()


def test_a_drain_reports_sessions_that_were_not_activated_and_does_not_count_them(fleet):
    leaving, link, staying = behind_a_link(fleet, "--drain-timeout", 2)
    link.passes = lambda method, *_: method != "ActivateSessions"
    leaving.stop(signal.SIGTERM)
    assert staying.metric("sessions", standing="owned") == 0
    warning = r"(\d+) sessions (?:are in a takeover that did not finish|found no new owner)"
    assert sum(map(int, re.findall(warning, leaving.log()))) == 40
    assert "taken over" not in leaving.log()


def test_a_drain_leaves_the_sessions_that_are_too_long_for_the_peer(fleet):
    host = new_host()
    staying = fleet.decode("--peers", f"{host}:{GRPC_PORT}", "--max-context", 32)
    leaving = fleet.decode("--peers", staying.grpc, host=host)
    client = fleet.client(leaving)
    client.create_session().append(ids(40))  # the oldest, so that it is offered in bulk
    for _ in range(40):
        client.create_session()
    assert leaving.stop(signal.SIGTERM) == 0, leaving.log()
    assert staying.metric("sessions") == 40
    assert "1 sessions found no new owner" in leaving.log()


def test_a_drain_that_loses_a_session_does_not_exit_with_0(fleet):
    leaving, gone = fleet.peers(2, "--drain-timeout", 1.5)
    gone.stop()
    fleet.client(leaving).create_session()
    assert leaving.stop(signal.SIGTERM) == 1
    assert "1 session is lost" in leaving.log()


@pytest.mark.sanitized
@pytest.mark.parametrize("method", ["CreateSession", "ForkSession", "ImportSessions"])
@pytest.mark.parametrize("name", ["", "ada"])
def test_every_try_of_a_call_gets_the_one_session(fleet, tmp_path, pool, method, name):
    workers = fleet.peers(2, state=tmp_path)
    parent = edited(fleet.client(workers[0]))
    if method == "ImportSessions":
        requests = import_requests(workers[0].grpc, parent, names=[name])
    else:
        fields = {"session_id": parent.id} if method == "ForkSession" else {}
        request = message_class(f"{method}Request")(name=name, **fields)

    def attempt(worker, key="first"):
        metadata = [("idempotency-key", key)]
        if method == "ImportSessions":
            with session_call(worker.grpc, method, "stream_unary") as call:
                return call(iter(requests), metadata=metadata).sessions[0].id
        with session_call(worker.grpc, method) as call:
            return call(request, metadata=metadata).session.id

    made = set(pool.map(attempt, workers * 2))
    fleet.client(workers[0]).session(next(iter(made))).append([5])
    workers[0].stop()
    workers[0].start()
    made |= {attempt(worker) for worker in workers[::-1]}
    assert len(made) == 1
    assert len(fleet.client(workers[0]).list_sessions().sessions) == 2
    assert name or attempt(workers[0], "second") not in made


@pytest.mark.sanitized
def test_a_name_that_is_created_on_several_workers_at_once_is_given_once(fleet, tmp_path, pool):
    clients = [fleet.client(worker) for worker in fleet.peers(3, state=tmp_path)]
    together = threading.Barrier(len(clients))

    def create(client, name):
        together.wait(30)
        try:
            return bool(client.create_session(name))
        except kvrelay.AlreadyExistsError:
            return False

    for number in range(15):
        assert sum(pool.map(create, clients, [str(number)] * 3)) == 1
    assert len(clients[0].list_sessions().sessions) == 15


@pytest.mark.parametrize("storage", ["default", "off"])
def test_names_can_be_given_while_a_peer_loads_its_model(fleet, tmp_path, pool, storage):
    serving, loading = fleet.peers(2)
    loading.stop()
    if storage == "default":
        place = loading.command.index("--state-dir")
        del loading.command[place : place + 2]
        kept = fleet.client(loading.start()).create_session("ada")
        loading.stop()
    # The worker cannot get past this tokenizer until someone writes it.
    for file in TINY.iterdir():
        if file.name != "tokenizer.json":
            (tmp_path / file.name).symlink_to(file)
    os.mkfifo(tmp_path / "tokenizer.json")
    loading.command[loading.command.index(TINY)] = tmp_path
    starting = pool.submit(loading.start)

    with (tmp_path / "tokenizer.json").open("wb") as tokenizer:
        client = fleet.client(serving, retry_timeout=0)
        made = client.create_session("new")
        with pytest.raises(kvrelay.NotFoundError):
            client.session("0" * 32).info()
        if storage == "default":
            for call in (lambda: client.create_session("ada"), client.session(kept.id).info):
                with pytest.raises(kvrelay.UnavailableError, match="still loading"):
                    call()
        tokenizer.write((TINY / "tokenizer.json").read_bytes())
    starting.result(60)
    assert eventually(lambda: fleet.client(loading).find_session("new")).id == made.id
