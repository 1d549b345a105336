"""What is measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

Phase = Literal["prefill", "decode"]

# The type of a GGUF file that kvrelay reads too, so that all engines have the very same weights.
SHARED_GGUF = "Q4_K_M"


@dataclass(frozen=True)
class Workload:
    """One run of a program: `batch` prompts, then `generate` decode steps over all of them."""

    weights: str  # A value of kvrelay's --weights, or SHARED_GGUF.
    prompt: int
    generate: int
    batch: int = 1


@dataclass(frozen=True)
class Case:
    """One phase of a workload. Cases with equal workloads come from the same run."""

    name: str
    title: str
    phase: Phase
    workload: Workload


_SHORT, _LONG = Workload("auto", 512, 32), Workload("auto", 4096, 32)
_INT8, _INT4 = Workload("int8", 512, 32), Workload("int4", 512, 32)
_GGUF = Workload(SHARED_GGUF, 512, 32)
_BATCHED = "decode after 512, batch 16"

DEFAULT_CASES = [
    Case("16bit-prefill", "16-bit, prefill 512", "prefill", _SHORT),
    Case("16bit-prefill-long", "16-bit, prefill 4,096", "prefill", _LONG),
    Case("int8-prefill", "int8, prefill 512", "prefill", _INT8),
    Case("16bit-decode", "16-bit, decode after 512", "decode", _SHORT),
    Case("16bit-decode-long", "16-bit, decode after 4,096", "decode", _LONG),
    Case("16bit-decode-batch", f"16-bit, {_BATCHED}", "decode", Workload("auto", 512, 16, 16)),
    Case("int8-decode", "int8, decode after 512", "decode", _INT8),
    Case("int4-decode", "int4, decode after 512", "decode", _INT4),
]
CASES = [
    *DEFAULT_CASES,
    Case("int8-decode-batch", f"int8, {_BATCHED}", "decode", Workload("int8", 512, 16, 16)),
    Case("gguf-prefill", f"{SHARED_GGUF}, prefill 512", "prefill", _GGUF),
    Case("gguf-decode", f"{SHARED_GGUF}, decode after 512", "decode", _GGUF),
]


def by_workload(cases: Sequence[Case]) -> list[list[Case]]:
    """Groups the cases that one run serves."""
    workloads = dict.fromkeys(case.workload for case in cases)
    return [[case for case in cases if case.workload == workload] for workload in workloads]


def shortest_run(cases: Sequence[Case]) -> Workload:
    """The workload that the cases share, with one decode step if none of them times decode."""
    workload = cases[0].workload
    return workload if any(c.phase == "decode" for c in cases) else replace(workload, generate=1)
