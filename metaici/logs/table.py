"""The raw columns of a log as a file reader returns them, and the limits on a log's size."""

from dataclasses import dataclass, field

import pandas as pd

from metaici.logs.names import Column, matches, positions

MAX_ROWS = 5_000_000
MAX_BYTES = 500_000_000
# These two hold for a row of delimited text, and for the rectangle that a sheet's cells span.
MAX_COLUMNS = 10_000
MAX_CELLS = 100_000_000
MAX_TAGS = 20_000
# The header is looked for in this many rows.
HEAD_ROWS = 1000


@dataclass(frozen=True, eq=False)
class Table:
    """The raw columns of one log file. `cells` holds the wanted ones by position, as text or in the
    file's own types.

    The index of a column is the number by which users know each row, and `row_word` is what they call a row.
    Columns may have different rows, as the tags of a historian and the topics of a flight log do.

    decimal: the decimal mark that the layout suggests, if any.
    time: the column that the format itself sets aside for the time.
    clocks: the time column of each column, in formats that fix it.
    elements: the columns into which each column of vectors was spread. They come last in `names`.
    ragged: whether a column's rows may be some of another's. Arrays of different lengths share no rows.
    polled: whether the format stores measurements at every scan that it can, and never only when they change.
    notes: what was done so far, and whether that is worth a warning.
    """

    names: list[str]
    cells: dict[int, pd.Series]
    row_word: str = "row"
    decimal: str | None = None
    time: int | None = None
    clocks: dict[int, int] = field(default_factory=dict)
    elements: dict[int, list[int]] = field(default_factory=dict)
    ragged: bool = False
    polled: bool = False
    notes: tuple[tuple[str, bool], ...] = ()

    def searched(self, column: Column) -> list[str]:
        """Return the names among which a column is looked up. A position counts only the file's own columns."""
        added = 0 if isinstance(column, str) else sum(map(len, self.elements.values()))
        return self.names[: len(self.names) - added]

    def has(self, column: Column) -> bool:
        """Return whether a name or position matches any column."""
        return bool(matches(self.searched(column), column))

    def find(self, column: Column) -> list[int]:
        """Return the positions of the channels that a name or position stands for."""
        return [j for i in positions(self.searched(column), column) for j in self.elements.get(i, [i])]

    def quote(self, i: int, row: int) -> str:
        """Return the cell at position `row` of column i, quoted and with its place in the file, for a message."""
        cell = self.cells[i].iloc[row]
        return f"{str(cell)[:60]!r} in {self.row_word} {self.cells[i].index[row]}"


def require_size(amount: int, unit: str) -> None:
    """Refuse a log of too many "rows", "bytes", "columns", "cells" or "tags"."""
    limit = {"rows": MAX_ROWS, "bytes": MAX_BYTES, "columns": MAX_COLUMNS, "cells": MAX_CELLS, "tags": MAX_TAGS}[unit]
    if amount > limit:
        raise ValueError(f"It holds {amount:,} {unit}, and the limit is {limit:,}. Keep only the part that matters.")
