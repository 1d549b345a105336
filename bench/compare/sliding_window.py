"""How much KV a pair holds and ships for a model with a sliding window."""

import contextlib
import json
import random
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from .models import Shape, random_checkpoint
from .report import paragraph, table
from .system import BenchError, run, say, started

NUM_TOKENS = 16_000
NUM_GENERATED = 32
HEAD_DIM = 256
SLOT_BYTES = 2 * HEAD_DIM * 2  # a key and a value of one head, in bf16
POOL_FACTOR = 1.1
MIB = 1 << 20


@dataclass(frozen=True)
class Layout:
    """Which layers of a published model have a window."""

    name: str
    layers: int
    window: int
    global_period: int  # Every layer at this interval attends to all tokens. 0 if none does.

    def shape(self) -> Shape:
        """Ratios do not depend on the width, so the model is narrow."""
        return Shape(
            self.layers, hidden=64, heads=1, kv_heads=1, head_dim=HEAD_DIM, mlp=64, vocab=1024,
            window=self.window, global_period=self.global_period,
        )  # fmt: skip

    def needed_bytes(self) -> int:
        num_global = self.layers // self.global_period if self.global_period else 0
        return (num_global * NUM_TOKENS + (self.layers - num_global) * self.window) * SLOT_BYTES


LAYOUTS = [
    Layout("Gemma 3 1B", layers=26, window=512, global_period=6),
    Layout("Gemma 3 4B", layers=34, window=1024, global_period=6),
    Layout("gpt-oss-20b", layers=24, window=128, global_period=2),
    Layout("Mistral 7B v0.1", layers=32, window=4096, global_period=0),
]


@dataclass
class Worker:
    grpc: str
    http: str
    most_pages: float = 0
    most_committed_bytes: float = 0

    def sample(self) -> None:
        with build_opener(ProxyHandler({})).open(f"http://{self.http}/metrics") as reply:
            values = dict(re.findall(r"^kvrelay_(\S+) (\S+)$", reply.read().decode(), re.M))
        self.most_pages = max(self.most_pages, float(values['kv_pages{state="in_use"}']))
        committed = float(values["kv_committed_bytes"])
        self.most_committed_bytes = max(self.most_committed_bytes, committed)


@contextlib.contextmanager
def start(program: Path, *flags: object) -> Iterator[Worker]:
    command = [program, "--listen", "127.0.0.1:0", "--log-level", "error", *flags]
    with started(command, stderr=subprocess.STDOUT) as process:
        line = next(process.stdout or iter([]), "")
        if not (ready := re.search(r"grpc=(\S+) http=(\S+)", line)):
            raise BenchError(f"{program.name} did not start: {line}")
        yield Worker(ready[1], ready[2])


def measure_layout(layout: Layout, programs: Path, folder: Path, threads: int) -> list[str]:
    """Returns a row of the table."""
    needed = layout.needed_bytes()
    flags = ["--model", folder, "--threads", threads, "--device", "cpu", "--kv-dtype", "bf16"]
    flags += ["--kv-memory", f"{int(POOL_FACTOR * needed) // 1024}KiB"]
    ids = random.Random(0).choices(range(1024), k=NUM_TOKENS - NUM_GENERATED)
    with (
        start(programs / "kvrelay-prefill", *flags) as prefill,
        start(
            programs / "kvrelay-decode",
            *flags,
            *("--prefill", prefill.grpc, "--remote-prefill-min", 0, "--state-dir", "off"),
        ) as decode,
        ThreadPoolExecutor(1) as background,
    ):
        command = [programs / "kvrelay", "generate", "--target", decode.grpc, "--json"]
        command += ["--ignore-eos", "--max-tokens", NUM_GENERATED]
        reply = background.submit(run, *command, "--token-ids", ",".join(map(str, ids)))
        while not reply.done():
            prefill.sample()
            decode.sample()
            time.sleep(0.005)
        usage = json.loads(reply.result().stdout)["usage"]
    if (usage["remote_tokens"], usage["completion_tokens"]) != (len(ids) - 1, NUM_GENERATED):
        raise BenchError(f"the prompt was not handed off, or its answer was cut short: {usage}")

    token_bytes = layout.layers * SLOT_BYTES
    sizes = [
        NUM_TOKENS * token_bytes,
        int(usage["kv_bytes_received"]),
        *(worker.most_pages * 16 * token_bytes for worker in (prefill, decode)),
        *(worker.most_committed_bytes for worker in (prefill, decode)),
    ]
    return [layout.name, f"{needed / MIB:.1f} MiB", *(f"{size / needed:.3f}" for size in sizes)]


def measure_windows(programs: Path, tokenizer: Path, cache: Path, threads: int) -> str:
    """Returns the report. The models get the tokenizer of the checkpoint in `tokenizer`."""
    rows = [["Layers of", "Needed", "All KV", "Shipped", "Held, prefill", "Held, decode"]]
    rows[0] += ["Committed, prefill", "Committed, decode"]
    for layout in LAYOUTS:
        say(f"handing off {NUM_TOKENS:,} tokens with the layers of {layout.name}")
        folder = random_checkpoint(layout.shape(), cache)
        shutil.copy(tokenizer / "tokenizer.json", folder)
        rows.append(measure_layout(layout, programs, folder, threads))
    note = (
        f"One sequence of {NUM_TOKENS:,} tokens, in pools of {POOL_FACTOR} times what its windows "
        "and global layers need. The other columns are multiples of that need, at their highest."
    )
    return f"{table(rows)}\n\n{paragraph(note)}"
