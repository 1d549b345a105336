"""Finds each peer's fastest variants, then times the engines in alternating rounds."""

import time
from collections.abc import Sequence
from dataclasses import replace

from .cases import Case, Phase, Workload, by_workload, shortest_run
from .engines import Figures, Kvrelay, Peer
from .samples import PeerRate, Samples
from .system import say

# A peer below this share of another peer's speed cannot set a ratio, so it is not run again.
OUTCLASSED = 0.6
TRIAL = Workload("auto", prompt=512, generate=16)
# One trial can be a fifth off, so variants that reach this share of the best take turns again.
CONTENDING = 0.75
TRIAL_PASSES = 4
TRIAL_SECONDS = 60  # No further pass begins after this. A long trial is less noisy anyway.


def rate(figures: Figures, phase: Phase) -> float:
    return float(figures[f"{phase}_tokens_per_s"])


def measure(
    samples: Samples, ours: Kvrelay, peers: Sequence[Peer], cases: Sequence[Case], rounds: int
) -> None:
    """Takes the trials and rounds that are missing. The engines take turns at going first."""
    for weights in dict.fromkeys(case.workload.weights for case in cases):
        phases = {case.phase for case in cases if case.workload.weights == weights}
        if any(case.workload.weights == weights and case.workload.batch > 1 for case in cases):
            phases.add("prefill")  # A batch multiplies several rows at once, as prefill does.
        for peer in peers:
            if len(peer.variants(weights)) > 1 and phases - samples.winners(peer, weights).keys():
                _run_trials(samples, peer, weights, sorted(phases, reverse=True))

    engines: list[Kvrelay | Peer] = [ours, *peers]
    for index in range(rounds):
        first = index % len(engines)
        for group in by_workload(cases):
            if missing := [case for case in group if len(samples.rounds(case)) == index]:
                order = [*engines[first:], *engines[:first]]
                _run_round(samples, order, missing, f"round {index + 1}/{rounds}")


def _run_trials(samples: Samples, peer: Peer, weights: str, phases: list[Phase]) -> None:
    workload = replace(TRIAL, weights=weights, generate=TRIAL.generate if "decode" in phases else 1)
    best: dict[Phase, dict[str, float]] = {phase: {} for phase in phases}

    def contends(variant: str) -> bool:
        return any(rates[variant] >= CONTENDING * max(rates.values()) for rates in best.values())

    variants, deadline = peer.variants(weights), time.monotonic() + TRIAL_SECONDS
    for _ in range(TRIAL_PASSES):
        for variant in variants:
            start = time.monotonic()
            figures = peer.measure(workload, variant)
            _log(f"trial, {peer.name} ({variant})", figures, {p: p for p in phases}, start)
            for phase, rates in best.items():
                rates[variant] = max(rates.get(variant, 0), rate(figures, phase))
        variants = list(filter(contends, variants))
        if len(variants) == 1 or time.monotonic() > deadline:
            break
    winners = {phase: max(rates, key=rates.__getitem__) for phase, rates in best.items()}
    for loser in set(peer.variants(weights)) - set(winners.values()):
        peer.unload(loser)
    for phase, winner in winners.items():
        samples.add_trial(peer, weights, phase, winner)


def _run_round(
    samples: Samples, order: Sequence[Kvrelay | Peer], cases: Sequence[Case], label: str
) -> None:
    """The cases share a workload, so a variant that serves several of them runs once."""
    ours: Figures = {}
    best: dict[Case, dict[str, PeerRate]] = {case: {} for case in cases}
    for engine in order:
        if isinstance(engine, Kvrelay):
            start = time.monotonic()
            ours = engine.measure(shortest_run(cases))
            _log(f"{label}, {engine.name}", ours, {c.name: c.phase for c in cases}, start)
            continue
        wanted = {case: _variants_to_run(samples, engine, case) for case in cases}
        for variant in dict.fromkeys(v for variants in wanted.values() for v in variants):
            served = [case for case in cases if variant in wanted[case]]
            start = time.monotonic()
            figures = engine.measure(shortest_run(served), variant)
            columns = {case.name: case.phase for case in served}
            _log(f"{label}, {engine.name} ({variant})", figures, columns, start)
            for case in served:
                new = PeerRate(rate(figures, case.phase), variant)
                old = best[case].get(engine.name, new)
                best[case][engine.name] = max(old, new, key=lambda each: each.tokens_per_s)
    for case in cases:
        samples.add_round(case, ours, best[case])


def _variants_to_run(samples: Samples, peer: Peer, case: Case) -> list[str]:
    """A case's first round tries the winners of all trials, and later rounds keep the best."""
    rounds = samples.rounds(case)
    if not rounds:
        winners = samples.winners(peer, case.workload.weights)
        return list(winners.values()) or peer.variants(case.workload.weights)
    entries = [each.peers for each in rounds if peer.name in each.peers]
    if any(
        rates[peer.name].tokens_per_s >= OUTCLASSED * max(r.tokens_per_s for r in rates.values())
        for rates in entries
    ):
        return [entries[0][peer.name].variant]
    return []


def _log(label: str, figures: Figures, columns: dict[str, Phase], start: float) -> None:
    rates = ", ".join(f"{name} {rate(figures, phase):.1f}" for name, phase in columns.items())
    say(f"{label}: {rates} ({time.monotonic() - start:.0f} s)")
