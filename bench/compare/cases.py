"""What is measured."""

from dataclasses import dataclass
from typing import Literal

Phase = Literal["prefill", "decode"]

# Each value of kvrelay's --weights, with the peers' type that it is set against.
PEER_TYPES = {"auto": "F16", "int8": "Q8_0", "int4": "Q4_0"}


@dataclass(frozen=True)
class Workload:
    """One run of a program: `batch` prompts, then `generate` decode steps over all of them."""

    weights: str
    prompt: int
    generate: int
    batch: int = 1

    def __str__(self) -> str:
        return f"{self.weights} {self.batch} x ({self.prompt} + {self.generate})"


@dataclass(frozen=True)
class Case:
    """One phase of a workload. Cases with equal workloads come from the same run."""

    name: str
    title: str
    phase: Phase
    workload: Workload


_LONG = Workload("auto", 4096, 32)
_BATCHED = "decode, batch 16, 512 in context each"

CASES = [
    Case("16bit-prefill", "16-bit, prefill 512", "prefill", Workload("auto", 512, 1)),
    Case("16bit-prefill-long", "16-bit, prefill 4,096", "prefill", _LONG),
    Case("16bit-decode", "16-bit, decode, batch 1", "decode", Workload("auto", 16, 64)),
    Case("16bit-decode-long", "16-bit, decode, batch 1, 4,096 in context", "decode", _LONG),
    Case("16bit-decode-batch", f"16-bit, {_BATCHED}", "decode", Workload("auto", 512, 16, 16)),
    Case("int8-prefill", "int8, prefill 512", "prefill", Workload("int8", 512, 1)),
    Case("int8-decode", "int8, decode, batch 1", "decode", Workload("int8", 16, 64)),
    Case("int8-decode-batch", f"int8, {_BATCHED}", "decode", Workload("int8", 512, 16, 16)),
    Case("int4-decode", "int4, decode, batch 1", "decode", Workload("int4", 16, 64)),
]
