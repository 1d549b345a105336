"""Rates, ratios and shares of the ceilings, from the saved rounds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .cases import Case
from .engines import Figures, Kvrelay
from .samples import Round, Samples
from .speed import rate
from .system import BenchError


@dataclass(frozen=True)
class Row:
    case: Case
    rates: dict[str, list[float]]  # by engine; one that has not run is absent
    variants: dict[str, str]  # by peer
    ratios: list[float]  # kvrelay's speed over that of the fastest peer, within each round
    share: float  # of the ceiling that kvrelay comes closest to
    ceiling: str

    def median(self, engine: str) -> float:
        return statistics.median(self.rates[engine])


@dataclass(frozen=True)
class Summary:
    engines: list[str]
    rows: list[Row]
    peak_ops_per_s: dict[str, float]  # by instruction
    read_bytes_per_s: float
    num_sittings: int


def summarize(samples: Samples, engines: list[str], cases: Sequence[Case]) -> Summary | None:
    """Covers the cases that have a round. Ceilings are the best seen in any of them."""
    rounds = {case: found for case in cases if (found := samples.rounds(case))}
    every_round = [each for found in rounds.values() for each in found]
    if not every_round:
        return None
    peaks: dict[str, float] = {}
    for each in every_round:
        instruction = _instruction(each.ours)
        peaks[instruction] = max(peaks.get(instruction, 0), each.ours["fma_peak_flops"])
    reads = max(each.ours["read_bytes_per_s"] for each in every_round)
    rows = [_row(case, found, engines, peaks, reads) for case, found in rounds.items()]
    return Summary(engines, rows, peaks, reads, len({each.sitting for each in every_round}))


def _instruction(figures: Figures) -> str:
    if "peak_instruction" not in figures:
        raise BenchError("kvrelay-bench reports no peak_instruction; rebuild the programs in --bin")
    return str(figures["peak_instruction"])


def _row(
    case: Case, rounds: list[Round], engines: list[str], peaks: dict[str, float], reads: float
) -> Row:
    def achieved(share: str, ceiling: str) -> float:
        return statistics.median(float(each.ours[share] * each.ours[ceiling]) for each in rounds)

    instruction = _instruction(rounds[0].ours)
    ops = achieved(f"{case.phase}_share_of_fma", "fma_peak_flops")
    shares = [(ops / peaks[instruction], instruction)]
    if case.phase == "decode":
        shares.append((achieved("decode_share_of_bandwidth", "read_bytes_per_s") / reads, "reads"))

    variants = {name: rounds[0].peers[name].variant for name in engines if name in rounds[0].peers}
    rates = {Kvrelay.name: [rate(each.ours, case.phase) for each in rounds]}
    for name in variants:
        rates[name] = [each.peers[name].tokens_per_s for each in rounds if name in each.peers]
    ratios = [
        rate(each.ours, case.phase) / max(peer.tokens_per_s for peer in each.peers.values())
        for each in rounds
        if each.peers
    ]
    return Row(case, rates, variants, ratios, *max(shares))
