"""Results as Markdown, and their place in the docs."""

import re
import statistics
import textwrap
from pathlib import Path

from .quality import Quality
from .speed import OUTCLASSED
from .summary import Summary
from .system import BenchError


def paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def speed_report(summary: Summary) -> str:
    has_peers = len(summary.engines) > 1
    rounds = max(len(rates) for row in summary.rows for rates in row.rates.values())
    lines = [["Case", *summary.engines, *(["Ratio"] if has_peers else []), "Share of the limit"]]
    for row in summary.rows:
        cells = [_rate(row.rates.get(engine, []), rounds) for engine in summary.engines]
        if has_peers:
            cells.append(_ratio(row.ratios))
        lines.append([row.case.title, *cells, f"{row.share:.0%} of {row.ceiling}"])

    peaks = [f"{ops / 1e9:,.0f} Gop/s in {name}" for name, ops in summary.peak_ops_per_s.items()]
    notes = [
        f"Tokens per second: the median of {_count(rounds, 'round')}, then the lowest and highest.",
        f"The ceilings were {', '.join(peaks)} and {summary.read_bytes_per_s / 1e9:.1f} GB/s of "
        "reads.",
    ]
    if has_peers:
        notes.append("The ratio is taken within each round, against that round's fastest peer.")
    if any(len(rates) < rounds for row in summary.rows for rates in row.rates.values()):
        notes.append(f"A peer below {OUTCLASSED:.0%} of another peer's speed is not run again.")
    if summary.num_sittings > 1:
        notes.append(f"The run was resumed: its samples come from {summary.num_sittings} sittings.")
    parts = [table(lines), paragraph(" ".join(notes))]
    if has_peers:
        parts += ["Each peer ran in its fastest variant:", _variant_table(summary)]
    return "\n\n".join(parts)


def quality_report(quality: Quality, text: Path) -> str:
    reference = quality.scores[0]
    lines = [["Weights", "MB", "Perplexity", "Change", "KL divergence"]]
    lines += [
        [
            score.title,
            f"{score.weight_bytes / 1e6:.2f}",
            f"{score.perplexity:.3f}",
            f"{score.perplexity / reference.perplexity - 1:+.2%}",
            f"{score.kl_divergence:z.5f}",
        ]
        for score in quality.scores
    ]
    note = (
        f"The text is the start of `{text.name}`, in {_count(quality.num_windows, 'window')} of "
        f"{quality.window_size} tokens. The second half of each is scored: "
        f"{quality.num_scored_tokens:,} tokens. The change, and the mean divergence in nats, are "
        "from the first row."
    )
    return f"{table(lines)}\n\n{paragraph(note)}"


def write_block(page: Path, name: str, text: str) -> None:
    """Replaces the block of that name, or adds it at the end of the page."""
    begin, end = f"<!-- scripts/bench: {name} -->", f"<!-- end: {name} -->"
    block = f"{begin}\n{text}\n{end}"
    old = page.read_text()
    found = re.search(f"{re.escape(begin)}.*?{re.escape(end)}", old, re.DOTALL)
    if found:
        page.write_text(old[: found.start()] + block + old[found.end() :])
    elif begin in old:
        raise BenchError(f"{page} has {begin} without {end} after it")
    else:
        page.write_text(f"{old}\n{block}\n")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _variant_table(summary: Summary) -> str:
    peers = summary.engines[1:]
    lines = [["Case", *peers]]
    for row in summary.rows:
        lines.append([row.case.title, *(row.variants.get(peer, "not run") for peer in peers)])
    return table(lines)


def _ratio(ratios: list[float]) -> str:
    if not ratios:
        return "not run"
    spread = f" ({min(ratios):.2f}–{max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.2f}x{spread}"


def _rate(rates: list[float], rounds: int) -> str:
    if not rates:
        return "not run"
    digits = 1 if statistics.median(rates) < 100 else 0
    median, low, high = (f"{pick(rates):,.{digits}f}" for pick in (statistics.median, min, max))
    details = [f"{low}–{high}"] if len(rates) > 1 else []
    if len(rates) < rounds:
        details.append(_count(len(rates), "round"))
    return f"{median} ({', '.join(details)})" if details else median


def table(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
