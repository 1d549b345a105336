"""Streams whose decode worker goes."""

import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import kvrelay
from harness.calls import GREEDY, answer_of, command, ids, occupy, user
from harness.paths import BIN
from harness.processes import Process, eventually
from harness.proxies import ByteProxy, MessageProxy
from harness.workers import targets
from kvrelay._channels import Channels

SAMPLED = {"temperature": 1.2, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "top_k": 200}
LONG = {"max_tokens": 1500, "ignore_eos": True}


def broken_stream(fleet, start, after_bytes=4000):
    """The pieces of `start(client)`, whose first worker is killed once it has sent some."""
    first, second = fleet.decode(), fleet.decode()
    link = fleet.enter_context(ByteProxy(first))
    client = fleet.client(link, second)
    client.model_info()
    link.plan("hold", after_bytes)
    stream = start(client)
    pieces = [next(stream)]
    assert link.has_struck.wait(30)
    first.stop()
    link.cut()
    pieces += stream
    num_tokens = pieces[-1].usage.completion_tokens
    assert 0 < second.metric("generated_tokens_total") < num_tokens
    return pieces


@pytest.mark.parametrize(
    "options",
    [
        {**SAMPLED, **LONG, "n": 4},
        {**SAMPLED, "n": 32, "max_tokens": 400, "stop": ["e t", "zzz"], "min_tokens": 2},
        {**SAMPLED, **LONG, "window": kvrelay.Window(1, 2, 8)},
    ],
    ids=["sampled", "some choices have finished", "window"],
)
def test_an_unseeded_stream_resumes_with_the_same_tokens_and_text(fleet, alone, options):
    pieces = broken_stream(fleet, lambda client: client.stream("Once upon", **options))
    assert len({(piece.seed, piece.request_id) for piece in pieces}) == 1
    whole = alone.generate("Once upon", **options, seed=pieces[0].seed)
    assert answer_of(pieces) == answer_of(whole)
    assert pieces[-1].usage.completion_tokens == whole.usage.completion_tokens


def test_the_command_resumes_too(fleet, alone):
    first, second = fleet.decode(), fleet.decode()
    link = fleet.enter_context(ByteProxy(first))
    link.plan("hold", 4000)
    flags = ["--target", targets([link, second]), "--prompt", "Once", "--seed", 5]
    flags += ["--frequency-penalty", 0.5, "--max-tokens", 1500, "--ignore-eos"]
    with Process(BIN / "kvrelay", "generate", *flags) as process:
        eventually(lambda: process.stdout)
        assert link.has_struck.wait(30)
        first.stop()
        link.cut()
        assert process.wait() == 0
    whole = alone.generate("Once", seed=5, frequency_penalty=0.5, **LONG)
    assert process.stdout.rstrip("\n") == whole.choices[0].text.rstrip("\n")
    assert 0 < second.metric("generated_tokens_total") < 1500


def test_a_turn_that_a_drain_cuts_short_resumes_where_its_session_went(fleet, alone):
    first, second = fleet.peers(2, "--drain-timeout", 4, "--max-batch", 1)
    options = {"seed": 3, "max_tokens": 10_000, "ignore_eos": True, "window": kvrelay.Window(1, 3)}
    session = fleet.client(first, second).create_session()
    stream = session.stream(user("Hello"), **options)
    pieces = [next(stream)]
    urgent = occupy(fleet.client(first), priority=-1)  # so that the turn cannot finish there
    first.send(signal.SIGTERM)
    pieces += stream
    urgent.close()
    assert first.process.wait() == 0
    assert 0 < second.metric("generated_tokens_total") < 10_000, "it did not move"
    with alone.create_session() as expected:
        assert answer_of(pieces) == answer_of(expected.generate(user("Hello"), **options))
        assert session.contents() == expected.contents()


@pytest.mark.sanitized
def test_a_turn_does_not_resume_on_a_session_that_has_changed_meanwhile(fleet):
    decode = fleet.decode()
    link = fleet.enter_context(ByteProxy(decode))
    session = fleet.client(link).create_session()
    stream = session.stream(
        ids(5), max_tokens=1 << 24, ignore_eos=True, window=kvrelay.Window(1, 3)
    )
    next(stream)
    link.cut()
    fleet.client(decode).session(session.id).append(ids(30))
    with pytest.raises(kvrelay.AbortedError, match="another call has changed the session"):
        list(stream)
    assert session.contents().token_ids == ids(30)


@pytest.mark.sanitized
def test_a_change_whose_reply_is_lost_is_made_once(fleet):
    decode = fleet.decode()
    link = fleet.enter_context(MessageProxy(decode.grpc))
    client = fleet.client(link)

    def lose_next_reply():
        answers = iter([False])
        link.passes = lambda method, is_request, message: is_request or next(answers, True)

    lose_next_reply()
    session = client.create_session("ada")
    assert len(client.list_sessions().sessions) == 1
    lose_next_reply()
    session.append(ids(20))
    lose_next_reply()
    assert session.pop(3).tokens == 17
    lose_next_reply()
    with pytest.raises(kvrelay.AlreadyExistsError, match="has taken effect"):
        session.generate(ids(1), **GREEDY)
    assert session.info().tokens == 17 + 1 + 12
    lose_next_reply()
    session.delete()
    assert client.list_sessions().sessions == []


def test_with_no_worker_left_a_stream_fails_after_the_retry_timeout(fleet):
    decode = fleet.decode()
    stream = fleet.client(decode, retry_timeout=0.3).stream(ids(5), n=64, **LONG)
    next(stream)
    decode.stop()
    with pytest.raises(kvrelay.UnavailableError):
        list(stream)


def test_a_retry_leaves_its_target_although_other_calls_have_come_round_to_it_again():
    channels = Channels("127.0.0.1:1,127.0.0.1:2", tls=None)  # never dialled

    def current():
        with channels.use() as link:
            return link

    failed = current()
    channels.fail_over(current())
    channels.fail_over(current())
    channels.fail_over(failed)
    moved = current()
    assert moved.index == 1
    channels.fail_over(failed)
    assert current() is moved


def test_a_call_that_its_worker_keeps_breaking_off_ends_as_unavailable():
    code = grpc.StatusCode.CANCELLED

    class Breaker(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.unary_unary_rpc_method_handler(lambda _, context: context.abort(code, ""))

    server = grpc.server(ThreadPoolExecutor(1), handlers=[Breaker()])
    target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with (
        kvrelay.Client(target, retry_timeout=0.05) as client,
        pytest.raises(kvrelay.UnavailableError, match=code.name),
    ):
        client.generate([1])
    assert f"{target}: the worker broke the call off" in command(target, "info").stderr
    server.stop(0).wait()
