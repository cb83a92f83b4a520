"""Vectors in cells, as lists or as text in brackets: one column "name[i]" for each element."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from metaici.logs.cells import as_text
from metaici.logs.names import Wanted, matches, vector_of
from metaici.logs.table import Table, require_size

_TEXT = re.compile(r"\[[^\[\]]*\d[^\[\]]*\]|\([^()]*\d, [^()]*\)")


def spread_vectors(table: Table, wanted: Wanted) -> Table:
    """Return the table with a new column for each element of each wanted column of vectors."""
    names, cells, elements = list(table.names), dict(table.cells), {}
    stems = [vector_of(c) for c in wanted.signals]
    for i in {i for stem in stems for i in matches(names, stem)} & set(cells) if stems else table.cells:
        parts = _elements(table.cells[i])
        if parts is not None:
            elements[i] = list(range(len(names), len(names) + len(parts)))
            names += [f"{table.names[i]}[{j}]" for j in range(len(parts))]
            cells |= dict(zip(elements[i], parts, strict=True))
    return replace(table, names=names, cells=cells, elements=elements)


def _elements(column: pd.Series) -> list[pd.Series] | None:
    """Split a column of vectors into a column for each element, or return None if its cells are not vectors.

    A cell whose length differs from the usual one gives missing values.
    """
    if column.dtype.kind != "O":
        return None
    sample = [cell for cell in column.iloc[:: len(column) // 50 + 1].dropna() if not isinstance(cell, str) or cell]
    if 2 * sum(isinstance(cell, str) and bool(_TEXT.fullmatch(cell)) for cell in sample) > len(sample):
        text = as_text(column).str.strip("[]() ")
        parts = text.str.split(r"\s*;\s*" if text.str.contains(";").any() else r"\s*,\s*|\s+", regex=True)
        sizes = parts.str.len()
        size = int(sizes[text != ""].mode()[0])
        require_size(8 * len(column) * size, "bytes")
        rows = pd.DataFrame(parts[sizes == size].tolist(), column.index[sizes == size], dtype=str)
        return [rows[j].reindex(column.index, fill_value="") for j in rows]

    vectors = [np.asarray(cell) for cell in sample if isinstance(cell, list | tuple | np.ndarray)]
    if 2 * len(vectors) <= len(sample) or vectors[0].dtype.kind in "SU":
        return None
    size = int(np.median([len(vector) for vector in vectors]))
    require_size(8 * len(column) * size, "bytes")
    cells = column.to_numpy()
    whole = np.array([isinstance(cell, list | tuple | np.ndarray) and len(cell) == size for cell in cells])
    values = np.full((len(cells), size), np.nan)
    try:
        values[whole] = np.array(cells[whole].tolist(), dtype=float).reshape(whole.sum(), size)
    except (TypeError, ValueError):  # Such as images and matrices. The error comes if the column is used.
        return None
    return [pd.Series(channel, column.index) for channel in values.T]
