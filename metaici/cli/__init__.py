"""The `metaici` command. Nothing heavy is imported until the arguments have been parsed."""

import json
import math
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from metaici.cli.options import parser

BELOW_MINIMUM, BAD_INPUT, WRONG_LAW, NO_MODEL, INTERRUPTED = 1, 2, 3, 4, 130

_KEYWORD = re.compile(
    r"\b(u_shift|time_unit|resample|decimal|period)='?(-?[\w.,]*\w|[.,])'?|`(time_unit|time|dt|sheet|period|encoding)`"
)
_MODE = re.compile(r"\b(manual|auto)=\('(.*)', VALUE\)")


class Output:
    """What a command has to say: lines for people, at once, or with --json one object at the end."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.data: dict[str, Any] = {"warnings": []}

    def say(self, text: object) -> None:
        if not self.as_json:
            # A column's name may not fit the terminal's encoding.
            encoding = sys.stdout.encoding or "utf-8"
            print(as_flags(str(text)).encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def warn(self, message: object, *_: Any) -> None:
        if (text := as_flags(str(message))) not in self.data["warnings"]:
            self.data["warnings"].append(text)
            print(f"warning: {text}", file=sys.stderr)


def as_flags(text: str) -> str:
    """The library's advice, with its keywords spelled as the command's flags."""
    text = _KEYWORD.sub(lambda found: f"--{(found[1] or found[3]).replace('_', '-')} {found[2] or ''}".strip(), text)
    return _MODE.sub(r"--\1 '\2=VALUE'", text)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    options = parser().parse_args(arguments)
    from metaici._util.errors import FitError
    from metaici.cli import commands
    from metaici.data.laws import LawError

    out = Output(options.json)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = out.warn  # type: ignore[assignment]
            code = getattr(commands, options.command.replace("-", "_"))(options, out) or 0
    except KeyboardInterrupt:
        code, out.data["error"] = INTERRUPTED, "Interrupted."
    except (ValueError, OSError, ImportError) as error:
        code = WRONG_LAW if isinstance(error, LawError) else NO_MODEL if isinstance(error, FitError) else BAD_INPUT
        has_file = isinstance(error, OSError) and error.filename
        out.data["error"] = f"{error.filename}: {error.strerror}." if has_file else as_flags(str(error))  # type: ignore[union-attr]
    if "error" in out.data:
        print(f"error: {out.data['error']}", file=sys.stderr)
    if options.json:
        print(json.dumps(_plain(out.data | {"exit_code": code}), indent=2))
    return code


def _plain(value: Any) -> Any:
    """As strict JSON has it: lists for arrays, and null for what is not finite."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
