"""One piece of advice as text, for the terminal, the report and JSON alike."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from metaici._util.wording import plain


@dataclass(frozen=True, eq=False)
class Section:
    """A titled piece of advice, which prints itself.

    key: its name in JSON, under which `data` stands.
    table: rows of cells. The first row holds the headings, and the first column names the rows.
    paste: lines to copy into a controller's configuration.
    action: one sentence on what to change, or nothing.
    """

    key: str
    title: str
    sentences: list[str]
    table: list[list[str]] = field(default_factory=list)
    paste: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    action: str = ""

    def __str__(self) -> str:
        parts = [self.title, aligned(self.table) if self.table else "", *self.sentences, self.paste]
        return "\n".join(filter(None, parts))


def number(value: Any) -> str:
    """Return a number or an array with three digits, and a dash for None or NaN."""
    if np.ndim(value) and np.size(value) > 1:
        return f"[{', '.join(map(number, value))}]"
    if value is None or np.isnan(value := np.asarray(value).item()):
        return "-"
    return plain(value).replace(",", "")  # A gain may be typed in as it stands.


def aligned(rows: list[list[str]], numbers: bool = True) -> str:
    """Return a table for a terminal. All but the first column hold `numbers`, or else words."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = ["<", *["<>"[numbers]] * (len(widths) - 1)]
    lines = [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)) for row in rows
    ]
    return "\n".join(line.rstrip() for line in lines)
