"""Writing a file so that nothing is lost: in one step, and only over an earlier file of the same kind."""

import os
import re
import shutil
import uuid
from pathlib import Path

# How each kind of file starts and ends. Any other kind is an archive, which names its kind in its header.
_SIGNATURES = {
    "report": rb"<!doctype html>.*(name=\"generator\" content=\"metaici|'unsafe-inline'\">\s*<title>Model of )",
    "ONNX graph": rb"\x08.\x12",
    # It starts at time 0, and only its last row lacks the inputs.
    "simulation": rb"\xef\xbb\xbftime,[^\n]*\n0,.*[^,\r]\r?\n[^\n]*,\r?\n\Z",
}
_ARCHIVE = rb'.{8}\{"__metadata__":\{"metaici":"\{\\"version\\": \d+, \\"kind\\": \\"%b\\"'
_PEEK = 65536


def require_replaceable(path: str | os.PathLike[str], kind: str) -> None:
    """Refuse a path that cannot be written, or that holds anything but an earlier file of this `kind`."""
    path = Path(path)
    if path.is_dir() or not path.resolve().parent.is_dir():
        error = IsADirectoryError if path.is_dir() else FileNotFoundError
        raise error(f"Cannot write {path}: it must be a file in a folder that exists.")
    if not os.access(path if path.exists() else path.resolve().parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: it, or its folder, is read-only.")
    if not path.is_file() or not (size := path.stat().st_size):
        return
    with path.open("rb") as file:
        ends = file.read(_PEEK)
        file.seek(max(len(ends), size - _PEEK))
        ends += file.read()
    if not re.match(_SIGNATURES.get(kind) or _ARCHIVE % kind.encode(), ends, re.DOTALL):
        raise ValueError(
            f"{path} exists and is not an earlier {kind}, so it is left as it is. Choose another name, or delete it."
        )


def write_file(path: str | os.PathLike[str], kind: str, data: bytes) -> None:
    """Put `data` at `path` in one step, so that a write that fails or is interrupted leaves the old file whole."""
    require_replaceable(path, kind)
    if Path(path).exists() and not Path(path).is_file():  # A pipe or a device such as /dev/null is never replaced.
        Path(path).write_bytes(data)
        return
    target = Path(path).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
