"""Logs that are typed tables already: DataFrames and Parquet files."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from metaici.logs.formats.extras import optional
from metaici.logs.names import Wanted, columns_to_read
from metaici.logs.table import Table, require_size


def read_frame(frame: pd.DataFrame, wanted: Wanted) -> Table:
    """Read a DataFrame as a table.

    Its index becomes the last column, and is the time if it holds dates or durations.
    """
    require_size(len(frame), "rows")
    names = [".".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns]
    columns = [frame.iloc[:, i].reset_index(drop=True) for i in range(len(names))]
    if not isinstance(frame.index, pd.RangeIndex) or frame.index.name:
        for level, name in enumerate(frame.index.names):
            if str(name or "index") not in names:
                names.append(str(name or "index"))
                columns.append(pd.Series(frame.index.get_level_values(level)))
    time = names.index(str(frame.index.name or "index")) if frame.index.dtype.kind in "mM" else None
    used = columns_to_read(names, wanted) + ([] if time is None else [time])
    return Table(names, {i: columns[i] for i in used}, time=time)


def read_parquet(path: Path, wanted: Wanted) -> Table:
    """Read a Parquet file as a table. Only the wanted columns are unpacked, and never any camera images."""
    with optional("pyarrow.parquet").ParquetFile(path) as file:
        about, schema = file.metadata, file.schema_arrow
        require_size(about.num_rows, "rows")
        names = schema.names
        used = [i for i in columns_to_read(names, wanted) if "binary" not in str(schema.field(i).type)]
        chunks = (about.row_group(g).column(c) for g in range(about.num_row_groups) for c in range(about.num_columns))
        starts = tuple(f"{names[i]}." for i in used)
        require_size(sum(8 * c.num_values for c in chunks if f"{c.path_in_schema}.".startswith(starts)), "bytes")
        stored = file.read([names[i] for i in used])
    cells = {i: stored.column(names[i]).to_pandas() for i in used}
    table = Table(names, cells)
    # pandas saves a regular index as a description, and not as a column.
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and index["name"]:
            steps = pd.Series(range(index["start"], index["stop"], index["step"]))
            table = replace(table, names=[*names, index["name"]], cells=cells | {len(names): steps})
    return table
