"""Numbers, times and lists as people write them in a sentence."""

import math
from collections.abc import Sequence

# Each larger unit of time, with its length and the number of seconds from which it is used.
_UNITS = (("days", 86400.0, 10 * 86400.0), ("h", 3600.0, 3 * 3600.0), ("min", 60.0, 600.0))


def plain(value: float, digits: int = 3) -> str:
    """Return a number with this many significant digits, as in "4,540" or "0.000012".

    Only a number below 1e-9 or above 1e15 gets an exponent. Infinity is "unlimited", and NaN is "unknown".
    """
    if not math.isfinite(value):
        return "unknown" if math.isnan(value) else "unlimited"
    rounded = float(f"{value:.{digits}g}") + 0.0
    if not 1e-9 <= abs(rounded) < 1e15:
        return f"{rounded:g}"
    text = f"{rounded:,.{max(digits - 1 - math.floor(math.log10(abs(rounded))), 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def duration(seconds: float) -> str:
    """Return a time in the unit that suits its size, as in "45 s", "76 min" or "4.2 h"."""
    unit, length = next(((unit, length) for unit, length, least in _UNITS if abs(seconds) >= least), ("s", 1.0))
    return f"{plain(seconds / length)} {unit}" if math.isfinite(seconds) else plain(seconds)


def listed(words: Sequence[str]) -> str:
    """Return the words joined as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
