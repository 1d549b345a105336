"""Sessions that move between decode workers."""

import contextlib
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvrelay
from harness.addresses import GRPC_PORT, new_host
from harness.calls import GREEDY, answer_of, command, ids, user
from harness.processes import eventually
from harness.proxies import MessageProxy
from harness.workers import pages, with_tokenizer
from kvrelay._proto import message_class


def edited_with_sinks(client):
    """A session whose tokens do not determine its KV, and which has sinks."""
    session = client.create_session()
    session.append(ids(200), window=kvrelay.Window(1, 4))
    session.remove(20, 30)
    return session


def next_turn(session):
    return answer_of(session.generate(ids(3), **GREEDY, logprobs=0, window=kvrelay.Window(1, 4)))


def count(workers, state):
    """How many sessions each worker has in that state of ownership."""
    return [worker.metric("sessions", standing=state) for worker in workers]


@pytest.mark.sanitized
def test_a_session_moves_with_its_pages_to_whichever_worker_is_asked(fleet, alone):
    workers = fleet.peers(3)
    clients = [fleet.client(worker) for worker in workers]
    session_id = clients[0].create_session("ada").id
    with alone.create_session() as expected:
        for turn, client in enumerate(clients * 2):
            session = client.find_session("ada")
            reply, undisturbed = (
                each.generate(user(f"Go {turn}"), **GREEDY) for each in (session, expected)
            )
            assert answer_of(reply) == answer_of(undisturbed)
            assert reply.usage.cached_tokens >= undisturbed.usage.cached_tokens - 16
            assert (session.id, session.info().epoch) == (session_id, turn)
            assert count(workers, "owned") == [worker is workers[turn % 3] for worker in workers]
        assert session.contents() == expected.contents()
    eventually(lambda: workers[0].is_idle() and workers[1].is_idle())


@pytest.mark.sanitized
def test_edited_kv_moves_bit_for_bit_into_other_pages(fleet, alone, tmp_path):
    hosts = [new_host(), new_host()]
    peers = ("--peers", ",".join(f"{host}:{GRPC_PORT}" for host in hosts))
    first, second = (
        fleet.decode(*peers, host=hosts[0]),
        fleet.decode(*peers, "--page-size", 7, host=hosts[1]),
    )
    session = edited_with_sinks(fleet.client(first))
    moved = fleet.client(second).session(session.id)
    for name, each in [("before", session), ("after", moved)]:
        each.save(tmp_path / name, page_size=16)
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()
    with edited_with_sinks(alone) as expected:
        assert next_turn(moved) == next_turn(expected)


@pytest.mark.sanitized
@pytest.mark.parametrize("model", ["qwen3_5_text", "gemma4_text", "mistral"])
def test_a_recurrent_state_or_only_the_last_window_moves_with_the_pages(fleet, tmp_path, model):
    folder = with_tokenizer(model, tmp_path)
    hosts = [new_host(), new_host()]
    peers = ("--peers", ",".join(f"{host}:{GRPC_PORT}" for host in hosts))
    first, second = (
        fleet.client(fleet.decode(*peers, "--page-size", size, host=host, model=folder))
        for host, size in zip(hosts, (16, 7), strict=True)
    )
    session = first.create_session()
    session.append([3 + i * i % 61 for i in range(300)])
    stays, size_bytes = session.fork(), session.info().bytes
    moved = second.session(session.id)
    assert moved.info().bytes < 1.2 * size_bytes
    # The pop takes a windowed session back to slots that did not move with it.
    for num_cached in (300, 0):
        reply, expected = (each.generate([9], **GREEDY, logprobs=0) for each in (moved, stays))
        assert answer_of(reply) == answer_of(expected)
        assert reply.usage.cached_tokens == num_cached
        for each in (moved, stays):
            each.truncate(275)


