"""Quantities and tables, for the `deep-ep` command to print."""

from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """The first `num_labels` columns are words, and the others numbers."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    num_labels: int = 1

    def __str__(self) -> str:
        rows = [list(map(printable, row)) for row in (self.headings, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = [str.ljust if column < self.num_labels else str.rjust for column in range(len(widths))]
        return "\n".join(
            "  ".join(align(cell, width) for cell, width, align in zip(row, widths, aligns, strict=True)).rstrip()
            for row in rows
        )


def printable(text: str) -> str:
    """Text from a file or a peer may hold a terminal's control codes."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def duration(ns: float) -> str:
    return _scaled(ns, ("ns", "us", "ms", "s"))


def size(num_bytes: float) -> str:
    return _scaled(num_bytes, ("B", "kB", "MB", "GB", "TB"))


def rate(num_bytes: float, ns: float) -> str:
    return f"{size(1e9 * num_bytes / ns)}/s" if ns > 0 else ""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _scaled(value: float, units: Sequence[str]) -> str:
    """Three figures."""
    for unit in units[:-1]:
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.3g} {units[-1]}" if value < 999.5 else f"{value:,.0f} {units[-1]}"
