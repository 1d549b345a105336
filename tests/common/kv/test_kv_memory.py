"""A worker's resident memory, as the kernel reports it."""

import signal

import pytest

from harness.calls import GREEDY, ids
from harness.processes import eventually
from harness.workers import remote, started

MIB = 1 << 20
TOKEN_BYTES = 1536  # of the tiny model, in f32
PROMPTS = [[i, *ids(1999)] for i in range(10, 34)]
HELD = len(PROMPTS) * 2000 * TOKEN_BYTES  # 70 MiB
HUGE_POOL = ["--kv-memory", "16GiB", "--kv-dtype", "f32", "--log-level", "error"]


def await_release(worker):
    eventually(lambda: worker.metric("kv_committed_bytes") == 0)


@pytest.mark.parametrize("layout", ["paged", "contiguous", "contiguous-by-layer"])
def test_memory_rises_with_the_tokens_held_and_falls_on_request(layout):
    with started("decode", *HUGE_POOL, "--kv-layout", layout) as worker:
        at_start = worker.memory_bytes()
        assert at_start < 100 * MIB
        with worker.client() as client:
            first = [client.generate(prompt, **GREEDY) for prompt in PROMPTS][0]
            full = worker.memory_bytes()
            assert 0.9 * HELD < full - at_start < 1.8 * HELD
            assert client.generate(PROMPTS[0], **GREEDY).usage.cached_tokens > 1900

            worker.send(signal.SIGUSR1)
            await_release(worker)
            assert full - worker.memory_bytes() > 0.9 * HELD
            again = client.generate(PROMPTS[0], **GREEDY)
    assert again.usage.cached_tokens == 0
    assert again.choices[0].token_ids == first.choices[0].token_ids


def test_both_workers_give_back_what_they_have_cached_after_the_idle_time():
    flags = [*HUGE_POOL, "--kv-idle-time", "2"]
    with (
        started("prefill", *flags) as prefill,
        started("decode", *flags, *remote(prefill)) as decode,
        decode.client() as client,
    ):
        assert client.generate(PROMPTS[0], **GREEDY).usage.remote_tokens == 1999
        await_release(prefill)
        await_release(decode)
        assert client.generate(PROMPTS[0], **GREEDY).usage.remote_tokens == 1999