def test_names_and_lists_span_the_peers(fleet):
    first, second = (fleet.client(worker) for worker in fleet.peers(2))
    one, other = first.create_session("one"), second.create_session("other")
    one.append(ids(40))
    with pytest.raises(kvrelay.AlreadyExistsError):
        second.create_session("one")
    listed = second.list_sessions()
    assert {info.id for info in listed.sessions} == {one.id, other.id}
    assert (listed.totals.tokens, listed.totals.pages) == (40, 3)
    second.session(one.id).delete()
    for missing in (one.id, "0" * 32, "../../etc/passwd"):
        with pytest.raises(kvrelay.NotFoundError):
            first.session(missing).info()


def test_while_the_owner_is_down_the_error_says_so_and_no_twin_is_made(fleet, tmp_path):
    owner, other = fleet.peers(2, state=tmp_path)
    session = fleet.client(owner).create_session("ada")
    session.append(ids(20))
    owner.stop()
    client = fleet.client(other, retry_timeout=0)
    for call in (
        client.session(session.id).info,
        lambda: client.find_session("ada"),
        lambda: client.create_session("ada"),
    ):
        with pytest.raises(
            kvrelay.UnavailableError, match=f"owner .* cannot be reached.*{owner.grpc}"
        ):
            call()
    assert owner.grpc in client.list_sessions().unreachable_workers[0]
    owner.start()
    assert client.find_session("ada").info().tokens == 20


@pytest.mark.sanitized
def test_turns_through_two_workers_at_once_each_count_once(fleet):
    clients = [fleet.client(worker) for worker in fleet.peers(3)]
    session_id = clients[0].create_session().id
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda i: clients[i % 3].session(session_id).append([i]), range(120)))
    assert sorted(clients[0].session(session_id).contents().token_ids) == list(range(120))


class Takeover:
    """Two peers and a session on the first. The second reaches the first through a proxy."""

    def __init__(self, fleet, *flags, state=None):
        hosts = new_host(), new_host()
        self.link = fleet.enter_context(MessageProxy(f"{hosts[0]}:{GRPC_PORT}"))
        self.owner, self.taker = (
            fleet.decode(
                "--peers",
                peer,
                *flags,
                "--state-dir",
                state / host if state else "off",
                host=host,
            )
            for host, peer in zip(hosts, [f"{hosts[1]}:{GRPC_PORT}", self.link.grpc], strict=True)
        )
        self.session = edited_with_sinks(fleet.client(self.owner))
        self.taken = fleet.client(self.taker, retry_timeout=0).session(self.session.id)

    def break_at(self, step, dying=()):
        """The link goes down just before that message, and `dying` are killed and started again."""
        has_broken = threading.Event()

        def passes(method, is_request, data):
            if method == "TakeSession" and not has_broken.is_set():
                name = "TakeSessionRequest" if is_request else "TakeSessionResponse"
                if message_class(name).FromString(data).WhichOneof("kind") == step:
                    for worker in dying:
                        worker.stop()
                    has_broken.set()
            return not has_broken.is_set()

        self.link.passes = passes
        with contextlib.suppress(kvrelay.UnavailableError):
            self.taken.info()
        assert has_broken.wait(30)
        for worker in dying:
            worker.start()

    def heal(self):
        self.link.passes = lambda *message: True


@pytest.mark.sanitized
@pytest.mark.parametrize("victim", ["owner", "taker", "link"])
@pytest.mark.parametrize("step", ["chunk", "stored", "fenced", "active"])
def test_a_takeover_that_breaks_at_any_step_leaves_one_owner(fleet, alone, tmp_path, step, victim):
    takeover = Takeover(fleet, state=tmp_path)
    owner, taker, session = takeover.owner, takeover.taker, takeover.session
    takeover.break_at(step, {"owner": [owner], "taker": [taker], "link": []}[victim])
    # With the link still down, what each has on its disk decides.
    assert count([owner], "owned") == [step in ("chunk", "stored")]
    assert count([taker], "owned") == [step == "active"]

    takeover.heal()
    both = [owner, taker]
    eventually(
        lambda: (
            (sum(count(both, "owned")), count(both, "arriving"), count(both, "fenced"))
            == (1, [0, 0], [0, 0])
        )
    )
    with edited_with_sinks(alone) as expected:
        for worker in both:
            assert next_turn(fleet.client(worker).session(session.id)) == next_turn(expected)
    eventually(lambda: [path.name for path in (tmp_path / owner.host).iterdir()] == ["lock"])


