"""Finding the header, and the data below it, in delimited text or in a sheet of a workbook."""

import csv
import io
import re
from collections import Counter
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import pandas as pd

from metaici.logs.names import Wanted, columns_to_read, letters, matches
from metaici.logs.places import Places, count_rows
from metaici.logs.table import HEAD_ROWS, Table, require_size

# In order of preference: a comma may be a decimal mark, and a space part of a date.
SEPARATORS = ("\t", ";", "|", ",", " ")
# At most this many characters of a line are used to find the layout.
_LONGEST_LINE = 1_000_000
_VALUE = re.compile(r"([A-Za-z_]+ ?[:=] ?)?[-+\u2212]?[.,]?\d[\d.,:/eET+\-\s]*\D{0,6}")


class Layout(NamedTuple):
    """Where the header and the data lie in a grid of cells, as judged from its first rows."""

    names: list[str]
    start: int  # the first row below the header, or the first of the data if there is no header
    named: int  # how many of the wanted names the header holds
    values: int  # how many cells of a typical data row look like numbers or times
    width: int  # how many cells such a row has


def layout(grid: list[list[str]], wanted: Wanted) -> Layout:
    """Find a grid's header: the row with the wanted names, or else a full row of words just above the data."""
    rows = [row[: max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)] for row in grid]
    shapes = [(sum(bool(_VALUE.fullmatch(cell.strip())) for cell in row), len(row)) for row in rows]
    values, width = (Counter(shape for shape in shapes if shape[0]).most_common(1) or [((0, 0), 0)])[0][0]
    data = shapes.index((values, width)) if values else len(rows)
    while data and shapes[data - 1][0] > values > 0:  # The first rows are fuller where each tag has its own length.
        data -= 1

    asked, header, named = {name: letters(name) for name in wanted.names}, None, 0
    for i, row in enumerate(rows):
        text = letters("".join(row))
        found = sum(key in text and bool(matches(row, name)) for name, key in asked.items())
        # Among the data, one name alone is a tag in its column.
        if found > named and (i < data or found >= min(2, len(asked)) or not shapes[i][0]):
            header, named = i, found
    if header is None:
        near = [i for i in range(data) if rows[i]][-4:]
        words = [i for i in near if len(rows[i]) >= max(width, 1) and 2 * shapes[i][0] < len(rows[i])]
        # A blank line sets a title apart from the header, unless one also follows each row of the data.
        titles = [i for i in words[:-1] if not all(rows[i : words[-1]]) and all(rows[data : data + 2])]
        header = next((i for i in words if i not in titles), None)
    if header is None:
        start = next((i for i in range(data) if len(rows[i]) == width and 2 * shapes[i][0] > values), data)
        return Layout([f"column {i}" for i in range(width)], start, 0, values, width)
    names = [cell.strip() for cell in grid[header][: max(len(rows[header]), width)]]
    names[0] = re.sub(r"^[#%]+\s*", "", names[0]) or names[0]
    below = [cell.strip() for cell in rows[header + 1]] if header + 1 < len(rows) else []
    if times := [i for time in wanted.time if not matches(names, time) for i in matches(below, time)]:
        names, header = _under_tags(names, below, times), header + 1
    return Layout([name or f"column {i}" for i, name in enumerate(names)], header + 1, named, values, width)


def _under_tags(tags: list[str], below: list[str], times: list[int]) -> list[str]:
    """Return the column names from two header rows, of which the upper holds tags and the lower names the time."""
    names, tag = [], ""
    for i, (above, name) in enumerate(zip_longest(tags, below, fillvalue="")):
        # A tag above a time heads the columns up to the next one, as in PV over Time, Value.
        tag = above if i in times else tag
        names.append(f"{tag}.{name}" if tag and name else name if i in times else above or name)
    return names


