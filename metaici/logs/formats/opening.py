"""Opening a log of any format as a table. The format is told by the file's first bytes, not by its name."""

import json
import os
import re
import zipfile
from pathlib import Path
from typing import TypeAlias

import pandas as pd
from bs4 import UnicodeDammit

from metaici.logs.formats.arrays import read_hdf5, read_mat, read_npz
from metaici.logs.formats.frames import read_frame, read_parquet
from metaici.logs.formats.grids import read_delimited, text_layout
from metaici.logs.formats.pairs import holds_pairs, read_pairs
from metaici.logs.formats.tags import spread_tags
from metaici.logs.formats.ulog import read_ulog
from metaici.logs.formats.vectors import spread_vectors
from metaici.logs.formats.workbook import read_workbook
from metaici.logs.names import Wanted
from metaici.logs.table import Table, require_size

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame

# Formats that are not read, by how their bytes or their text begin.
_OTHER_BYTES = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel file",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd": "a compressed file",
    rb"\x93NUMPY": "a single NumPy array, with no names",
    rb"SQLite format": "an SQLite database",
    rb"#ROSBAG|\x89MCAP": "a ROS bag",
    rb"%PDF": "a PDF document",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb'(?s).{8}\{"__metadata__': "a saved model",
}
_OTHER_TEXT = {
    r'\s*(\{\s*["}]|\[\s*[\[{"\]]|\[[-+\d.eE\s]+,[-+\d.eE,\s]*(\]\s*)?\Z)': "JSON",
    r"(?i)\s*<(\?xml|!doctype|html)": "XML or HTML",
}


def open_table(source: Source, wanted: Wanted, sheet: str | None = None, encoding: str | None = None) -> Table:
    """Read the wanted columns of a log in any format, with a column for each tag and for each element of a vector."""
    if isinstance(source, pd.DataFrame):
        table = read_frame(source, wanted)
    elif isinstance(source, str | os.PathLike):
        table = _read_file(Path(source), wanted, sheet, encoding)
    else:
        raise ValueError(f"A log is a path, a pandas DataFrame or a list of them; got {type(source).__name__}.")
    return spread_vectors(spread_tags(table, wanted), wanted)


def _read_file(path: Path, wanted: Wanted, sheet: str | None, encoding: str | None) -> Table:
    with path.open("rb") as file:
        mark = file.read(32)
    require_size(path.stat().st_size, "bytes")
    if not mark:
        raise ValueError("It is empty.")
    if other := next((name for pattern, name in _OTHER_BYTES.items() if re.match(pattern, mark)), None):
        raise _unsupported(other)
    try:
        if mark.startswith(b"PK\x03\x04"):
            return _read_zip(path, wanted, sheet)
        if mark.startswith(b"PAR1"):
            return read_parquet(path, wanted)
        if mark.startswith(b"ULog\x01\x12\x35"):
            return read_ulog(path, wanted)
        if mark.startswith((b"MATLAB 7.3", b"\x89HDF")):
            return read_hdf5(path, wanted)
        if mark.startswith(b"MATLAB 5") or path.suffix.lower() == ".mat":
            return read_mat(path, wanted)
        return _read_text(_decode(path.read_bytes(), encoding), wanted)
    except (ValueError, ImportError, MemoryError):
        raise
    except Exception as error:  # Each parser has its own errors for a file that is cut short.
        raise ValueError(f"It is damaged or cut short ({error!r}). Save or copy it again.") from error


def _unsupported(name: str) -> ValueError:
    return ValueError(f"It is {name}, which is not read. Save it as CSV, XLSX, MAT, Parquet or NPZ.")


def _read_zip(path: Path, wanted: Wanted, sheet: str | None) -> Table:
    with zipfile.ZipFile(path) as archive:
        require_size(sum(member.file_size for member in archive.infolist()), "bytes")
        members = archive.namelist()
    if "xl/workbook.xml" in members:
        return read_workbook(path, wanted, sheet)
    if not all(member.endswith(".npy") for member in members):
        raise ValueError("It is a zip archive, but neither XLSX nor NPZ. Unpack it, or save it as one of those.")
    return read_npz(path, wanted)


def _decode(data: bytes, encoding: str | None) -> str:
    if encoding is None:
        return UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "windows-1252"]).unicode_markup or ""
    try:
        return data.decode(encoding, errors="replace").removeprefix("\ufeff")
    except LookupError as error:
        raise ValueError(f"There is no text encoding {encoding!r}. Give one such as 'gbk' or 'cp1251'.") from error


def _read_text(text: str, wanted: Wanted) -> Table:
    head = text[:65536]
    if len(re.findall(r"[\0-\x08\x0e-\x19]", head.rstrip("\0") or head)) > 0.02 * len(head) + 4:
        raise ValueError("It is binary data, and not text, XLSX, MAT, Parquet, NPZ or ULog. For text, give `encoding`.")
    if other := next((name for pattern, name in _OTHER_TEXT.items() if re.match(pattern, head)), None):
        raise _unsupported(other)
    require_size(max(text.count("\n"), text.count("\r")), "rows")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub(r"\x1b\[[\d;]*m", "", text)  # A serial monitor's colours.
    separator, found = text_layout(text, wanted)
    # Any sentence would pass for a header of words between spaces.
    headed = found.named or (separator != " " and found.width > 1 and found.names[-1:] != [f"column {found.width - 1}"])
    if holds_pairs(text, wanted, separator.join(found.names) if headed else "", found.named):
        return read_pairs(text, wanted)
    return read_delimited(text, wanted, separator, found)
