"""XLSX workbooks: finding the sheet that holds the wanted columns, and reading it."""

import datetime
import re
import zipfile
from pathlib import Path
from typing import Any

import pandas as pd
from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum

from metaici.logs.formats.grids import Layout, grid_table, layout, merit
from metaici.logs.names import NARROW, Wanted, columns_to_read, listing, matches
from metaici.logs.table import HEAD_ROWS, Table, require_size


def read_workbook(path: Path, wanted: Wanted, sheet: str | None) -> Table:
    """Read the sheet that holds the wanted names as a table. A formula gives the value that was saved with it."""
    _require_modest_extent(path)
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        names = [about.name for about in book.sheets_metadata if about.typ == SheetTypeEnum.WorkSheet]
        if sheet is not None and sheet not in names:
            raise ValueError(f"There is no sheet {sheet!r}. Its sheets are {listing(names)}.")
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names if sheet in (None, name)
        }

    layouts, merits = {}, {}
    for name, own in sheets.items():
        head = own.to_python(skip_empty_area=False, nrows=HEAD_ROWS)
        grid = [[str(_value(cell)) for cell in row] for row in head]
        layouts[name] = layout(grid, wanted)
        merits[name] = (_names_held(grid, layouts[name], wanted), *merit(layouts[name]))
    fitting = [name for name in sheets if merits[name] == max(merits.values())]
    if not fitting or not (found := layouts[fitting[0]]).values:
        raise ValueError("It has no row of numbers. If they are formulas, open and save it in a spreadsheet first.")
    if len(fitting) > 1 and (merits[fitting[0]][0] or not wanted.names):
        raise ValueError(f"The sheets {listing(fitting)} all fit. Choose one with `sheet`.")

    rows = sheets[fitting[0]].to_python(skip_empty_area=False, preserve_errors=True)[found.start :]
    require_size(len(rows), "rows")
    used = {0, *columns_to_read(found.names, wanted)}
    cells = {i: pd.Series([_value(row[i]) for row in rows], dtype=object) for i in used}
    return grid_table(found.names, cells, found, "row", None)


def _names_held(grid: list[list[str]], found: Layout, wanted: Wanted) -> int:
    """Count the wanted names that a sheet holds, in its header or as the tags of a historian's long format.

    A pivot table of such a sheet has the tags in its header, but lacks the time column's name.
    """
    lacking = [name for name in wanted.names if not matches(found.names, name)]
    if not lacking or len(found.names) > NARROW:
        return found.named
    labels = list({cell for row in grid[found.start :] for cell in row if cell[:1].isalpha()})
    return found.named + sum(bool(matches(labels, name)) for name in lacking)


def _value(cell: Any) -> Any:
    """Return a cell as a spreadsheet shows it: 7 and not 7.0, an error by its name, and a date with its midnight."""
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) < 2**53 else cell
    if type(cell) is datetime.date:
        return datetime.datetime.combine(cell, datetime.time())
    return cell.value if isinstance(cell, CellError) else cell


def _require_modest_extent(path: Path) -> None:
    """Refuse a sheet with a stray cell far from its data, since every cell of the rectangle between takes memory."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                extent = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', file.read(4096))
            if extent:
                columns = sum((letter - ord("A") + 1) * 26**i for i, letter in enumerate(extent[1][::-1]))
                require_size(columns * int(extent[2]), "cells")
