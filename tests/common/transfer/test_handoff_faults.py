"""Hand-offs between real processes, and what can go wrong with them."""

import contextlib
import functools
import itertools
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvrelay
from harness.addresses import new_address
from harness.calls import GREEDY, answer_of, complete_locally, http, ids
from harness.paths import TINY
from harness.processes import eventually
from harness.proxies import ByteProxy
from harness.workers import pages

TOKEN_BYTES = 768
HALFWAY = 400 * TOKEN_BYTES  # through the KV of LONG
LONG = ids(800)
SLOW = ("--prefill-chunk", 1, "--page-size", 1)


@pytest.fixture
def check(alone):
    """Gives the usage of a request whose answer is that of one worker alone."""

    def check(client, prompt, **options):
        options = {**GREEDY, **options}
        reply = client.generate(prompt, **options)
        assert answer_of(reply) == answer_of(alone.generate(prompt, **options))
        return reply.usage

    return check


class Pair:
    def __init__(self, fleet, prefill=(), decode=()):
        self.prefill = fleet.prefill(*prefill)
        self.link = fleet.enter_context(ByteProxy(self.prefill))
        self.decode = fleet.decode(*decode, prefill=[self.link])
        self.client = fleet.client(self.decode)

    def hold_halfway(self, start):
        self.link.plan("hold", HALFWAY)
        started = start()
        assert self.link.has_struck.wait(30)
        return started

    def become_idle(self):
        eventually(lambda: self.prefill.is_idle() and self.decode.is_idle())


def give_up_after(worker, seconds, prompt):
    refusals = (kvrelay.DeadlineExceededError, kvrelay.ResourceExhaustedError)
    with worker.client(timeout=seconds) as client, contextlib.suppress(*refusals):
        client.generate(prompt, max_tokens=200, ignore_eos=True)


@pytest.mark.sanitized
def test_two_processes_answer_from_remote_kv_and_show_it_in_their_metrics(fleet, check):
    prefill = fleet.prefill("--page-size", 32)
    decode = fleet.decode(*pages(10), prefill=[prefill])
    usage = check(fleet.client(decode), ids(100), max_tokens=4)
    assert (usage.remote_tokens, usage.fallback) == (99, "")
    assert [decode.metric("kv_pages", state=state) for state in ("free", "cached")] == [4, 6]
    assert decode.metric("remote_tokens_total") == 99
    for worker in (decode, prefill):
        assert [http(worker.url + path)[0] for path in ("/health", "/other")] == [200, 404]
        assert 'kvrelay_kv_pages{state="free"} ' in http(worker.url + "/metrics")[1]
        eventually(worker.is_idle)
        assert worker.stop(signal.SIGTERM) == 0


def test_with_its_prefill_worker_down_a_decode_worker_answers_and_logs_why(fleet, check):
    absent = new_address()
    decode = fleet.decode("--prefill", absent)
    check(fleet.client(decode), ids(100), request_id="r1")
    assert decode.metric("fallbacks_total") == 1
    assert "request r1: computing 99 of 99 tokens here" in decode.log()
    assert absent in decode.log()


