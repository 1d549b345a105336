"""KV that a worker would not have computed to the bit serves its own request or session only."""

import pytest

from harness.calls import GREEDY, ids

PROMPT = ids(100)
OTHER_TARGET = ("--cpu-target", "ssse3")


def logprobs_of(client, prompt):
    return client.generate(prompt, **GREEDY, logprobs=3).choices[0].logprobs


def expect_no_trace(client, alone):
    """With nothing of the prompt in its prefix cache, it answers as a fresh worker does."""
    before = client.cache_stats().cached_tokens
    assert logprobs_of(client, PROMPT[:33]) == logprobs_of(alone, PROMPT[:33])
    assert client.cache_stats().cached_tokens == before


@pytest.fixture
def other(fleet, alone):
    """The flags of a worker with other numerics than `alone`."""
    if "cpu-avx" not in alone.model_info().numerics_id:
        pytest.skip("this CPU has no target but the oldest")
    return OTHER_TARGET


def test_kv_from_a_prefill_worker_with_another_cpu_target_is_not_cached(fleet, other, alone):
    prefill = fleet.prefill(*other)
    client = fleet.client(fleet.decode(prefill=[prefill]))
    assert client.generate(PROMPT, **GREEDY, n=2).usage.remote_tokens == 99
    session = client.create_session()
    assert session.generate(PROMPT, **GREEDY).usage.remote_tokens == 99
    prefill.stop()
    assert session.fork().generate(**GREEDY).usage.cached_tokens == 111
    session.remove(90, 95)
    expect_no_trace(client, alone)


def test_kv_that_is_imported_or_taken_over_from_another_cpu_target_is_not_cached(
    fleet, other, alone, path
):
    (source,) = fleet.peers(1, *other)
    session = fleet.client(source).create_session()
    session.append(PROMPT)
    session.save(path)
    client = fleet.client(fleet.decode("--peers", source.grpc))
    (imported,) = client.import_sessions(path)
    for each in (imported, client.session(session.id)):
        assert each.generate(**GREEDY).usage.cached_tokens == 99
    expect_no_trace(client, alone)


def test_history_that_another_cpu_target_uploads_is_not_cached_by_the_prefill_worker(
    fleet, other, alone
):
    prefill = fleet.prefill()
    uploader = fleet.decode(*other, prefill=[prefill])
    session = fleet.client(uploader).create_session()
    session.append(PROMPT)
    prefill.stop()
    prefill.start()
    assert session.append(ids(40)).kv_bytes_uploaded > 0
    expect_no_trace(fleet.client(fleet.decode(prefill=[prefill])), alone)
    assert prefill.metric("cached_tokens_total") == 0
