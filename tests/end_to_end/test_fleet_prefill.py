"""Where workers with default flags compute a prompt, on a model slow enough for that to matter."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.checkpoints import deep_copy
from harness.processes import eventually
from harness.workers import client_of, targets

OPTIONS = {"max_tokens": 8, "seed": 1, "ignore_eos": True}


def long_prompt(seed):
    return random.Random(seed).choices(range(1024), k=1500)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return deep_copy(tmp_path_factory.mktemp("deep") / "model")


@pytest.fixture(scope="module")
def expected(deep):
    with client_of("decode", model=deep) as client:
        yield lambda prompt: client.generate(prompt, **OPTIONS).choices[0].token_ids


def ask_until(worker, metric, expected, prepare=lambda prompt: None):
    """A plan follows measured speeds, which a busy machine can distort for a while."""
    with worker.client() as client:
        for seed in range(10):
            prepare(long_prompt(seed))
            reply = client.generate(long_prompt(seed), **OPTIONS)
            assert reply.choices[0].token_ids == expected(long_prompt(seed))
            assert not reply.usage.fallback
            if worker.metric(metric):
                return reply
    raise AssertionError(f"{metric} stayed 0")


def test_an_idle_pair_shares_a_long_prompt(fleet, deep, expected):
    prefill = fleet.prefill(model=deep)
    decode = fleet.decode("--prefill", prefill.grpc, model=deep)
    ask_until(decode, "shared_prefills_total", expected)


def test_an_idle_peer_computes_part_of_a_prompt(fleet, deep, expected):
    asked, idle = fleet.peers(2, model=deep)
    ask_until(asked, "shared_prefills_total", expected)
    assert idle.metric("peer_handoffs_total") > 0
    assert asked.metric("peer_handoffs_total") == 0


def test_a_busy_peer_gives_its_prefix_and_computes_nothing(fleet, deep, expected):
    asked, busy = fleet.peers(2, model=deep)
    holder = fleet.client(busy)
    streams = []

    def cache_and_get_busy(prompt):
        """The stream starts last, so that it neither slows the prefix down nor ends first."""
        for stream in streams:
            stream.close()
        holder.generate(prompt[:1201], max_tokens=1)
        streams.append(holder.stream([5], max_tokens=2000, n=8, ignore_eos=True))
        next(streams[-1])

    reply = ask_until(asked, "prefix_pulls_total", expected, cache_and_get_busy)
    streams[-1].close()
    assert reply.usage.remote_tokens == 1200


def test_killing_the_prefill_workers_in_mid_prompt_changes_no_token(fleet, deep, expected):
    prefills = [fleet.prefill(model=deep) for _ in range(2)]
    decode = fleet.decode("--prefill", targets(prefills), model=deep)
    client = fleet.client(decode)
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(client.generate, long_prompt(seed), **OPTIONS) for seed in range(3)]
        eventually(lambda: sum(each.metric("computed_tokens_total") for each in prefills) > 0)
        for each in prefills:
            each.stop(signal.SIGKILL)
        for seed, reply in enumerate(replies):
            assert reply.result().choices[0].token_ids == expected(long_prompt(seed))


def test_streams_leave_prompts_only_what_the_token_gap_allows(fleet):
    worker = fleet.decode("--token-gap", 0.0001, "--draft-tokens", 0)
    client = fleet.client(worker)
    stream = client.stream([5], max_tokens=2000, n=16, ignore_eos=True)
    next(stream)
    client.generate(long_prompt(0)[:200], max_tokens=1)
    stream.close()
    worker.await_no_requests()
    # No step had time for more than the least that prompts get.
    steps = worker.metric("batch_tokens_count")
    assert worker.metric("batch_tokens_bucket", le="32") == steps
