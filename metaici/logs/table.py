"""A log's columns before anything is made of them, and how they are named."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

Column = str | int

MAX_ROWS = 5_000_000
MAX_BYTES = 500_000_000
# The header is looked for in this many rows.
HEAD_ROWS = 1000


@dataclass(frozen=True, eq=False)
class Table:
    """`cells` holds the wanted columns by position, as text or as the file's own types.

    first: the number by which users know row 0, and `row_word` what they call a row.
    blank: the rows that hold nothing at all, in formats where that is layout and not a lost sample.
    decimal: the decimal mark that the layout suggests, if any.
    """

    names: list[str]
    cells: dict[int, pd.Series]
    first: int = 0
    row_word: str = "row"
    blank: np.ndarray | None = None
    decimal: str | None = None

    def place(self, row: int) -> str:
        return f"{self.row_word} {self.first + row}"

    def places(self, rows: np.ndarray) -> str:
        """Rows as ranges, such as "lines 4-7, 12"."""
        runs = np.split(self.first + rows, np.flatnonzero(np.abs(np.diff(rows)) != 1)[:6] + 1)
        shown = [f"{run.min()}" + f"-{run.max()}" * (len(run) > 1) for run in runs[:6]]
        return f"{self.row_word}{'s' * (len(rows) > 1)} {', '.join(shown)}" + " and more" * (len(runs) > 6)


def require_size(amount: int, unit: str) -> None:
    """Refuse a log of too many "rows" or "bytes"."""
    limit = {"rows": MAX_ROWS, "bytes": MAX_BYTES}[unit]
    if amount > limit:
        raise ValueError(f"It holds {amount:,} {unit}, and the limit is {limit:,}. Cut out the stretch that matters.")


def plain(name: str) -> str:
    """A name without its letter case, spaces, and a comment mark before it."""
    return re.sub(r"^[#%]+|[\s_\-\ufeff]", "", unicodedata.normalize("NFKC", name).strip().casefold())


def _without_unit(name: str) -> str:
    return re.sub(r"[(\[].*[)\]]$", "", plain(name))


def matches(names: Sequence[str], wanted: str) -> list[int]:
    """The positions that a name stands for, by the strictest rule under which it stands for any."""
    key = plain(wanted)
    rules = (
        lambda name: name.strip() == wanted.strip(),
        lambda name: plain(name) == key,
        lambda name: _without_unit(name) == key,
        lambda name: _without_unit(name).endswith(f".{key}"),
    )
    found = ([i for i, name in enumerate(names) if rule(name)] for rule in rules)
    return next(filter(None, found), []) if key else []


def positions(names: Sequence[str], column: Column) -> list[int]:
    """Where a column lies. The name of a matrix stands for all its columns, name[0], name[1] and so on."""
    if not isinstance(column, str):
        if not -len(names) <= column < len(names):
            raise ValueError(f"There is no column {column}: it has {len(names)}, counted from 0.")
        return [column % len(names)]
    found = matches(names, column)
    if not found:
        near = difflib.get_close_matches(column, names, n=1, cutoff=0.5)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise ValueError(f"There is no column {column!r}. Its columns are {listing(names)}.{hint}")
    stem = names[found[0]].removesuffix("[0]")
    if len(found) > 1 and [names[i] for i in found] != [f"{stem}[{j}]" for j in range(len(found))]:
        raise ValueError(
            f"{column!r} could be any of the columns {listing([names[i] for i in found])}, at positions {found}. "
            "Give the exact name or the position."
        )
    return found


def wanted_positions(names: Sequence[str], wanted: Sequence[Column]) -> list[int]:
    """Those of the wanted columns that exist, or all if none is wanted."""
    existing = [column for column in wanted if isinstance(column, str) or -len(names) <= column < len(names)]
    return sorted({i for column in existing for i in positions(names, column)} if wanted else range(len(names)))


def listing(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:30]) + " and more" * (len(names) > 30)
