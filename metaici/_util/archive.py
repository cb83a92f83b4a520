"""The one file format: named arrays and a JSON description, in a safetensors file. Nothing is pickled."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from metaici._util.writing import write_file

FORMAT_VERSION = 6
_KEY = "metaici"


def write(path: str | os.PathLike[str], kind: str, description: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Write a new file, or replace an earlier one of this `kind` in one step."""
    # safetensors would silently scramble any other memory order.
    arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
    header = {"version": FORMAT_VERSION, "kind": kind, "description": description}
    data = safetensors.numpy.save(arrays, {_KEY: json.dumps(header | {"sha256": _digest(header, arrays)})})
    write_file(path, kind, data)


def read(path: str | os.PathLike[str]) -> tuple[str, dict[str, Any], dict[str, np.ndarray]]:
    """Read and verify a file, and return its kind, its JSON description and its named arrays."""
    damaged = f"{os.fspath(path)} is truncated, damaged or not a metaici file"
    Path(path).open("rb").close()  # A missing file or a folder gets the system's own error.
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            arrays = {name: np.array(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
        newer, digest = header["version"] > FORMAT_VERSION, header.pop("sha256", None)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{damaged} ({error!r}). Save or copy it again.") from error
    if newer:
        raise ValueError(
            f"{os.fspath(path)} has format version {header['version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade metaici."
        )
    if digest != _digest(header, arrays):
        raise ValueError(f"{damaged}: its checksum does not match. Save or copy it again.")
    return header["kind"], header["description"], arrays


def prefixed(**groups: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Flatten groups of named arrays into one dict, under the keys "group/name"."""
    return {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}


def group(arrays: dict[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
    """Return the arrays whose keys begin with "name/", with that prefix removed."""
    return {key.removeprefix(f"{name}/"): array for key, array in arrays.items() if key.startswith(f"{name}/")}


def _digest(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(f"{name}{arrays[name].shape}".encode() + arrays[name].tobytes())
    return digest.hexdigest()
