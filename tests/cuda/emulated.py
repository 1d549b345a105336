"""Worker processes on the emulated GPUs, and ways to compare them with a worker on the CPU."""

import functools

import pytest

import kvrelay
from harness.calls import ids, user
from harness.paths import BIN
from harness.processes import output_of

CPU = None
WINDOW = kvrelay.Window(sink=1, recent=3, frame_tokens=8)


@functools.cache
def back_ends():
    """What the programs were built with: "cpu", and perhaps "cuda" and "nccl"."""
    return output_of(BIN / "kvrelay", "--version").partition("back ends:")[2].strip(" )\n").split()


def need(back_end):
    if back_end not in back_ends():
        pytest.skip(f"the programs were built without {back_end}")


def emulated(name):
    """The path of that program's twin, which is linked with the emulation in place of CUDA."""
    return BIN.parent / f"test-bin/{name}-emulated"


def start(fleet, role, gpu, *flags, nccl_fault="", env=None, **options):
    """Starts a worker on that emulated GPU, or on the CPU. emulation/nccl*.cc list the faults."""
    # These workers are compared with each other, so the KV type must not follow the device.
    flags = ("--kv-dtype", "f16", "--kv-memory", "1MiB", *flags)
    launch = fleet.decode if role == "decode" else fleet.prefill
    if gpu is CPU:
        return launch(*flags, "--device", "cpu", **options)
    options |= {
        "program": emulated(f"kvrelay-{role}"),
        "env": {"KVRELAY_EMULATED_NCCL": nccl_fault, **(env or {})},
    }
    return launch(*flags, "--device", f"cuda:{gpu}", **options)


def generate(worker, prompt, **options):
    with worker.client(retry_timeout=0) as client:
        return client.generate(prompt, temperature=0, logprobs=0, **options)


def ask(worker, **options):
    """The worker's greedy reply to a fixed question."""
    question = user("Please say, in a few words of your own, who you are.")
    return generate(worker, question, **{"max_tokens": 6, **options})


def model_info(worker):
    with worker.client() as client:
        return client.model_info()


def assert_close(reply, expected):
    """Every choice has the text of the expected reply's first, and nearly its logprobs."""
    logprobs = [row.logprob for row in expected.choices[0].logprobs]
    assert logprobs
    assert reply.choices
    for choice in reply.choices:
        assert choice.text == expected.text
        assert [row.logprob for row in choice.logprobs] == pytest.approx(logprobs, abs=0.05)


def assert_remote_and_close(decode, expected, **options):
    """Asks for two choices. A prefill worker must supply the KV of all tokens but the last."""
    reply = ask(decode, n=2, **options)
    assert reply.usage.remote_tokens == reply.usage.prompt_tokens - 1, reply.usage.fallback
    assert len(reply.choices) == 2
    assert_close(reply, expected)


def assert_kv_arrives_exactly(prefill, decode, folder):
    """Has a prompt handed off, and compares the two workers' bytes."""
    with decode.client(retry_timeout=0) as client:
        session = client.create_session()
        assert session.append(ids(48)).remote_tokens == 48
        session.save(folder / "arrived", page_size=16)
    # This comes from the prefill worker's prefix cache, so nothing is computed again.
    kvrelay.save_prefill(prefill.grpc, ids(48), folder / "computed")
    assert (folder / "arrived").read_bytes() == (folder / "computed").read_bytes()