def text_layout(text: str, wanted: Wanted) -> tuple[str, Layout]:
    """Return the separator that best brings out the wanted names and the numbers, and the layout that it gives."""
    head = [line[:_LONGEST_LINE] for line in text.split("\n", HEAD_ROWS)[:HEAD_ROWS]]
    # A few rows show the layout of a very wide table, and all of them would take long.
    head = head[: max(10, int(np.searchsorted(np.cumsum([len(line) for line in head]), _LONGEST_LINE)))]
    options = {sep: layout([_split(line, sep) for line in head], wanted) for sep in SEPARATORS}
    return max(options.items(), key=lambda option: merit(option[1]))


def read_delimited(text: str, wanted: Wanted, sep: str, found: Layout) -> Table:
    """Split delimited text at `sep`, and return a table of text cells."""
    if not found.values:
        raise ValueError(f"It has no row of numbers in its first {HEAD_ROWS} lines.")
    require_size(max(found.width, len(found.names)), "columns")
    if found.width > len(found.names):
        raise ValueError(
            f"The header on line {found.start} has {len(found.names)} names, but the rows below have {found.width} "
            f"cells. Name every column. If {sep!r} also stands inside values, save the log with another separator."
        )
    names = found.names

    # One cell more than the header has shows the rows that ran together; the first shows which are not blank.
    used = sorted({0, *columns_to_read(names, wanted), len(names)})
    text = sep.join(map(str, range(len(names) + 1))) + "\n" + "".join(text.split("\n", found.start)[found.start :])
    frame = pd.read_csv(
        io.BytesIO(text.encode(errors="replace")),
        sep=r"\s+" if sep == " " else sep,
        usecols=used,
        dtype=str,
        index_col=False,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=sep != "\t",
    )
    cells = {i: frame[str(i)].str.strip() for i in used}
    overlong = cells.pop(len(names)) != ""
    # Under a tab or a semicolon, a further cell is a remark beside the data.
    if sep in ", " and overlong.any():
        cells = {i: column.mask(overlong, "(too many cells)") for i, column in cells.items()}
    return grid_table(names, cells, found, "line", "," if sep == ";" else None)


def _split(line: str, sep: str) -> list[str]:
    if sep == " ":
        line = re.sub(r"^\s*[#%]*\s*", "", line.replace("\t", " "))
        if "  " in line and re.search(r"[^\W\d] [^\s\d]", line):  # Aligned names may hold single spaces.
            return re.split(" {2,}", line)
    try:
        return next(csv.reader([line], delimiter=sep, skipinitialspace=sep != "\t"), [])
    except csv.Error:  # Under the wrong separator, a wide row is one cell that is too long.
        return []


def merit(found: Layout) -> tuple[int, bool, bool, bool]:
    """Return a sort key that is largest for the layout that best fits the wanted names and the numbers."""
    return found.named, 0 < found.width <= len(found.names), found.values > 1, found.values > 0


def grid_table(names: list[str], cells: dict[int, pd.Series], found: Layout, word: str, decimal: str | None) -> Table:
    """Build a table from some columns of a grid, without the blank rows and any messages between the data rows."""
    others = np.all([(column == "").to_numpy() for i, column in cells.items() if i], axis=0) | np.zeros(
        len(cells[0]), bool
    )
    first = cells[0][others].astype(str)
    keep, message = np.ones(len(others), dtype=bool), np.zeros(len(others), dtype=bool)
    message[others] = first.str.contains(r"[^\W\d]{2}:? [^\W\d]{2}").to_numpy(dtype=bool)
    keep[others] = (first != "").to_numpy() & ~message[others]
    numbers, notes = np.arange(len(keep)) + found.start + 1, []
    if message.any():
        where = Places([word], []).describe(numbers[message])
        notes.append((f"Skipped {count_rows(message.sum())} of text: {where}.", False))
    rows = slice(None) if keep.all() else keep
    index = pd.Index(numbers[rows])
    return Table(
        names, {i: column[rows].set_axis(index) for i, column in cells.items()}, word, decimal, notes=tuple(notes)
    )