def test_a_link_that_was_down_heals_without_a_restart(fleet, check):
    pair = Pair(fleet)
    prompts = ([number % 1000, number // 1000, *ids(18)] for number in itertools.count())
    assert check(pair.client, next(prompts)).remote_tokens == 19
    pair.link.is_down = True
    pair.link.cut()
    for _ in range(10):
        assert check(pair.client, next(prompts)).fallback
        time.sleep(0.1)  # The outage must last through several attempts to connect again.
    pair.link.is_down = False
    eventually(lambda: check(pair.client, next(prompts)).remote_tokens == 19)


@pytest.mark.sanitized
def test_cancelling_at_random_stages_strands_no_page(fleet, check):
    pair = Pair(fleet, pages(64), pages(64))
    rng = random.Random(1)
    plans = [(rng.uniform(0.001, 0.06), ids(rng.randint(1, 700), i % 100)) for i in range(500)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda plan: give_up_after(pair.decode, *plan), plans))
    pair.become_idle()
    assert pair.decode.metric("requests_ended_total", outcome="cancelled") > 0
    assert check(pair.client, ids(900, 120)).remote_tokens == 899


@pytest.mark.sanitized
def test_a_late_chunk_of_a_cancelled_request_lands_in_no_other(fleet, check, pool):
    pair = Pair(fleet, decode=pages(52))
    doomed = fleet.client(pair.decode)
    pair.hold_halfway(lambda: pool.submit(doomed.generate, LONG))
    doomed.close()
    successor = pool.submit(check, pair.client, ids(800, 50))
    eventually(lambda: pair.decode.metric("handoffs_total") == 2)
    pair.link.release()
    assert successor.result().remote_tokens == 799


def test_other_prompts_through_the_prefill_worker_spoil_no_transfer_that_waits(fleet, check, pool):
    pair = Pair(fleet, prefill=pages(110))
    waiting = pair.hold_halfway(lambda: pool.submit(check, pair.client, LONG))
    other = fleet.client(fleet.decode(prefill=[pair.prefill]))
    for first in range(20, 25):
        assert check(other, ids(800, first)).remote_tokens == 799
    assert pair.prefill.metric("evictions_total") > 0
    pair.link.release()
    assert waiting.result().remote_tokens == 799


@pytest.mark.sanitized
def test_an_answer_with_damaged_headers_ends_no_worker(fleet, check):
    pair = Pair(fleet)
    pair.link.spoil_headers(0)
    assert check(pair.client, LONG).fallback
    assert pair.link.has_struck.is_set()


@pytest.mark.sanitized
@pytest.mark.parametrize("fault", ["cut", "corrupt", "hold"])
def test_the_rest_of_a_broken_hand_off_comes_from_another_worker(fleet, check, fault):
    # In small steps, the first tokens are sent in every layer long before the last are computed.
    links = [fleet.enter_context(ByteProxy(fleet.prefill("--prefill-chunk", 2))) for _ in range(2)]
    decode = fleet.decode("--stall-timeout", 2, prefill=links)
    eventually(lambda: decode.metric("prefill_workers", state="up") == 2)
    for link in links:
        link.plan(fault, 700 * TOKEN_BYTES)  # the second sends less, unless it starts again
    usage = check(fleet.client(decode), LONG)
    assert (usage.remote_tokens, usage.fallback) == (799, "")
    assert decode.metric("handoff_retries_total") == 1


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("number", "causes"), [(signal.SIGKILL, []), (signal.SIGSTOP, ["silent", "--stall-timeout"])]
)
def test_a_prefill_worker_that_dies_or_freezes_halfway_costs_no_token(
    fleet, check, pool, number, causes
):
    # A fast worker may send each layer as one chunk, and halfway no token would have all of them.
    pair = Pair(fleet, prefill=SLOW, decode=("--stall-timeout", 2))
    waiting = pair.hold_halfway(lambda: pool.submit(check, pair.client, LONG))
    pair.prefill.send(number)
    if number == signal.SIGKILL:
        pair.link.cut()
    usage = waiting.result()
    assert 0 < usage.remote_tokens < 799
    for words in [f"prefill worker {pair.link.grpc}", *causes]:
        assert words in usage.fallback
    assert pair.decode.metric("handoffs_total") == 1
    eventually(pair.decode.is_idle)


def test_a_reply_that_ends_without_a_status_is_a_failed_hand_off_like_any_other(fleet, check):
    pair = Pair(fleet)
    pair.link.rewrite = lambda block: block.replace(b"grpc-status", b"grpc-statue")
    assert check(pair.client, ids(30)).remote_tokens == 29
    assert check(pair.client, ids(30, 11)).completion_tokens == 12


def test_a_frozen_prefill_worker_is_set_aside_until_a_probe_finds_it_back(fleet, check):
    pair = Pair(fleet, decode=("--stall-timeout", 1))
    with pair.prefill.frozen():
        assert "silent" in check(pair.client, ids(30)).fallback
        assert "set aside" in check(pair.client, ids(30, 11)).fallback
        assert pair.decode.metric("prefill_workers", state="down") == 1
    eventually(lambda: pair.decode.metric("prefill_workers", state="up") == 1)
    assert check(pair.client, ids(30, 12)).remote_tokens == 29


def test_two_hundred_clients_that_time_out_together_leave_nothing(fleet, check, pool):
    pair = Pair(fleet, prefill=SLOW)
    list(pool.map(lambda i: give_up_after(pair.decode, 0.5, ids(1500, i % 100)), range(200)))
    pair.become_idle()
    assert check(pair.client, ids(30, 120)).remote_tokens == 29


def test_a_prompt_one_token_over_the_prefill_workers_limit_is_computed_by_decode(fleet, check):
    pair = Pair(fleet, prefill=("--max-context", 99))
    assert check(pair.client, ids(100)).remote_tokens == 99
    usage = check(pair.client, ids(101, 11))
    assert (usage.remote_tokens, "context limit of 99" in usage.fallback) == (0, True)


def test_a_long_queue_on_the_prefill_worker_is_no_stall(fleet, pool):
    pair = Pair(fleet, prefill=SLOW, decode=("--stall-timeout", 1))
    for count in (4, 8, 16, 32, 64):  # until the queue is long enough for this machine
        prompts = [[count, *ids(1500, i)] for i in range(count)]
        replies = list(pool.map(functools.partial(pair.client.generate, max_tokens=1), prompts))
        assert {(r.usage.remote_tokens, r.usage.fallback) for r in replies} == {(1500, "")}
        if max(reply.timing.queue_ms for reply in replies) > 1500:
            return
    pytest.fail("no prompt had to wait for longer than the stall timeout")


def test_a_prefill_worker_that_restarts_or_is_cut_off_under_load_is_used_again(fleet, check, pool):
    pair = Pair(fleet)
    for round_, harm in enumerate(
        [lambda: (pair.prefill.stop(), pair.prefill.start()), pair.link.cut]
    ):
        load = [pool.submit(check, pair.client, ids(600, 20 * round_ + i)) for i in range(20)]
        eventually(lambda load=load: any(each.done() for each in load))
        harm()
        for each in load:
            each.result()
        firsts = iter(range(40 + 40 * round_, 120))
        eventually(lambda: check(pair.client, ids(30, next(firsts))).remote_tokens == 29)  # noqa: B023
    assert pair.decode.log().count("has restarted") == 1


