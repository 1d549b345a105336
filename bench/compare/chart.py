"""A speed table as a self-contained SVG: a group of bars for each case, each to its own scale."""

import statistics
from html import escape

from .summary import Row, Summary

WIDTH, MARGIN = 780, 16
BARS_LEFT, BARS_WIDTH = 306, 350
BAR_PITCH, GROUP_GAP = 14, 12
COLORS = ["#0b62d6", "#e69f00", "#8c959f", "#009e73", "#cc79a7"]


def chart(summary: Summary, title: str) -> str:
    colors = {name: COLORS[i % len(COLORS)] for i, name in enumerate(summary.engines)}
    parts = [_text(MARGIN, 26, title, 'font-size="14" font-weight="bold"')]
    x = MARGIN
    for name, color in colors.items():
        parts += [_bar(x, 39, 11, color), _text(x + 16, 49, name)]
        x += 36 + 7 * len(name)
    if len(colors) > 1:
        parts.append(_text(WIDTH - MARGIN, 49, "against the fastest peer", 'text-anchor="end"'))

    y = 68
    for row in summary.rows:
        parts += _group(row, y, colors)
        y += len(row.rates) * BAR_PITCH + GROUP_GAP
    note = "Bars are medians, and lines span the rounds. Each case has its own scale."
    parts.append(_text(MARGIN, y + 10, note, 'font-size="11" fill="#59636e"'))
    height = y + 10 + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">',
            f"<title>{escape(title)}</title>",
            f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _group(row: Row, top: int, colors: dict[str, str]) -> list[str]:
    baseline = top + len(row.rates) * BAR_PITCH // 2 + 3
    parts = [_text(MARGIN, baseline, row.case.title)]
    scale = BARS_WIDTH / max(max(rates) for rates in row.rates.values())
    for index, (name, rates) in enumerate(row.rates.items()):
        y = top + index * BAR_PITCH
        low, high = BARS_LEFT + min(rates) * scale, BARS_LEFT + max(rates) * scale
        parts += [
            _bar(BARS_LEFT, y, row.median(name) * scale, colors[name]),
            f'<path d="M{low:.1f} {y + 5.5}H{high:.1f}" stroke="black"/>',
            _text(high + 5, y + 10, f"{row.median(name):,.0f}", 'font-size="11"'),
        ]
    if row.ratios:
        style = 'text-anchor="end" font-size="14" font-weight="bold"'
        parts.append(
            _text(WIDTH - MARGIN, baseline, f"{statistics.median(row.ratios):.2f}x", style)
        )
    return parts


def _bar(x: float, y: float, width: float, color: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="11" fill="{color}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'
