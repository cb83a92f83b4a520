"""The `metaici` command. Nothing heavy is imported until the arguments have been parsed."""

import json
import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from metaici.cli.options import parser
from metaici.cli.output import BAD_INPUT, INTERRUPTED, NO_MODEL, WRONG_LAW, Output, error_message


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    options = parser().parse_args(arguments)
    from metaici._util.errors import FitError
    from metaici.cli import commands
    from metaici.cli.limits import require_within_limits
    from metaici.recovery.laws import LawError

    out = Output(options.json)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = out.warn  # type: ignore[assignment]
            require_within_limits(options)
            code = getattr(commands, options.command.replace("-", "_"))(options, out) or 0
    except KeyboardInterrupt:
        code, out.data["error"] = INTERRUPTED, "Interrupted."
    except (ValueError, OSError, ImportError) as error:
        code = WRONG_LAW if isinstance(error, LawError) else NO_MODEL if isinstance(error, FitError) else BAD_INPUT
        out.data["error"] = error_message(error)
    if "error" in out.data:
        print(f"error: {out.data['error']}", file=sys.stderr)
    if options.json:
        print(json.dumps(_plain(out.data | {"exit_code": code}), indent=2))
    return code


def _plain(value: Any) -> Any:
    """Return a value as strict JSON has it: with lists for arrays, and None for what is not finite."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
