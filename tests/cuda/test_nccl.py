"""Hand-offs between worker processes, over the emulation of NCCL."""

import contextlib
import itertools
import queue
import signal
from pathlib import Path

import grpc
import pytest
from emulated import (
    CPU,
    ask,
    assert_close,
    assert_kv_arrives_exactly,
    emulated,
    generate,
    need,
    start,
)

from harness.calls import complete_locally
from harness.processes import eventually
from harness.security import Authority
from harness.workers import with_tokenizer
from kvrelay._proto import message_class

# A transfer over NCCL is given half of the stall timeout.
SHORT_TIMEOUT = ("--stall-timeout", 3)


@pytest.fixture(autouse=True)
def nccl():
    need("nccl")


@pytest.fixture
def on_cpu(fleet):
    return start(fleet, "decode", CPU)


def numbered_prompt(number, length=20):
    """A prompt that shares no page with that of any other number."""
    return [10 + (number + i * (number + 1)) % 400 for i in range(length)]


@pytest.fixture
def is_served_remotely(on_cpu):
    """Checks a worker's answer to a new prompt. Returns whether a prefill worker computed it."""
    numbers = itertools.count(1)

    def is_served_remotely(decode):
        prompt = numbered_prompt(next(numbers))
        reply, expected = (generate(worker, prompt, max_tokens=1) for worker in (decode, on_cpu))
        logprob = expected.choices[0].logprobs[0].logprob
        assert reply.choices[0].logprobs[0].logprob == pytest.approx(logprob, abs=0.1)
        return reply.usage.remote_tokens == reply.usage.prompt_tokens - 1

    return is_served_remotely


def count(name, *workers):
    """The sum of kvrelay_nccl_<name>_total, which a worker without NCCL does not export."""
    full_name = f"kvrelay_nccl_{name}_total"
    return sum(sample.value for worker in workers for sample in worker.samples(full_name))


def link(prefill, decode, prompt=None):
    """Sends the first prompt, which goes over gRPC, and waits for the link that it starts."""
    num_links = count("links", prefill)
    generate(decode, prompt or numbered_prompt(98, length=3), max_tokens=1)
    eventually(lambda: count("links", prefill, decode) == num_links + 2)
    assert count("bytes", decode) == 0


def await_death_or_freeze(worker):
    stat = Path(f"/proc/{worker.process.pid}/stat")
    eventually(lambda: worker.process.returncode is not None or ") T " in stat.read_text())


def final_log(worker):
    worker.stop(signal.SIGTERM)
    return worker.log()


