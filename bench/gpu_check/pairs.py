"""The third part: a prefill worker and a decode worker, both on GPU 0."""

import contextlib
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpu_check.checkpoints import random_prompt
from gpu_check.machine import Machine, expect
from gpu_check.report import Step
from gpu_check.worker import ROUNDING_TOLERANCE, Worker, distance, logprobs_of

LINK_SECONDS = 90


@contextlib.contextmanager
def _pair(machine: Machine, transport: str) -> Iterator[tuple[Worker, Worker]]:
    def start(role: str, *flags: object) -> Worker:
        # Under different host ids, NCCL accepts two ranks on one GPU, and joins them by sockets.
        env = {"NCCL_HOSTID": role, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        flags += ("--transport", transport, "--gpu-memory", "45%")
        return Worker(machine, role, machine.sizes.shallow, *flags, env=env)

    with (
        start("prefill") as prefill,
        start("decode", "--prefill", prefill.grpc, "--remote-prefill-min", 0) as decode,
    ):
        yield prefill, decode


def _ask(machine: Machine, decode: Worker, length: int) -> Any:
    """Sends a new prompt, and checks the reply against the decode worker's own computation."""
    prompt = random_prompt(machine.sizes.count(length), seed=time.monotonic_ns())
    reply = decode.generate(prompt, machine.sizes.count(32))
    choice = reply["choices"][0]
    expected = decode.score(prompt + choice["token_ids"])[len(prompt) - 1 :]
    error = distance(logprobs_of(choice), expected)
    expect(error < ROUNDING_TOLERANCE, f"the logprobs after a hand-off are off by {error:.3f}")
    return reply


def _hand_off(machine: Machine, decode: Worker, length: int) -> str:
    reply = _ask(machine, decode, length)
    usage, timing = reply["usage"], reply["timing"]
    expect(usage["remote_tokens"] == usage["prompt_tokens"] - 1, f"it fell back: {usage}")
    return (
        f"{usage['prompt_tokens']} tokens, {usage['kv_bytes_received'] / 1e6:.0f} MB of KV: the "
        f"first token took {timing['first_token_ms']:.0f} ms, of which the transfer alone "
        f"{timing['transfer_ms']:.0f}"
    )


def _await_link(machine: Machine, decode: Worker) -> str:
    """Sends prompts until NCCL carries one."""
    start, num_bytes, slowest = time.monotonic(), decode.metric("nccl_bytes_total"), 0.0
    while decode.metric("nccl_bytes_total") == num_bytes:
        expect(time.monotonic() < start + LINK_SECONDS, "NCCL has carried no KV")
        slowest = max(slowest, _ask(machine, decode, 1024)["timing"]["first_token_ms"])
    return (
        f"NCCL carried KV after {time.monotonic() - start:.1f} s; until then the slowest first "
        f"token took {slowest:.0f} ms"
    )


def _interrupt(machine: Machine, prefill: Worker, decode: Worker, number: signal.Signals) -> str:
    """Signals the prefill worker as soon as the first KV of a long prompt has arrived."""
    num_bytes = decode.metric("nccl_bytes_total")
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(_ask, machine, decode, 16384)
        while decode.metric("nccl_bytes_total") == num_bytes and not asked.done():
            time.sleep(0.001)
        prefill.process.send_signal(number)
        reply = asked.result()
    usage = reply["usage"]
    return (
        f"{number.name} after {usage['remote_tokens']} of {usage['prompt_tokens']} tokens: the "
        f"right reply began after {reply['timing']['first_token_ms']:.0f} ms"
    )


def grpc(machine: Machine) -> Iterator[str]:
    """Hand-offs over gRPC."""
    with _pair(machine, "grpc") as (_, decode):
        for length in (2048, 2048, 16384):
            yield _hand_off(machine, decode, length)


def nccl(machine: Machine) -> Iterator[str]:
    """Hand-offs over NCCL's sockets, whose speed means nothing, and a peer that stops in one."""
    with _pair(machine, "nccl") as (prefill, decode):
        yield f"ready in {prefill.start_seconds:.1f} and {decode.start_seconds:.1f} s"
        yield _await_link(machine, decode)
        over_grpc = decode.metric("kv_bytes_received_total") - decode.metric("nccl_bytes_total")
        for length in (2048, 16384):
            yield _hand_off(machine, decode, length)
        over_nccl = decode.metric("nccl_bytes_total")
        expect(
            decode.metric("kv_bytes_received_total") == over_grpc + over_nccl,
            "some of that KV went over gRPC",
        )
        expect(decode.metric("nccl_failures_total") == 0, "a communicator has failed")

        yield _interrupt(machine, prefill, decode, signal.SIGSTOP)
        prefill.process.send_signal(signal.SIGCONT)
        yield _await_link(machine, decode)
        yield _interrupt(machine, prefill, decode, signal.SIGKILL)
        yield decode.log()


STEPS: list[Step] = [grpc, nccl]
