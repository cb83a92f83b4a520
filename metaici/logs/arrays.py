"""Logs that are named arrays: NPZ, MAT and HDF5 files."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metaici.logs.extras import optional
from metaici.logs.names import Wanted, columns_to_read, listing, matches
from metaici.logs.table import Table, require_size


def read_npz(path: Path, wanted: Wanted) -> Table:
    """Pickled objects are never loaded, and matter only if they are wanted."""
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
    """MAT v4 to v7. The fields of a struct are "run.temp", and those of a struct array "run.0.temp"."""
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
    """MAT v7.3, or any HDF5 file of arrays."""
    h5py, objects = optional("h5py"), []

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
            for i, reference in enumerate(item[()].flat):
                element = f"{name}.{i}" if "MATLAB_class" in item.attrs else f"{struct}.{i}.{field}"
                yield from leaves(element, item.file[reference] if reference else None, (*above, item))
        elif item.dtype.kind in "biuf" and item.attrs.get("MATLAB_class") != b"char":
            yield name, item

    with h5py.File(path, "r") as file:
        found = dict(leaves("", file, ()))
        require_size(sum(8 * item.size for item in found.values()), "bytes")
        return _table({name: np.asarray(item[()]) for name, item in found.items()}, objects, wanted)


def _table(arrays: Mapping[str, np.ndarray], objects: list[str], wanted: Wanted) -> Table:
    """Each vector is a column, and so is each channel of a matrix, whose longer axis is time."""
    columns: dict[str, np.ndarray] = {}
    for name, array in ((name, array.squeeze()) for name, array in arrays.items()):
        if array.ndim == 1:
            fields = array.dtype.names
            columns |= {f"{name}.{field}": array[field] for field in fields} if fields else {name: array}
        elif array.ndim == 2:
            channels = array if len(array) < array.shape[1] else array.T
            columns |= {f"{name}[{i}]": channel for i, channel in enumerate(channels)}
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
    require_size(max(map(len, cells.values()), default=0), "rows")
    native = {i: pd.Series(column.astype(column.dtype.newbyteorder("="), copy=False)) for i, column in cells.items()}
    return Table(names, native, notes=((unread, False),) if objects else ())
