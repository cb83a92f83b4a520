"""Opening a log of any format as a table. The format is told by the file's first bytes, not by its name."""

import importlib
import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from metaici.logs.grids import read_text, read_workbook
from metaici.logs.table import Column, Table, require_size, wanted_positions

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame


def open_table(
    source: Source, wanted: Sequence[Column], sheet: str | None = None, encoding: str | None = None
) -> Table:
    """The wanted columns of a log, or all of them if none is wanted."""
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, wanted)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"A log is the path of a file, or a pandas DataFrame; got {type(source).__name__}.")
    path = Path(source)
    with path.open("rb") as file:
        mark = file.read(10)
    require_size(path.stat().st_size, "bytes")
    if not mark:
        raise ValueError("It is empty.")
    try:
        if mark.startswith(b"PK\x03\x04"):
            return _from_zip(path, wanted, sheet)
        if mark.startswith(b"PAR1"):
            return _from_parquet(path, wanted)
        if mark.startswith((b"MATLAB 7.3", b"\x89HDF")):
            return _from_arrays(_hdf5_arrays(path), wanted)
        if mark.startswith(b"MATLAB 5") or path.suffix.lower() == ".mat":
            return _from_arrays(_mat_arrays(path), wanted)
        if mark.startswith(b"\xd0\xcf\x11\xe0"):
            raise ValueError("It is an old or password-protected Excel file. Save it as plain XLSX or as CSV.")
        return read_text(path, wanted, encoding)
    except (ValueError, ImportError, MemoryError):
        raise
    except Exception as error:  # Each parser has its own errors for a file that is cut short.
        raise ValueError(f"It is damaged or cut short ({error!r}). Save or copy it again.") from error


def optional(module: str) -> Any:
    """A module of the extra `formats`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This format needs {module}: pip install 'metaici[formats]'.") from error


def _from_zip(path: Path, wanted: Sequence[Column], sheet: str | None) -> Table:
    with zipfile.ZipFile(path) as archive:
        require_size(sum(member.file_size for member in archive.infolist()), "bytes")
        members = archive.namelist()
    if "xl/workbook.xml" in members:
        return read_workbook(path, wanted, sheet)
    if not all(member.endswith(".npy") for member in members):
        raise ValueError("It is a zip archive, but neither XLSX nor NPZ. Unpack it, or save it as one of those.")
    arrays = {}
    with np.load(path, allow_pickle=False) as stored:
        for name in stored.files:
            try:
                arrays[name] = stored[name]
            except ValueError as error:  # Pickled objects are never loaded, and matter only if they are wanted.
                if name in wanted:
                    raise ValueError(f"{name!r} cannot be read ({error}). Save it as an array of numbers.") from error
    return _from_arrays(arrays, wanted)


def _from_parquet(path: Path, wanted: Sequence[Column]) -> Table:
    with optional("pyarrow.parquet").ParquetFile(path) as file:
        require_size(file.metadata.num_rows, "rows")
        stored = file.schema_arrow.names
        # pandas saves a regular index as a description, and not as a column.
        if any(isinstance(column, str) and column not in stored for column in wanted) or not wanted:
            require_size(8 * file.metadata.num_rows * len(stored), "bytes")
            return _from_frame(file.read().to_pandas(), wanted)
        return Table(
            stored, {i: file.read([stored[i]]).column(0).to_pandas() for i in wanted_positions(stored, wanted)}
        )


def _from_frame(frame: pd.DataFrame, wanted: Sequence[Column]) -> Table:
    """The index comes after the columns, so that it moves no position."""
    require_size(len(frame), "rows")
    names = [".".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns]
    columns = [frame.iloc[:, i].reset_index(drop=True) for i in range(len(names))]
    if not isinstance(frame.index, pd.RangeIndex) or frame.index.name:
        for level, name in enumerate(frame.index.names):
            if str(name or "index") not in names:
                names.append(str(name or "index"))
                columns.append(pd.Series(frame.index.get_level_values(level)))
    return Table(names, {i: columns[i] for i in wanted_positions(names, wanted)})


def _mat_arrays(path: Path) -> dict[str, np.ndarray]:
    import scipy.io

    def leaves(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
        if isinstance(value, list) and all(isinstance(part, dict) for part in value):
            value = {str(i): part for i, part in enumerate(value)}
        if isinstance(value, dict):
            for key, part in value.items():
                yield from leaves(f"{name}.{key}".lstrip("."), part)
        elif isinstance(value, np.ndarray) and not name.startswith("__") and value.dtype.names is None:
            yield name, value

    with path.open("rb") as file:
        require_size(sum(8 * math.prod(shape) for _, shape, _ in scipy.io.whosmat(file)), "bytes")
        found = dict(leaves("", scipy.io.loadmat(file, simplify_cells=True)))
    if not found:
        raise ValueError("It holds no numeric array. Save a MATLAB table or timeseries as arrays, or with writetable.")
    return found


def _hdf5_arrays(path: Path) -> dict[str, np.ndarray]:
    h5py, found = optional("h5py"), {}

    def visit(name: str, item: Any) -> None:
        numeric = isinstance(item, h5py.Dataset) and item.dtype.kind in "biuf"
        if numeric and not name.startswith("#") and item.attrs.get("MATLAB_class") != b"char":
            found[name.replace("/", ".")] = item

    with h5py.File(path, "r") as file:
        file.visititems(visit)
        require_size(sum(8 * item.size for item in found.values()), "bytes")
        return {name: np.asarray(item[()]) for name, item in found.items()}


def _from_arrays(arrays: Mapping[str, np.ndarray], wanted: Sequence[Column]) -> Table:
    """Each vector is a column, and so is each channel of a matrix, whose longer axis is time."""
    columns: dict[str, np.ndarray] = {}
    for name, array in ((name, array.squeeze()) for name, array in arrays.items()):
        if array.ndim == 1:
            fields = array.dtype.names
            columns |= {f"{name}.{field}": array[field] for field in fields} if fields else {name: array}
        elif array.ndim == 2:
            channels = array if len(array) < array.shape[1] else array.T
            columns |= {f"{name}[{i}]": channel for i, channel in enumerate(channels)}
        elif name in wanted:
            raise ValueError(
                f"{name!r} has shape {array.shape}, and a signal is (time,) or (time, channel). For a stack of "
                "records, make an Episode of each."
            )
    names = list(columns)
    cells = {i: columns[names[i]] for i in wanted_positions(names, wanted)}
    lengths = {names[i]: len(column) for i, column in cells.items()}
    longest = max(lengths.values(), default=0)
    require_size(longest, "rows")
    if wanted and longest - min(lengths.values(), default=0) > 1:
        raise ValueError(f"The signals must have the same number of rows; got {lengths}.")
    native = {i: column.astype(column.dtype.newbyteorder("="), copy=False) for i, column in cells.items()}
    return Table(names, {i: pd.Series(column).reindex(range(longest)) for i, column in native.items()})
