"""The prefix cache's folder and its events, as an operator sets them up."""

import contextlib
import random
import signal

import msgpack
import pytest
import zmq

from harness.processes import TIMEOUT_SECONDS, eventually
from harness.workers import pages, run_worker


def prompt_of(seed, length=100):
    return random.Random(seed).choices(range(1024), k=length)


def test_a_prefix_survives_a_kill_and_serves_both_roles_with_equal_bits(fleet, tmp_path):
    flags = ("--cache-dir", tmp_path / "new folder", "--cache-size", "1MiB")
    options = {"max_tokens": 4, "seed": 1, "logprobs": 3}
    worker = fleet.decode(*flags)
    first = fleet.client(worker).generate(prompt_of(1), **options)
    eventually(lambda: worker.metric("cache_disk_pages_total", event="written") == 6)
    worker.stop(signal.SIGKILL)

    again = fleet.client(worker.start()).generate(prompt_of(1), **options)
    assert again.usage.cached_tokens == 96
    assert again.choices == first.choices
    prefill = fleet.prefill(*flags)
    assert (
        fleet.client(fleet.decode(prefill=[prefill])).generate(prompt_of(1), **options).choices
        == first.choices
    )
    assert prefill.metric("cache_loaded_pages_total", tier="disk") == 6


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--cache-dir", "/dev/null/cache"], "cannot write to --cache-dir /dev/null/cache"),
        (["--cache-size", "1GiB"], "--cache-size needs --cache-dir"),
        (["--cache-dir", "TEMP", "--cache-size", "1000"], "too small for a page"),
        (["--kv-events", "5557"], "is not tcp://HOST:PORT"),
        (["--kv-events", "tcp://*:5557"], "gives users' tokens to anyone"),
        (["--kv-events", "ipc:///dev/null/events"], "cannot bind --kv-events"),
        (["--token-gap", "fast"], "is not auto, off, or"),
    ],
)
def test_a_bad_setting_is_named(flags, cause, tmp_path):
    result = run_worker("decode", *[tmp_path if flag == "TEMP" else flag for flag in flags])
    assert result.returncode != 0
    assert cause in result.stderr


class Subscriber:
    """Keeps the tokens of each cached prefix, as a router does."""

    def __init__(self, socket):
        self.socket, self.prefixes, self.number = socket, {}, None

    def receive(self):
        topic, number, payload = self.socket.recv_multipart()
        assert topic == b"kv@pod@tiny"
        number = int.from_bytes(number, "big")
        assert self.number in (None, number - 1)
        self.number = number
        seconds, events, rank = msgpack.unpackb(payload)
        assert isinstance(seconds, float)
        assert rank is None
        for event in events:
            if event["type"] == "AllBlocksCleared":
                self.prefixes.clear()
                continue
            assert event["medium"] == "GPU"
            prefix = self.prefixes.get(event.get("parent_block_hash"), [])
            for index, key in enumerate(event["block_hashes"]):
                if event["type"] == "BlockRemoved":
                    del self.prefixes[key]
                    continue
                size = event["block_size"]
                prefix = self.prefixes[key] = prefix + event["token_ids"][index * size :][:size]


@pytest.mark.parametrize("worker_listens", [True, False])
def test_a_subscriber_that_comes_late_rebuilds_the_cache(fleet, tmp_path, worker_listens):
    with zmq.Context() as context, contextlib.closing(context.socket(zmq.SUB)) as socket:
        socket.rcvtimeo = int(1000 * TIMEOUT_SECONDS)
        endpoint = f"ipc://{tmp_path}/events"
        if not worker_listens:
            endpoint = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        flags = ("--kv-events", endpoint, "--kv-events-topic", "kv@pod@tiny", *pages(20))
        worker = fleet.decode(*flags)
        client, subscriber = fleet.client(worker), Subscriber(socket)
        client.generate(prompt_of(0), max_tokens=1)
        if worker_listens:
            socket.connect(endpoint)
        socket.subscribe("kv@")
        subscriber.receive()
        assert sorted(subscriber.prefixes.values()) == [prompt_of(0)[: 16 * n] for n in range(1, 7)]

        for seed in range(1, 6):
            client.generate(prompt_of(seed), max_tokens=1)
        while prompt_of(5)[:96] not in subscriber.prefixes.values():
            subscriber.receive()
        assert len(subscriber.prefixes) == worker.metric("kv_pages", state="cached")
        for seed in range(6):
            known = sum(
                each == prompt_of(seed)[: len(each)] for each in subscriber.prefixes.values()
            )
            assert known == {5: 6, 4: 6, 3: 6, 2: 1}.get(seed, 0)
