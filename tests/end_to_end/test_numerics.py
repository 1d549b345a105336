"""Workers of one numerics id stand in for each other. Other KV serves only its own request."""

import pytest

from harness.calls import GREEDY, answer_of, ids
from harness.proxies import ByteProxy

PROMPT = ids(100)
OTHER = ("--activations", "f32", "--kv-dtype", "bf16")  # Only its numerics id is not the default.


def logprobs_of(client, prompt):
    return client.generate(prompt, **GREEDY, logprobs=3).choices[0].logprobs


def expect_no_trace(client, alone):
    """With nothing of the prompt in its prefix cache, it answers as a fresh worker does."""
    before = client.cache_stats().cached_tokens
    assert logprobs_of(client, PROMPT[:33]) == logprobs_of(alone, PROMPT[:33])
    assert client.cache_stats().cached_tokens == before


def test_kv_from_a_prefill_worker_with_other_numerics_is_not_cached(fleet, alone):
    prefill = fleet.prefill(*OTHER)
    client = fleet.client(fleet.decode(prefill=[prefill]))
    assert client.generate(PROMPT, **GREEDY, n=2).usage.remote_tokens == 99
    session = client.create_session()
    assert session.generate(PROMPT, **GREEDY).usage.remote_tokens == 99
    prefill.stop()
    assert session.fork().generate(**GREEDY).usage.cached_tokens == 111
    session.remove(90, 95)
    expect_no_trace(client, alone)


def test_kv_that_is_imported_or_taken_over_from_other_numerics_is_not_cached(fleet, alone, path):
    (source,) = fleet.peers(1, *OTHER)
    session = fleet.client(source).create_session()
    session.append(PROMPT)
    session.save(path)
    client = fleet.client(fleet.decode("--peers", source.grpc))
    (imported,) = client.import_sessions(path)
    for each in (imported, client.session(session.id)):
        assert each.generate(**GREEDY).usage.cached_tokens == 99
    expect_no_trace(client, alone)


def test_history_that_a_worker_with_other_numerics_uploads_is_not_cached_by_the_prefill_worker(
    fleet, alone
):
    prefill = fleet.prefill()
    uploader = fleet.decode(*OTHER, prefill=[prefill])
    session = fleet.client(uploader).create_session()
    session.append(PROMPT)
    prefill.stop()
    prefill.start()
    assert session.append(ids(40)).kv_bytes_uploaded > 0
    expect_no_trace(fleet.client(fleet.decode(prefill=[prefill])), alone)
    assert prefill.metric("cached_tokens_total") == 0


@pytest.fixture
def avx2(alone):
    """The flags of a worker on another instruction set than `alone`."""
    if "avx512" not in alone.model_info().placement[0].device:
        pytest.skip("this CPU's best target is not AVX-512")
    return ("--cpu-target", "avx2")


def test_a_stream_resumes_on_another_instruction_set_with_the_same_tokens(fleet, alone, avx2):
    first, second = fleet.decode(), fleet.decode(*avx2)
    link = fleet.enter_context(ByteProxy(first))
    link.plan("cut", 4000)
    options = {"seed": 1, "max_tokens": 300, "ignore_eos": True, "logprobs": 2}
    answer = answer_of(fleet.client(link, second).stream(PROMPT, **options))
    assert answer == answer_of(alone.generate(PROMPT, **options))
    assert second.metric("requests_ended_total", outcome="ok") == 1


def test_kv_from_another_instruction_set_is_cached_and_changes_no_bit(fleet, alone, avx2):
    prefill = fleet.prefill(*avx2)
    client = fleet.client(fleet.decode(prefill=[prefill]))
    assert client.generate(PROMPT, **GREEDY).usage.remote_tokens == 99
    prefill.stop()
    assert client.generate(PROMPT, **GREEDY).usage.cached_tokens == 96
    assert logprobs_of(client, PROMPT) == logprobs_of(alone, PROMPT)


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ((), "-bf16/weights-auto/kv-bf16"),
        (("--activations", "f32"), "-f32/weights-auto/kv-f16"),
        (("--kv-dtype", "f32"), "-f32/weights-auto/kv-f32"),
        (("--kv-dtype", "f32", "--activations", "bf16"), "-bf16/weights-auto/kv-f32"),
        (("--weights", "int8"), "-bf16/weights-int8/kv-f16"),
    ],
)
def test_auto_chooses_the_types_of_a_bf16_models_activations_and_kv(fleet, flags, ending):
    assert fleet.client(fleet.decode(*flags)).model_info().numerics_id.endswith(ending)
