"""The second part: how fast the GPU runs Llama 3's 8B shape in bf16."""

import dataclasses
import itertools
import json
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any

from gpu_check.checkpoints import Shape, random_prompt
from gpu_check.machine import Machine, Skip
from gpu_check.report import Step
from gpu_check.worker import Worker

NUM_RUNS = 3


@dataclasses.dataclass(frozen=True)
class Floor:
    """The least time, in seconds, that a step's work takes at the GPU's measured ceilings."""

    shape: Shape
    flops: float
    read_bytes_per_s: float

    def of_prefill(self, length: int) -> float:
        shape = self.shape
        attention = 2 * length * shape.num_attention_heads * shape.head_dim
        return shape.num_hidden_layers * length * (2 * self._layer_weights + attention) / self.flops

    def of_decode(self, num_past: float) -> float:
        """`num_past` is the total over the batch."""
        shape = self.shape
        kv = 2 * num_past * shape.num_key_value_heads * shape.head_dim
        head = shape.vocab_size * shape.hidden_size
        num_elements = shape.num_hidden_layers * (self._layer_weights + kv) + head
        return 2 * num_elements / self.read_bytes_per_s

    @property
    def _layer_weights(self) -> int:
        shape = self.shape
        heads = 2 * (shape.num_attention_heads + shape.num_key_value_heads)
        return shape.hidden_size * (heads * shape.head_dim + 3 * shape.intermediate_size)


def _bench(machine: Machine, shape: Shape, *flags: object) -> list[object]:
    model = machine.checkpoints.folder_of(shape)
    return [machine.program("kvrelay-bench"), "--device", "cuda", "--model", model, *flags]


def _measure_floor(machine: Machine) -> Floor:
    if machine.sizes.is_tiny:  # The ceilings are measured on 512 MiB.
        return Floor(machine.sizes.full, math.inf, math.inf)
    command = _bench(machine, machine.sizes.narrow, "--prompt", 16, "--generate", 2, "--json")
    result = json.loads(machine.run(*command))
    return Floor(machine.sizes.full, result["fma_peak_flops"], result["read_bytes_per_s"])


def _seconds(worker: Worker, prompts: list[list[int]], **fields: Any) -> float:
    start = time.monotonic()
    worker.complete(prompts, **fields)
    return time.monotonic() - start