@contextlib.contextmanager
def opened_handoff(prefill, library):
    """Opens a hand-off as a decode worker with that NCCL would. Gives `send` and the responses."""
    requests = queue.SimpleQueue()

    def send(**fields):
        requests.put(message_class("PrefillRequest")(**fields).SerializeToString())

    link_end = {"worker_id": "w", "device_id": "d", "library": library}
    send(open={"protocol_version": 1, "tokens": [5, 6], "link_end": link_end})
    with grpc.insecure_channel(prefill.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream(
            "/kvrelay.v1.PrefillService/Prefill",
            response_deserializer=message_class("PrefillResponse").FromString,
        )
        try:
            yield send, call(iter(requests.get, None), timeout=60)
        finally:
            channel.close()
            requests.put(None)


@pytest.mark.parametrize("dtype", ["f16", "fp8"])
def test_one_link_carries_all_the_kv_exactly_and_says_so(fleet, on_cpu, tmp_path, dtype):
    prefill = start(fleet, "prefill", 0, "--kv-dtype", dtype)
    flags = ("--page-size", 5, "--kv-dtype", dtype, "--transport", "nccl")
    decode = start(fleet, "decode", 1, *flags, prefill=[prefill])
    link(prefill, decode)
    over_grpc = decode.metric("kv_bytes_received_total")
    assert_kv_arrives_exactly(prefill, decode, tmp_path)
    assert_close(ask(decode), ask(on_cpu))
    assert count("bytes", decode) == decode.metric("kv_bytes_received_total") - over_grpc
    assert count("links", decode) == 1
    for worker in (decode, prefill):
        assert "the probe arrived whole" in final_log(worker)


@pytest.mark.parametrize("model", ["qwen3_5_moe_text", "gemma4_text", "mistral"])
def test_a_link_carries_recurrent_states_and_the_last_window(fleet, tmp_path, model):
    folder = with_tokenizer(model, tmp_path)
    prefill = start(fleet, "prefill", 0, "--prefill-chunk", 32, model=folder)
    flags = ("--page-size", 5, "--transport", "nccl")
    decode = start(fleet, "decode", 1, *flags, prefill=[prefill], model=folder)
    link(prefill, decode, prompt=[5, 6, 7])
    prompt = [3 + i * i % 61 for i in range(100)]
    reply, expected = (
        generate(worker, prompt, max_tokens=2)
        for worker in (decode, start(fleet, "decode", CPU, model=folder))
    )
    assert_close(reply, expected)
    assert reply.usage.remote_tokens >= 90
    assert count("bytes", decode) == reply.usage.kv_bytes_received


def test_transfers_of_one_size_among_many_workers_are_neither_swapped_nor_stuck(
    fleet, is_served_remotely, pool
):
    prefills = [start(fleet, "prefill", gpu) for gpu in (0, 1)]
    decodes = [
        start(fleet, "decode", 2, prefill=prefills),
        start(fleet, "decode", 3, prefill=prefills[::-1]),
    ]
    rounds = itertools.count(1)

    def every_pair_has_a_link():
        assert all(list(pool.map(is_served_remotely, decodes * 4)))
        return next(rounds) >= 4 and count("links", *decodes) == 4

    eventually(every_pair_has_a_link)
    assert all(list(pool.map(is_served_remotely, decodes * 4)))
    assert count("bytes", *decodes) > 0
    assert count("failures", *decodes) == 0


def test_a_peer_that_agrees_and_never_connects_costs_its_link_and_no_other(
    fleet, is_served_remotely
):
    prefill = start(fleet, "prefill", 0, "--stall-timeout", 1)
    decode = start(fleet, "decode", 1, prefill=[prefill])
    link(prefill, decode)

    with opened_handoff(prefill, "none") as (_, responses):
        library = next(responses).hello.link_end.library
    with opened_handoff(prefill, library) as (send, responses):
        assert any(response.HasField("link_offer") for response in responses)
        send(link_answer={"kind": "KIND_READY"})
        assert any(response.HasField("chunk") for response in responses)
        assert is_served_remotely(decode)
        assert count("failures", prefill) == 0, "both hand-offs should end before the deadline"

    eventually(lambda: count("failures", prefill) == 1)
    bytes_before = count("bytes", decode)
    assert is_served_remotely(decode)
    assert count("bytes", decode) > bytes_before
    assert count("links", decode) == 1


def test_a_buffer_that_only_the_sender_posted_meets_no_later_receive(fleet, is_served_remotely):
    prefill = start(fleet, "prefill", 0, *SHORT_TIMEOUT)
    decode = start(fleet, "decode", 1, *SHORT_TIMEOUT, prefill=[prefill], nccl_fault="deaf")

    def nccl_has_carried_kv():
        assert is_served_remotely(decode)
        return count("bytes", decode) > 0

    eventually(nccl_has_carried_kv)
    assert (count("links", decode), count("failures", decode)) == (2, 1)


def test_a_cancel_in_mid_transfer_lets_the_transfer_end_and_keeps_the_link(
    fleet, is_served_remotely, pool
):
    prefill = start(fleet, "prefill", 0, nccl_fault="freeze")
    decode = start(fleet, "decode", 1, prefill=[prefill])
    link(prefill, decode)
    observer, doomed = fleet.client(decode), fleet.client(decode, retry_timeout=0)
    pool.submit(list, doomed.stream(numbered_prompt(99), max_tokens=1))
    await_death_or_freeze(prefill)
    doomed.close()
    eventually(lambda: observer.cache_stats().running_requests == 0)
    prefill.send(signal.SIGCONT)

    eventually(lambda: observer.cache_stats().in_use_pages == 0)
    assert count("bytes", decode) > 0
    assert is_served_remotely(decode)
    assert (count("links", decode), count("failures", decode, prefill)) == (1, 0)


@pytest.mark.parametrize(
    ("fault", "cause"), [("corrupt", "wrong checksum"), ("stall", "did not end in time")]
)
def test_a_failed_transfer_ends_over_grpc_and_the_link_is_made_again_later(
    fleet, is_served_remotely, tmp_path, fault, cause
):
    prefill = start(fleet, "prefill", 0, *SHORT_TIMEOUT, nccl_fault=fault)
    decode = start(fleet, "decode", 1, *SHORT_TIMEOUT, prefill=[prefill])
    link(prefill, decode)
    assert_kv_arrives_exactly(prefill, decode, tmp_path)
    assert count("failures", decode) == 1

    def a_second_link_has_carried_kv():
        assert is_served_remotely(decode)
        return count("links", decode) == 2 and count("bytes", decode) > 0

    eventually(a_second_link_has_carried_kv)
    assert cause in final_log(decode)


@pytest.mark.parametrize("fault", ["die", "freeze"])
def test_a_peer_that_dies_or_freezes_in_mid_transfer_holds_up_no_other_request(
    fleet, is_served_remotely, pool, fault
):
    prefill = start(fleet, "prefill", 0, nccl_fault=fault)
    prefill.process.expect_signal(signal.SIGKILL)
    decode = start(fleet, "decode", 1, "--stall-timeout", 4, prefill=[prefill])
    link(prefill, decode)
    interrupted = pool.submit(is_served_remotely, decode)
    await_death_or_freeze(prefill)

    assert complete_locally(decode, numbered_prompt(99, length=3), max_tokens=1)["choices"]
    assert count("failures", decode) == 0, "the receive should still be waiting"
    assert not interrupted.result()
    assert count("failures", decode) == 1
    assert decode.probe("/health") == 200
    prefill.stop()


def test_an_abort_that_hangs_fails_the_health_check_and_no_request(fleet, is_served_remotely):
    prefill = start(fleet, "prefill", 0, *SHORT_TIMEOUT, nccl_fault="stall")
    decode = start(fleet, "decode", 1, *SHORT_TIMEOUT, prefill=[prefill], nccl_fault="stuck-abort")
    link(prefill, decode)
    assert is_served_remotely(decode)
    eventually(lambda: decode.probe("/health") == 503)
    assert is_served_remotely(decode)
    assert "has not returned" in final_log(decode)


@pytest.mark.parametrize(
    ("gpu", "fault", "cause"),
    [
        (0, "", "same GPU"),
        (1, "no-shm", "/dev/shm"),
        (1, "other-version", "and this worker NCCL"),
        (CPU, "", "needs a GPU"),
    ],
)
def test_where_nccl_cannot_work_grpc_is_used_and_the_log_says_why(
    fleet, is_served_remotely, gpu, fault, cause
):
    prefill = start(fleet, "prefill", 0, *SHORT_TIMEOUT)
    decode = start(fleet, "decode", gpu, prefill=[prefill], nccl_fault=fault)
    assert is_served_remotely(decode)
    eventually(lambda: cause in decode.log())
    assert is_served_remotely(decode)
    assert count("bytes", decode) == 0


def test_a_peer_beyond_the_cap_on_links_is_served_over_grpc(fleet, is_served_remotely):
    prefill = start(fleet, "prefill", 0, "--max-links", 1)
    first, second = (start(fleet, "decode", gpu, prefill=[prefill]) for gpu in (1, 2))
    link(prefill, first)
    assert is_served_remotely(first)
    assert is_served_remotely(second)
    assert count("bytes", first) > 0
    assert count("bytes", second) == 0
    assert "--max-links" in final_log(prefill)


def test_with_tls_nccl_is_used_only_on_request(fleet, tmp_path):
    def log(*flags):
        return fleet.prefill(
            "--kv-memory", "8MiB", *flags, program=emulated("kvrelay-prefill")
        ).log()

    assert "transport: NCCL" in log()
    tls = Authority(tmp_path).flags()
    assert "transport: gRPC, as TLS is on" in log(*tls)
    assert "sends KV unencrypted" in log(*tls, "--transport", "nccl")
