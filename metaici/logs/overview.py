"""What a log holds, before any column has been named."""

import numpy as np
import pandas as pd

from metaici.logs.cells import as_text, numbers
from metaici.logs.files import about
from metaici.logs.formats.opening import Source, open_table
from metaici.logs.names import Wanted


def overview(
    source: Source, decimal: str | None = None, sheet: str | None = None, encoding: str | None = None
) -> pd.DataFrame:
    """Return a DataFrame that lists a log's columns: position, name, count of numbers, range and last cell."""
    with about(source):
        table = open_table(source, Wanted(), sheet, encoding)
    rows = []
    for i, column in sorted(table.cells.items()):
        if i in table.elements:
            continue
        try:
            values = pd.Series(numbers(table, [i], decimal)[i])
        except ValueError:  # Such as dates, which the last cell shows.
            values = pd.Series([np.nan])
        last = [cell for cell in as_text(column.dropna().tail(100)) if cell][-1:]
        rows.append((i, table.names[i], values.count(), values.min(), values.max(), "".join(last)[:40]))
    return pd.DataFrame(rows, columns=["position", "name", "numbers", "lowest", "highest", "last"])