@pytest.mark.sanitized
def test_a_session_whose_owner_forgot_it_halfway_is_not_used_but_can_be_deleted(fleet):
    takeover = Takeover(fleet)
    takeover.break_at("stored", [takeover.owner])
    takeover.heal()
    with pytest.raises(kvrelay.UnavailableError, match="being taken over"):
        takeover.taken.info()
    takeover.taken.delete()
    assert count([takeover.taker], "arriving") == [0]


@pytest.mark.sanitized
def test_a_drain_settles_what_is_arriving_and_waits_for_a_peer_that_is_away(fleet):
    takeover = Takeover(fleet)
    tokens = takeover.session.info().tokens
    takeover.break_at("fenced")
    takeover.taker.send(signal.SIGTERM)
    time.sleep(2)
    takeover.heal()
    assert takeover.taker.process.wait() == 0
    assert (takeover.session.info().tokens, takeover.session.info().epoch) == (tokens, 2)


def test_a_drain_moves_a_session_that_takes_longer_than_a_stall(fleet):
    takeover = Takeover(fleet, "--stall-timeout", 1)
    takeover.link.passes = lambda method, *message: method != "TakeSession" or not time.sleep(0.3)
    assert takeover.owner.stop(signal.SIGTERM) == 0
    assert takeover.taken.info().epoch == 1


@pytest.mark.sanitized
def test_a_worker_without_room_leaves_the_session_where_it_is(fleet):
    hosts = [new_host(), new_host()]
    owner = fleet.decode("--peers", f"{hosts[1]}:{GRPC_PORT}", host=hosts[0])
    small = fleet.decode("--peers", owner.grpc, *pages(4), host=hosts[1])
    session = fleet.client(owner).create_session()
    session.append(ids(200))
    with pytest.raises(kvrelay.UnavailableError, match="exceed the KV pool"):
        fleet.client(small, retry_timeout=0).session(session.id).info()
    assert (session.info().tokens, session.info().epoch) == (200, 0)


def test_a_rolling_restart_under_load_loses_no_request_and_no_session(fleet, alone):
    prefills = [fleet.prefill() for _ in range(2)]
    decodes = fleet.peers(2, prefill=prefills)
    idle = [edited_with_sinks(fleet.client(worker)).id for worker in decodes for _ in range(10)]
    done = threading.Event()

    def generated():
        return sum(each.metric("generated_tokens_total") for each in decodes)

    def chat(number):
        client = fleet.client(*(decodes if number % 2 else decodes[::-1]))
        session, window = client.create_session(), kvrelay.Window(1, 15)
        with alone.create_session() as expected:
            for turn in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                prompt, options = ids(40, turn % 100), {"seed": turn, "max_tokens": 30}
                assert answer_of(client.stream(prompt, **options, n=2)) == answer_of(
                    alone.generate(prompt, **options, n=2)
                )
                options["window"] = window
                assert answer_of(session.stream(prompt, **options)) == answer_of(
                    expected.generate(prompt, **options)
                )
            assert session.contents() == expected.contents()
        return session.info().epoch

    with ThreadPoolExecutor(6) as pool:
        chats = [pool.submit(chat, number) for number in range(6)]
        try:
            for worker in (prefills + decodes) * 2:
                most = generated() + 300
                eventually(lambda most=most: generated() > most or any(c.done() for c in chats))
                assert worker.stop(signal.SIGTERM) == 0, worker.log()
                worker.start()
        finally:
            done.set()
        assert min(each.result() for each in chats) >= 1
    with edited_with_sinks(alone) as expected:
        turn = next_turn(expected)
    assert all(next_turn(fleet.client(decodes[0]).session(each)) == turn for each in idle)


def test_the_command_finds_a_named_session_through_any_worker(fleet):
    workers = fleet.peers(2)
    for worker in workers:
        flags = ["--session", "ada", "--token-ids", "5,6", "--max-tokens", 3, "--ignore-eos"]
        assert command(worker.grpc, "generate", *flags).returncode == 0
    assert [info.tokens for info in fleet.client(workers[0]).list_sessions().sessions] == [10]
