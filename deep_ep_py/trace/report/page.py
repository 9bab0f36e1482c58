"""A report as one HTML page, with no scripts and nothing to fetch."""

from collections.abc import Iterable
from html import escape

import numpy as np

from deep_ep_py.text import Table, duration, printable
from deep_ep_py.trace.report.findings import Section, WaitMatrix
from deep_ep_py.trace.report.load import ExpertLoad

_MAX_COLUMNS = 256  # of a heat map; past this, a cell stands for several experts
_MAX_SIDE = 64  # of the wait matrix; likewise
_MAX_LABELLED_SIDE = 16
_WIDTH, _LEFT, _TOP = 960, 72, 26
_SHADES = np.array([(247, 249, 252), (158, 202, 225), (49, 130, 189), (8, 40, 96)])

HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>deep-ep trace report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1b2430; background: #fff; max-width: 960px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.6em; border-bottom: 2px solid #1b2430 }
h3 { margin: 1.6em 0 .3em }
div { overflow-x: auto }
table { border-collapse: collapse; margin: .6em 0; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .15em .8em; text-align: right; border-bottom: 1px solid #dde2e8 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
figure { margin: 1em 0 }
figcaption { color: #55606e; font-size: 13px }
svg { display: block; width: 100%; font-size: 12px }
rect { shape-rendering: crispEdges }
svg text { pointer-events: none; dominant-baseline: middle; text-anchor: middle }
svg text.row { text-anchor: end }
</style></head><body>
<h1>deep-ep trace report</h1>
"""
TAIL = "</body></html>\n"


def render(sections: Iterable[Section]) -> str:
    """The first section heads the others."""
    parts = []
    for index, section in enumerate(sections):
        parts.append(_tag("h3" if index else "h2", section.title))
        parts += [_table(item) if isinstance(item, Table) else _tag("p", item) for item in section.items]
        if isinstance(section.picture, ExpertLoad):
            parts.append(_load_map(section.picture))
        elif section.picture is not None:
            parts.append(_wait_matrix(section.picture))
    return "\n".join([*parts, ""])


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(printable(text))}</{name}>"


def _table(table: Table) -> str:
    rows = [[_tag("th", cell) for cell in table.headings], *([_tag("td", cell) for cell in row] for row in table.rows)]
    return f"<div><table>{''.join('<tr>' + ''.join(row) + '</tr>' for row in rows)}</table></div>"


def _load_map(load: ExpertLoad) -> str:
    first_ns, picks = load.by_period()
    picks, columns = _grouped(picks, list(range(load.num_experts)), _MAX_COLUMNS)
    ratios = picks / np.maximum(picks.mean(1, keepdims=True), 1e-9)
    rows = [duration(index * load.period_ns) for index in range(len(picks))]
    tips = [[f"expert {name}: {count:,} picks" for name, count in zip(columns, row, strict=True)] for row in picks]
    caption = (
        f"Expert load. Experts run across, and time runs down from {duration(max(first_ns, 0))} into the run. "
        f"The darkest cell has {ratios.max():.1f} times its period's mean load, and white has none."
    )
    return _figure("expert-load", ratios, rows, columns, tips, None, caption, _WIDTH - _LEFT, max(9, 90 // len(rows)))


def _wait_matrix(matrix: WaitMatrix) -> str:
    waiters = sorted(matrix.rows)
    waits = np.array([matrix.rows[rank] for rank in waiters], float)
    waits, columns = _grouped(waits, list(range(waits.shape[1])), _MAX_SIDE)
    waits, rows = _grouped(waits.T, waiters, _MAX_SIDE)
    waits, side = waits.T, len(columns)
    labels = [[duration(ns) if ns else "" for ns in row] for row in waits]
    tips = [
        [f"rank {row} waited {duration(ns)} for rank {column}" for column, ns in zip(columns, line, strict=True)]
        for row, line in zip(rows, waits, strict=True)
    ]
    caption = "How long each rank (a row) waited for each rank (a column). A dark column is a slow rank."
    is_small = side <= _MAX_LABELLED_SIDE
    width, height = min(_WIDTH - _LEFT, 80 * side), 32 if is_small else 12
    rows = [f"rank {row}" for row in rows]
    return _figure("wait-matrix", waits, rows, columns, tips, labels if is_small else None, caption, width, height)


def _grouped(values: np.ndarray, names: list[int], most: int) -> tuple[np.ndarray, list[str]]:
    """Sums neighbouring columns until there are `most` or fewer."""
    step = -(-len(names) // most)
    groups = [names[start : start + step] for start in range(0, len(names), step)]
    labels = [f"{group[0]}-{group[-1]}" if len(group) > 1 else str(group[0]) for group in groups]
    return np.add.reduceat(values, range(0, len(names), step), axis=1), labels


def _figure(
    name: str,
    values: np.ndarray,
    rows: list[str],
    columns: list[str],
    tips: list[list[str]],
    labels: list[list[str]] | None,
    caption: str,
    width: int,
    row_height: int,
) -> str:
    """A heat map. Its texts are numbers that were formatted here, so they need no escaping."""
    depth, cell = values / (values.max() or 1), width / len(columns)
    stops = np.linspace(0, 1, len(_SHADES))
    colours = np.stack([np.interp(depth, stops, channel) for channel in _SHADES.T], -1).astype(np.uint8)
    parts = []
    for column in range(0, len(columns), 1 << int(max(0, np.ceil(np.log2(44 / cell))))):
        parts.append(f'<text x="{_LEFT + (column + 0.5) * cell:.1f}" y="{_TOP / 2}">{columns[column]}</text>')
    for row in range(0, len(rows), -(-26 // row_height)):
        parts.append(f'<text class="row" x="{_LEFT - 8}" y="{_TOP + (row + 0.5) * row_height}">{rows[row]}</text>')
    for (row, column), shade in np.ndenumerate(depth):
        x, y = _LEFT + column * cell, _TOP + row * row_height
        box = f'x="{x:.2f}" y="{y}" width="{cell:.2f}" height="{row_height}"'
        parts.append(
            f'<rect {box} fill="#{colours[row, column].tobytes().hex()}"><title>{tips[row][column]}</title></rect>'
        )
        if labels is not None:
            place = f'x="{x + cell / 2:.1f}" y="{y + row_height / 2}"'
            parts.append(f'<text {place} fill="{"#fff" if shade > 0.6 else "#000"}">{labels[row][column]}</text>')
    view = f'viewBox="0 0 {_WIDTH} {_TOP + len(rows) * row_height + 4}" role="img" aria-label="{escape(caption)}"'
    return f'<figure id="{name}"><svg {view}>{"".join(parts)}</svg>{_tag("figcaption", caption)}</figure>'
