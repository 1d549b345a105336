"""Takes interleaved speed samples, saves each as it comes, and summarises them."""

import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from .cases import Case, Workload
from .engines import Engine, Figures, Kvrelay
from .system import replacing, say

# A peer below this share of another peer's speed cannot set a ratio, so it is not run again.
OUTCLASSED = 0.6


@dataclass(frozen=True)
class Sample:
    engine: str
    build: str
    workload: str
    sitting: float  # When the run of scripts/bench that took it began.
    figures: Figures


class Samples:
    """The figures of one model and thread count. The file is rewritten after every sample."""

    def __init__(self, path: Path, engines: Sequence[Engine], resume: bool) -> None:
        self._path = path
        self._sitting = time.time()
        saved = json.loads(path.read_text()) if resume and path.exists() else []
        self._samples = [Sample(**fields) for fields in saved]
        self._builds = {engine.name: engine.build for engine in engines}

    def add(self, engine: Engine, workload: Workload, figures: Figures) -> None:
        self._samples.append(
            Sample(engine.name, engine.build, str(workload), self._sitting, figures)
        )
        with replacing(self._path) as partial:
            partial.write_text(json.dumps([asdict(sample) for sample in self._samples], indent=1))

    def of(self, engine: str, workload: Workload) -> list[Sample]:
        """Leaves out what another build of the engine measured."""
        key = (engine, self._builds[engine], str(workload))
        return [s for s in self._samples if (s.engine, s.build, s.workload) == key]

    def rates(self, engine: str, case: Case) -> list[float]:
        return [s.figures[f"{case.phase}_tokens_per_s"] for s in self.of(engine, case.workload)]


def measure(
    samples: Samples, engines: Sequence[Engine], cases: Sequence[Case], rounds: int
) -> None:
    """Takes the samples that are missing. The engines take turns at going first."""
    for index in range(rounds):
        first = index % len(engines)
        for workload in dict.fromkeys(case.workload for case in cases):
            served = [case for case in cases if case.workload == workload]
            for engine in [*engines[first:], *engines[:first]]:
                if len(samples.of(engine.name, workload)) > index:
                    continue
                if all(_is_outclassed(samples, engine, engines, case) for case in served):
                    continue
                start = time.monotonic()
                samples.add(engine, workload, engine.measure(workload))
                rates = ", ".join(
                    f"{case.name} {samples.rates(engine.name, case)[-1]:.1f}" for case in served
                )
                seconds = time.monotonic() - start
                say(f"round {index + 1}/{rounds}, {engine.name}: {rates} ({seconds:.0f} s)")


def _is_outclassed(samples: Samples, engine: Engine, engines: Sequence[Engine], case: Case) -> bool:
    own = samples.rates(engine.name, case)
    peers = [samples.rates(other.name, case) for other in engines if other.name != Kvrelay.name]
    return (
        engine.name != Kvrelay.name
        and bool(own)
        and any(max(own) < OUTCLASSED * statistics.median(rates) for rates in peers if rates)
    )


@dataclass(frozen=True)
class Row:
    case: Case
    rates: dict[str, list[float]]  # by engine; one that has not run is absent
    share: float  # of the ceiling that kvrelay comes closest to
    ceiling: str

    def median(self, engine: str) -> float:
        return statistics.median(self.rates[engine])

    @property
    def ratio(self) -> float | None:
        """Returns kvrelay's speed divided by that of the fastest peer."""
        peers = [self.median(engine) for engine in self.rates if engine != Kvrelay.name]
        return self.median(Kvrelay.name) / max(peers) if peers else None


@dataclass(frozen=True)
class Summary:
    engines: list[str]
    rows: list[Row]
    fma_peak_flops: float
    read_bytes_per_s: float
    num_sittings: int


def summarize(samples: Samples, engines: list[str], cases: Sequence[Case]) -> Summary | None:
    """Covers the cases that kvrelay has run. Ceilings are the best seen in any of them."""
    ours = {case: [s.figures for s in samples.of(Kvrelay.name, case.workload)] for case in cases}
    ours = {case: runs for case, runs in ours.items() if runs}
    if not ours:
        return None
    best = {
        ceiling: max(figures[ceiling] for runs in ours.values() for figures in runs)
        for ceiling in ("fma_peak_flops", "read_bytes_per_s")
    }

    def share(case: Case, key: str, ceiling: str) -> float:
        return statistics.median(run[key] * run[ceiling] for run in ours[case]) / best[ceiling]

    rows = []
    for case in ours:
        shares = [(share(case, f"{case.phase}_share_of_fma", "fma_peak_flops"), "FMA")]
        if case.phase == "decode":
            shares.append((share(case, "decode_share_of_bandwidth", "read_bytes_per_s"), "reads"))
        rates = {name: found for name in engines if (found := samples.rates(name, case))}
        rows.append(Row(case, rates, *max(shares)))
    sittings = {
        s.sitting for name in engines for case in ours for s in samples.of(name, case.workload)
    }
    return Summary(engines, rows, best["fma_peak_flops"], best["read_bytes_per_s"], len(sittings))
