"""Logs that are named arrays: NPZ, MAT and HDF5 files."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metaici.logs.formats.extras import optional
from metaici.logs.names import Wanted, columns_to_read, listing, matches
from metaici.logs.table import Table, require_size


def read_npz(path: Path, wanted: Wanted) -> Table:
    """Read the arrays of an NPZ file as a table. Pickled objects are never loaded, and are an error only if wanted."""
    arrays = {}
    with np.load(path, allow_pickle=False) as stored:
        for name in stored.files:
            try:
                arrays[name] = stored[name]
            except ValueError as error:
                if name in wanted.names:
                    raise ValueError(f"{name!r} cannot be read ({error}). Save it as an array of numbers.") from error
    return _table(arrays, [], wanted)


def read_mat(path: Path, wanted: Wanted) -> Table:
    """Read a MAT file, v4 to v7, as a table. A struct's fields are "run.temp", and a struct array's "run.0.temp"."""
    from scipy.io import matlab

    arrays, objects, size = {}, [], 0

    def visit(name: str, value: Any) -> None:
        if isinstance(value, list) and all(isinstance(part, dict) for part in value):
            value = {str(i): part for i, part in enumerate(value)}
        if isinstance(value, matlab.MatlabOpaque) and name == "None":  # SciPy keeps its name in its first field.
            objects.append(value.flat[0][0].decode())
        elif isinstance(value, matlab.MatlabOpaque | matlab.MatlabObject | matlab.MatlabFunction):
            objects.append(name)
        elif isinstance(value, dict):
            for key, part in value.items():
                visit(f"{name}.{key}".lstrip("."), part)
        elif isinstance(value, np.ndarray) and not name.startswith("__") and value.dtype.names is None:
            arrays[name] = value

    with path.open("rb") as file:
        # One variable at a time, since SciPy cannot list a file that holds an object.
        parts = [part for _, part in matlab.varmats_from_mat(file)] if matlab.matfile_version(file)[0] else [file]
        for part in parts:
            with suppress(TypeError):
                size += sum(8 * math.prod(shape) for _, shape, _ in matlab.whosmat(part))
        require_size(size, "bytes")
        for part in parts:
            visit("", matlab.loadmat(part, simplify_cells=True))
    return _table(arrays, objects, wanted)


def read_hdf5(path: Path, wanted: Wanted) -> Table:
    """Read a MAT v7.3 file, or any HDF5 file of arrays, as a table."""
    h5py, objects, cell_arrays = optional("h5py"), [], {}

    def leaves(name: str, item: Any, above: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
        if item is None or item in above or name.startswith("#"):
            return
        if "MATLAB_object_decode" in item.attrs:
            objects.append(name)
        elif isinstance(item, h5py.Group):
            for key in item:
                yield from leaves(f"{name}.{key}".lstrip("."), item.get(key), (*above, item))
        elif h5py.check_ref_dtype(item.dtype) and item.size <= 1000:
            # A struct array keeps each field as references, one for each of its elements.
            struct, _, field = name.rpartition(".")
            if "MATLAB_class" in item.attrs and item.size > 1:
                cell_arrays[name] = item.size
            for i, reference in enumerate(item[()].flat):
                element = f"{name}.{i}" if "MATLAB_class" in item.attrs else f"{struct}.{i}.{field}"
                yield from leaves(element, item.file[reference] if reference else None, (*above, item))
        elif item.dtype.kind in "biuf" and item.attrs.get("MATLAB_class") != b"char":
            yield name, item

    with h5py.File(path, "r") as file:
        found = dict(leaves("", file, ()))
        require_size(sum(8 * item.size for item in found.values()), "bytes")
        arrays = {name: np.asarray(item[()]) for name, item in found.items()}
    for name, size in cell_arrays.items():
        if all(f"{name}.{i}" in arrays for i in range(size)):
            arrays[name] = np.fromiter((arrays[f"{name}.{i}"].squeeze() for i in range(size)), object)
    return _table(arrays, objects, wanted)


def _columns(name: str, array: np.ndarray) -> dict[str, np.ndarray]:
    """Return the named columns of an array: a vector, or each channel of a matrix whose longer axis is time."""
    if array.ndim == 2:
        return {f"{name}[{i}]": channel for i, channel in enumerate(array if len(array) < array.shape[1] else array.T)}
    return {f"{name}.{field}": array[field] for field in array.dtype.names} if array.dtype.names else {name: array}


def _records(name: str, array: np.ndarray) -> list[dict[str, np.ndarray]]:
    """Return the columns of each record of a cell array {y1, y2}, the form in which MATLAB holds
    several experiments.

    The list is empty for any other array. Many cells that each hold one short vector are the samples of one record.
    """
    if array.dtype != object or array.ndim != 1:
        return []
    if not all(isinstance(cell, np.ndarray) and cell.dtype.kind in "biuf" and cell.ndim in (1, 2) for cell in array):
        return []
    if len({cell.shape for cell in array}) == 1 and len(array) >= max(array[0].shape):
        return []
    records = [_columns(name, cell) for cell in array]
    return records if all(record.keys() == records[0].keys() for record in records) else []


def _table(arrays: Mapping[str, np.ndarray], objects: list[str], wanted: Wanted) -> Table:
    """Build a table from a file's arrays. The records of a cell array are concatenated, and each is an episode."""
    columns: dict[str, np.ndarray] = {}
    lengths: dict[str, tuple[int, ...]] = {}
    for name, array in ((name, array.squeeze()) for name, array in arrays.items()):
        if records := _records(name, array):
            for key in records[0]:
                columns[key] = np.concatenate([record[key] for record in records])
                lengths[key] = tuple(len(record[key]) for record in records)
        elif array.ndim in (1, 2):
            columns |= _columns(name, array)
        elif name in wanted.names:
            raise ValueError(
                f"{name!r} has shape {array.shape}, and a signal is (time,) or (time, channel). For a stack of "
                "records, make an Episode of each."
            )
    names, unread = list(columns), f"MATLAB objects, such as tables and timeseries, are not read: {listing(objects)}."
    if objects and (not names or any(matches(objects, name.partition(".")[0]) for name in wanted.names)):
        raise ValueError(f"{unread} Save them as arrays, or with writetable.")
    if not names:
        raise ValueError("It holds no numeric array.")
    cells = {i: columns[names[i]] for i in columns_to_read(names, wanted)}
    named = {names[i] for column in (*wanted.signals, *wanted.time) for i in matches(names, column)}
    if named & set(lengths):
        found = {name: lengths.get(name, (len(columns[name]),)) for name in sorted(named)}
        if len(set(found.values())) > 1:
            raise ValueError(f"The signals must have the same records, of the same lengths; got {found}.")
        sizes = found[min(named)]
        cells[len(names)], names = np.repeat(np.arange(len(sizes)), sizes), [*names, "episode_index"]
    require_size(max(map(len, cells.values()), default=0), "rows")
    native = {i: pd.Series(column.astype(column.dtype.newbyteorder("="), copy=False)) for i, column in cells.items()}
    return Table(names, native, notes=((unread, False),) if objects else ())
