"""What a command says, and the codes with which it exits."""

import re
import sys
from typing import Any

BELOW_MINIMUM, BAD_INPUT, WRONG_LAW, NO_MODEL, NO_GAINS, INTERRUPTED = 1, 2, 3, 4, 5, 130

_KEYWORD = re.compile(
    r"\b(u_shift|time_unit|resample|decimal|period|form)='?(-?[\w.,]*\w|[.,])'?|`(time_unit|time|dt|sheet|period|encoding)`"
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


def error_message(error: Exception) -> str:
    """Return what to tell the user of an error in the input."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return as_flags(str(error))


def as_flags(text: str) -> str:
    """Return the library's advice with its keywords spelled as the command's flags."""
    text = _KEYWORD.sub(lambda found: f"--{(found[1] or found[3]).replace('_', '-')} {found[2] or ''}".strip(), text)
    return _MODE.sub(r"--\1 '\2=VALUE'", text)
