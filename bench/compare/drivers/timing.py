"""What the drivers share: timing an engine step by step, and answering scripts/bench.

A driver takes a `Setup` as its argument, reads one workload from each line of its input, and
answers each with one line of rates. All three are JSON.
"""

import json
import os
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

WARM_UP_TOKENS = 512


@dataclass(frozen=True)
class Setup:
    folder: str
    threads: int
    settings: dict[str, Any]  # In the engine's own terms.
    vocab_size: int
    max_context: int  # The longest sequence of any workload.
    pool_tokens: int  # What the KV cache must hold.
    kv_bytes_per_token: int  # At 16 bits.
    max_batch: int
    state_bytes_per_sequence: int  # Room for a hybrid's recurrent states, and otherwise 0.


class SteppedEngine(Protocol):
    def submit(self, prompt: list[int], num_new_tokens: int) -> None:
        """Queues a greedy request that ignores the end-of-sequence token."""

    def step(self) -> int:
        """Runs one step, and returns how many tokens it generated."""

    def is_busy(self) -> bool: ...


def time_workload(
    engine: SteppedEngine, vocab_size: int, prompt: int, generate: int, batch: int
) -> dict[str, float]:
    """As in kvrelay-bench, prefill ends at every prompt's first token, and decode is the rest."""
    for _ in range(batch):
        engine.submit(random.choices(range(vocab_size), k=prompt), generate + 1)
    start = time.perf_counter()
    num_first_tokens = 0
    while num_first_tokens < batch and engine.is_busy():
        num_first_tokens += engine.step()
    prefilled = time.perf_counter()
    steps = [engine.step() for _ in range(generate) if engine.is_busy()]
    decoded = time.perf_counter()
    if num_first_tokens != batch or steps != [batch] * generate or engine.is_busy():
        sys.exit(
            f"expected {batch} first tokens, then {generate} steps of {batch} tokens; the engine "
            f"gave {num_first_tokens}, then {steps}. Its scheduler must not split the batch"
        )
    return {
        "prefill_tokens_per_s": batch * prompt / (prefilled - start),
        "decode_tokens_per_s": batch * generate / (decoded - prefilled),
    }


def serve(load: Callable[[Setup], SteppedEngine]) -> None:
    # Engines log to standard output, so the answers keep that stream to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    setup = Setup(**json.loads(sys.argv[1]))
    engine = load(setup)
    warm_batches = set()
    for line in sys.stdin:
        workload = json.loads(line)
        batch = workload["batch"]
        if batch not in warm_batches:  # Engines pack weights and compile kernels on first use.
            time_workload(engine, setup.vocab_size, WARM_UP_TOKENS // batch, 2, batch)
            warm_batches.add(batch)
        else:  # Mapped weights can be paged out while other engines run.
            # vLLM's recurrent layers fail on a prompt of one token.
            time_workload(engine, setup.vocab_size, prompt=4, generate=1, batch=batch)
        start, cpu_start = time.perf_counter(), time.process_time()
        rates = time_workload(engine, setup.vocab_size, **workload)
        num_cores = (time.process_time() - cpu_start) / (time.perf_counter() - start)
        if num_cores > setup.threads + 0.5:
            sys.exit(f"the engine kept {num_cores:.1f} cores busy, with --threads {setup.threads}")
        _wait_until_idle()
        print(json.dumps(rates), file=answers, flush=True)


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would slow the next engine."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.05)
        if time.process_time() - before < 0.002:
            return
    sys.exit("the engine uses the CPU while idle, which would slow the other engines")
