"""Writing a file so that nothing is lost: in one step, and only over what metaici itself wrote.

A file's looks prove nothing, since a user's log may look like a simulation, and an edited export looks like a fresh
one. So each report, export and simulation holds a checksum of its own bytes, and is replaced only while that matches.
An archive, such as a model, cannot be edited by hand, and states its kind in a header that only metaici writes.
"""

import hashlib
import os
import re
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

_DIGITS = 30
_LABEL = b"metaici checksum "
# What stands before and after the checksum at the end of a file. In ONNX that is field 6, the model's doc_string.
_TRAILERS = {
    "report": (b"\n<!-- " + _LABEL, b" -->\n"),
    "C source": (b"\n/* " + _LABEL, b" */\n"),
    "ONNX graph": (bytes([6 << 3 | 2, len(_LABEL) + _DIGITS]) + _LABEL, b""),
}
_CHECKSUMMED = (*_TRAILERS, "simulation")
_ARCHIVE = rb'.{8}\{"__metadata__":\{"metaici":"\{\\"version\\": \d+, \\"kind\\": \\"%b\\"'
# The header or the checksum is looked for in this many bytes.
_PEEK = 2**20
# A partial file that has not grown for this many seconds was left by a process that was killed.
_ABANDONED = 600


def require_replaceable(path: str | os.PathLike[str], kind: str) -> None:
    """Refuse a path that cannot be written, or that holds anything but an unchanged earlier file of this `kind`."""
    path = Path(path)
    if path.is_dir() or not path.resolve().parent.is_dir():
        error = IsADirectoryError if path.is_dir() else FileNotFoundError
        raise error(f"Cannot write {path}: it must be a file in a folder that exists.")
    if not os.access(path if path.exists() else path.resolve().parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: it, or its folder, is read-only.")
    if not path.is_file() or not path.stat().st_size:
        return
    if not (_checksum_matches(path, kind) if kind in _CHECKSUMMED else _is_archive(path, kind)):
        raise ValueError(
            f"{path} exists and is not an earlier {kind} exactly as metaici wrote it, so it is left as it is. "
            "Choose another name, or delete it."
        )


def write_file(path: str | os.PathLike[str], kind: str, data: bytes) -> None:
    """Put `data` at `path` in one step, so that a write that fails or is interrupted leaves the old file whole."""
    require_replaceable(path, kind)
    if Path(path).exists() and not Path(path).is_file():  # A pipe or a device such as /dev/null is never replaced.
        Path(path).write_bytes(data)
        return
    target = Path(path).resolve()
    _remove_abandoned(target.parent)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(_with_checksum(kind, data) if kind in _CHECKSUMMED else data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(kind: str, data: bytes) -> bytes:
    """Return the last decimal digits of the SHA-256 digest of a file's kind and its bytes."""
    digest = hashlib.sha256(kind.encode() + data).digest()
    return b"%0*d" % (_DIGITS, int.from_bytes(digest) % 10**_DIGITS)


def _with_checksum(kind: str, data: bytes) -> bytes:
    """Return a file's bytes with their checksum inserted at a place that the file's readers ignore."""
    if kind in _TRAILERS:
        before, after = data + _TRAILERS[kind][0], _TRAILERS[kind][1]
    else:
        # CSV has no comments. So the digits are further decimals of the last time, far below what a float can hold.
        start = data.rfind(b"\n", 0, -1) + 1
        last_time, comma, rest = data[start:].partition(b",")
        mantissa, e, exponent = last_time.partition(b"e")
        before = data[:start] + mantissa + b"." * (b"." not in mantissa) + b"0" * 20
        after = e + exponent + comma + rest
    return before + _checksum(kind, before + after) + after


def _checksum_matches(path: Path, kind: str) -> bool:
    """Return whether the last long run of digits in a file is the checksum of the rest."""
    with path.open("rb") as file:
        offset = file.seek(max(path.stat().st_size - _PEEK, 0))
        if not (found := re.match(rb".*(\d{%d})" % _DIGITS, file.read(), re.DOTALL)):
            return False
    data = path.read_bytes()
    return found[1] == _checksum(kind, data[: offset + found.start(1)] + data[offset + found.end(1) :])


def _is_archive(path: Path, kind: str) -> bool:
    """Return whether a file's header says that it is a metaici archive of this kind."""
    with path.open("rb") as file:
        return bool(re.match(_ARCHIVE % kind.encode(), file.read(_PEEK), re.DOTALL))


def _remove_abandoned(folder: Path) -> None:
    """Delete the partial files that killed processes left in a folder."""
    for partial in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        with suppress(OSError):  # It may be another user's, or another process may have deleted it first.
            if time.time() - partial.stat().st_mtime > _ABANDONED:
                partial.unlink()
