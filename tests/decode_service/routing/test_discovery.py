"""Finding workers, and choosing among them."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvrelay
from harness.addresses import GRPC_PORT, new_host
from harness.calls import GREEDY, ids
from harness.processes import eventually
from harness.proxies import ByteProxy
from harness.workers import targets


class Dns:
    """A name that only processes with `env` know, through nss_wrapper."""

    def __init__(self, folder):
        self.address = f"workers.test:{GRPC_PORT}"
        self._path = folder / "hosts"
        self._seconds = itertools.count(1)  # A new time of change has the file read again.
        self.env = {"LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_HOSTS": str(self._path)}
        self.point_to([])

    def point_to(self, workers):
        draft = self._path.with_suffix(".new")
        # A name that the file lacked would go on to the real DNS.
        hosts = [worker.host for worker in workers] or [new_host()]
        draft.write_text("".join(f"{host} workers.test\n" for host in hosts))
        os.utime(draft, (next(self._seconds),) * 2)
        draft.replace(self._path)


@pytest.fixture
def dns(tmp_path):
    return Dns(tmp_path)


def handoffs(workers):
    return [worker.metric("handoffs_total") for worker in workers]


def test_workers_that_join_a_name_get_work_and_those_that_leave_get_none(fleet, dns):
    first = fleet.prefill()
    dns.point_to([first])
    flags = ("--prefill", dns.address, "--resolve-period", 0.1, "--remote-prefill-min", 0)
    decode = fleet.decode(*flags, env=dns.env)
    client = fleet.client(decode)
    numbers = itertools.count()

    def load():
        for number in itertools.islice(numbers, 60):
            assert client.generate([number % 1000, *ids(40)], **GREEDY).usage.fallback == ""

    load()
    old = [first, fleet.prefill(), fleet.prefill()]
    dns.point_to(old)
    eventually(lambda: decode.metric("prefill_workers", state="up") == 3)
    load()
    assert all(handoffs(old))

    new = [fleet.prefill(), fleet.prefill()]
    dns.point_to(new)
    eventually(
        lambda: (
            decode.metric("prefill_workers") == decode.metric("prefill_workers", state="up") == 2
        )
    )
    before = handoffs(old)
    load()
    assert all(handoffs(new))
    assert handoffs(old) == before


def test_a_session_is_found_on_a_peer_that_joined_since_the_last_look(fleet, dns):
    flags = ("--peers", dns.address, "--resolve-period", 3600, "--state-dir", "off")
    early = fleet.decode(*flags, env=dns.env)
    late = fleet.decode(*flags, env=dns.env)
    session = fleet.client(late).create_session()
    dns.point_to([early, late])
    assert fleet.client(early).session(session.id).info().epoch == 1


def test_an_owner_that_leaves_the_name_is_missed_unless_it_has_drained(fleet, dns, tmp_path):
    flags = ("--peers", dns.address, "--resolve-period", 0.1)
    staying, draining, dying = workers = [
        fleet.decode(*flags, "--state-dir", tmp_path / name, env=dns.env) for name in "abc"
    ]
    dns.point_to(workers)
    client = fleet.client(staying, retry_timeout=0)
    eventually(lambda: all(f"{staying.grpc} has joined" in worker.log() for worker in workers))
    fleet.client(dying).create_session("ada")
    client.find_session("ada")
    assert draining.stop(signal.SIGTERM) == 0
    dns.point_to([staying, dying])
    eventually(lambda: f"{draining.grpc} has left" in staying.log())
    assert client.list_sessions().unreachable_workers == []
    dying.stop()
    dns.point_to([staying])
    eventually(lambda: f"{dying.grpc} has left" in staying.log())
    with pytest.raises(kvrelay.UnavailableError, match="without handing its sessions over"):
        client.find_session("ada")


@pytest.mark.sanitized
def test_a_prompt_goes_where_its_prefix_is_from_every_decode_worker(fleet):
    prefills = [fleet.prefill() for _ in range(3)]
    for _ in range(2):
        decode = fleet.decode(prefill=prefills)
        eventually(lambda decode=decode: decode.metric("prefill_workers", state="up") == 3)
        for first in range(12):
            fleet.client(decode).generate(ids(129, first), **GREEDY)
    assert sum(worker.metric("cached_tokens_total") for worker in prefills) == 12 * 128


def test_a_queue_outweighs_a_prefix_and_a_long_one_keeps_short_prompts_local(fleet):
    prefills = [fleet.prefill("--prefill-chunk", 1) for _ in range(2)]
    links = [fleet.enter_context(ByteProxy(worker)) for worker in prefills]
    decode = fleet.decode("--prefill", targets(links), "--stall-timeout", 60)
    client = fleet.client(decode)
    eventually(lambda: decode.metric("prefill_workers", state="up") == 2)
    firsts = itertools.count(20)
    while not all(handoffs(prefills)):  # so that their speeds are known
        client.generate(ids(100, next(firsts)), **GREEDY)
    before = decode.metric("handoffs_total")

    def num_routed():
        return decode.metric("handoffs_total") - before + decode.metric("local_prefills_total")

    for link in links:
        link.plan("hold")
    with ThreadPoolExecutor(41) as pool:
        # They would all go to one worker, for their first 64 tokens.
        load = [pool.submit(client.generate, ids(64) + ids(1900, i), **GREEDY) for i in range(40)]
        eventually(lambda: num_routed() == 40)
        # Whether a long prompt stays here depends on the measured speeds. A short one must.
        load.append(pool.submit(client.generate, ids(12, 500), **GREEDY))
        eventually(lambda: num_routed() == 41)
        assert all(link.has_struck.wait(30) for link in links)
        assert decode.metric("local_prefills_total") > 0
        for link in links:
            link.release()
        assert {each.result().usage.fallback for each in load} == {""}