def test_another_page_size_changes_no_token_and_another_type_is_converted(fleet, check):
    assert check(Pair(fleet, prefill=("--page-size", 32)).client, ids(100)).remote_tokens == 99
    converted = Pair(fleet, prefill=("--kv-dtype", "f16")).client
    usages = [converted.generate(ids(100), **GREEDY).usage for _ in range(2)]
    assert [(usage.remote_tokens, usage.cached_tokens) for usage in usages] == [(99, 0)] * 2


def test_weights_that_differ_in_one_bit_are_refused_before_any_kv_moves(fleet, check, tmp_path):
    weights = shutil.copytree(TINY, tmp_path / "model") / "model.safetensors"
    data = bytearray(weights.read_bytes())
    data[-100] ^= 1
    weights.write_bytes(data)
    usage = check(Pair(fleet, prefill=("--model", weights.parent)).client, ids(100))
    assert (usage.kv_bytes_received, "differ in weights" in usage.fallback) == (0, True)


def test_prompts_around_a_page_boundary_ship_what_is_missing_cold_and_warm(fleet, check):
    client = Pair(fleet).client
    for length in [1, 2, 15, 16, 17, 31, 32, 33]:
        prompt = ids(length, length)
        assert check(client, prompt).remote_tokens == length - 1
        warm = check(client, prompt)
        assert (warm.cached_tokens, warm.remote_tokens) == (
            (length - 1) // 16 * 16,
            (length - 1) % 16,
        )
    with pytest.raises(kvrelay.InvalidArgumentError, match="empty"):
        client.generate([])


def test_a_prefix_hit_on_either_side_changes_only_what_is_shipped(fleet, check):
    pair = Pair(fleet)
    assert check(pair.client, ids(100)).remote_tokens == 99
    assert check(pair.client, ids(100)).remote_tokens == 3
    assert check(fleet.client(fleet.decode(prefill=[pair.prefill])), ids(100)).remote_tokens == 99
    assert pair.prefill.metric("cached_tokens_total") == 2 * 96
    pair.prefill.stop()
    pair.prefill.start()
    eventually(lambda: check(pair.client, ids(100)).remote_tokens == 3)


def test_the_prefix_that_decode_has_is_not_evicted_while_the_rest_arrives(fleet, check, pool):
    pair = Pair(fleet, decode=pages(80))
    check(pair.client, LONG[:200])
    waiting = pair.hold_halfway(lambda: pool.submit(check, pair.client, LONG))
    for first in range(20, 24):
        complete_locally(pair.decode, ids(5, first), max_tokens=400)
    assert pair.decode.metric("evictions_total") > 0
    pair.link.release()
    assert waiting.result().cached_tokens == 192


def test_the_first_tokens_after_a_hand_off_obey_every_stop(fleet, check, alone):
    client = Pair(fleet).client
    prompt = "Once upon a time"
    assert [check(client, prompt, max_tokens=count).completion_tokens for count in (1, 2)] == [1, 2]
    forced = {client.model_info().eos_token_ids[0]: 100}
    assert check(client, prompt, logit_bias=forced, ignore_eos=False).completion_tokens == 1
    first, both = (
        alone.generate(prompt, temperature=0, max_tokens=n).choices[0].text for n in (1, 2)
    )
    assert check(client, prompt, stop=both[len(first) - 1 :]).completion_tokens == 2


@pytest.mark.sanitized
def test_four_requests_that_each_outgrow_their_share_of_the_pool_all_finish(fleet, check, pool):
    pair = Pair(fleet, decode=pages(20))
    usages = pool.map(lambda i: check(pair.client, ids(64, i), max_tokens=128), range(4))
    assert [(usage.remote_tokens, usage.completion_tokens) for usage in usages] == [(63, 128)] * 4


def test_requests_with_one_id_get_their_own_kv(fleet, check, pool):
    client = Pair(fleet).client
    usages = pool.map(lambda i: check(client, ids(300, i), request_id="same"), range(16))
    assert {usage.remote_tokens for usage in usages} == {299}


def test_pages_and_messages_beyond_grpcs_default_limit_get_through(fleet):
    flags = ("--page-size", 4096, "--kv-dtype", "f32", "--kv-memory", "64MiB")
    client = Pair(fleet, flags, flags).client
    assert client.cache_stats().page_bytes > 4 << 20
    reply = client.generate(ids(2000), **GREEDY)
    assert reply.usage.remote_tokens == 1999
    assert answer_of(reply) == answer_of(
        fleet.client(fleet.decode(*flags)).generate(ids(2000), **GREEDY)
    )
    with pytest.raises(kvrelay.InvalidArgumentError, match="5000000 bytes"):  # so it was read
        client.tokenize("a" * 5_000_000)