def _seconds_per_token(
    worker: Worker, prompts: list[list[int]], count: int, **fields: Any
) -> float:
    """The difference between a long reply and a short one, both from the prefix cache."""
    worker.complete(prompts)
    short = _seconds(worker, prompts, max_tokens=count // 2, **fields)
    return (_seconds(worker, prompts, max_tokens=count // 2 + count, **fields) - short) / count


def _row(name: str, seconds: float, floor: float, ceiling: str) -> str:
    return f"{name:44}{1000 * seconds:9.2f} ms {floor / seconds:5.0%} of {ceiling}"


def serving(machine: Machine) -> Iterator[str]:
    """Requests over HTTP to a decode worker with default flags."""
    count, floor = machine.sizes.count, _measure_floor(machine)
    yield f"ceilings: {floor.flops / 1e12:.0f} TFLOP/s, {floor.read_bytes_per_s / 1e9:.0f} GB/s"
    seeds = itertools.count()

    def prompts(number: int, length: int) -> list[list[int]]:
        return [random_prompt(length, next(seeds)) for _ in range(number)]

    with Worker(machine, "decode", machine.sizes.full) as worker:
        yield f"{worker.log()}ready in {worker.start_seconds:.1f} s"
        for length in (count(2048), count(16384)):
            times = [_seconds(worker, prompts(1, length)) for _ in range(NUM_RUNS)]
            seconds = statistics.median(times)
            yield _row(f"prefill of {length}", seconds, floor.of_prefill(length), "cuBLAS's peak")

        short, (long,) = prompts(count(64), count(2048)), prompts(1, count(32768))
        many, num_new = prompts(count(256), count(512)), count(96)
        batches = [short[:1], short[:16], short, [long], [long, *short[1:]], many]
        for batch in batches:
            seconds = _seconds_per_token(worker, batch, num_new)
            least = floor.of_decode(sum(len(prompt) + num_new for prompt in batch))
            lengths = " and ".join(map(str, sorted({len(prompt) for prompt in batch})))
            yield _row(f"decode, {len(batch)} after {lengths}", seconds, least, "the bandwidth")
            if batch == [long]:
                turns = prompts(NUM_RUNS, count(20))
                seconds = statistics.median(_seconds(worker, [long + turn]) for turn in turns)
                name = f"{count(20)} new tokens after {len(long)}"
                yield _row(name, seconds, least, "the bandwidth")
                seconds = _seconds_per_token(worker, batch, num_new, n=count(16))
                yield _row(f"decode, {count(16)} forks of that", seconds, least, "the bandwidth")


def variants(machine: Machine) -> Iterator[str]:
    """A prompt and decode steps under each setting that chooses other code."""
    count = machine.sizes.count
    prompts = [random_prompt(count(2048), seed) for seed in range(count(64))]
    settings = [("off", ""), ("always", ""), ("off", "--overlap off"), ("off", "--kv-dtype fp8")]
    if machine.num_gpus > 1:
        settings.append(("off", "--tensor-parallel 2"))
    yield f"{'FlashInfer':12}{'flags':22}{'prefill, ms':>14}{'step of one':>14}{'step of all':>14}"
    for flashinfer, flags in settings:
        env = {"KVRELAY_FLASHINFER": flashinfer}
        with Worker(machine, "decode", machine.sizes.full, *flags.split(), env=env) as worker:
            times = [_seconds(worker, prompts[:1])]
            times += [
                _seconds_per_token(worker, each, count(96)) for each in (prompts[:1], prompts)
            ]
            yield from (line for line in worker.log().splitlines() if " warning: " in line)
        yield f"{flashinfer:12}{flags:22}" + "".join(f"{1000 * each:14.2f}" for each in times)


def formats(machine: Machine) -> Iterator[str]:
    """The engine alone with bf16, int8 and int4 weights, and copies of KV."""
    tiny = ["--tiny"] if machine.sizes.is_tiny else []
    program = machine.program("kvrelay-gpu-check")
    yield machine.run(program, *tiny, "--gtest_filter=-*", seconds=240)


def pytorch(machine: Machine) -> Iterator[str]:
    """The same shape as a graphed PyTorch loop, with PyTorch's attention."""
    if machine.sizes.is_tiny:
        raise Skip("--tiny is given")
    cases = {
        "prefill of 2048": (1, 2048, 0),
        "prefill of 16384": (1, 16384, 0),
        "decode, 1 after 2048": (1, 1, 2048),
        "decode, 16 after 2048": (16, 1, 2048),
        "decode, 64 after 2048": (64, 1, 2048),
        "decode, 1 after 32768": (1, 1, 32768),
        "decode, 256 after 512": (256, 1, 512),
    }
    question = {"shape": dataclasses.asdict(machine.sizes.full), "cases": cases}
    for name, milliseconds in machine.ask_pytorch("pytorch_peers", question).items():
        yield f"{name:44}{milliseconds:9.2f} ms"


def profile(machine: Machine) -> Iterator[str]:
    """Nsight Compute's counters for the attention of a prompt, and then of a decode step."""
    if machine.sizes.is_tiny:
        raise Skip("--tiny is given")
    shape = dataclasses.replace(machine.sizes.shallow, num_hidden_layers=2, vocab_size=1024)
    bench = _bench(machine, shape, "--prompt", 16384, "--prefill-chunk", 16384)
    bench += ["--generate", 1, "--repeat", 1]
    metrics = "gpu__time_duration.sum,dram__throughput.avg.pct_of_peak_sustained_elapsed,"
    metrics += "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"
    command = [machine.tool("ncu"), "--clock-control", "none", "--kernel-name", "regex:Attend"]
    output = machine.run(*command, "--metrics", metrics, "--print-summary", "per-kernel", *bench)
    yield from (line for line in output.splitlines() if "Attend" in line or "__" in line)


STEPS: list[Step] = [serving, variants, formats, pytorch, profile]
