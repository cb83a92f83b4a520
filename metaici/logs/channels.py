"""What each channel of y, u and the others is made of: a column, a constant, or a sum of those."""

from typing import Any, NamedTuple

import numpy as np

from metaici.logs.files import Files
from metaici.logs.names import terms


class Channel(NamedTuple):
    """One channel of a signal, as an offset plus a signed sum of streams. Most are a single stream or a constant."""

    name: str
    signs: dict[int, float]
    offset: float = 0.0

    def evaluate(self, streams: np.ndarray) -> np.ndarray:
        """Return the channel's values, given the (row, stream) values of all the streams."""
        return sum((sign * streams[:, n] for n, sign in self.signs.items()), np.full(len(streams), self.offset))


def find_channels(files: Files, asked: dict[str, list[Any]]) -> dict[str, list[Channel]]:
    """Return the channels of each role (y, u and so on), from the names, positions and constants that were given."""
    channels: dict[str, list[Channel]] = {role: [] for role in asked}
    named = any(isinstance(items[0], str) for role, items in asked.items() if role not in ("setpoint", "r"))
    for role, item in ((role, item) for role, items in asked.items() for item in items):
        # Among names, a whole number may well be meant as a value.
        if role in ("setpoint", "r") and isinstance(item, int) and named:
            if files.has(item):
                raise ValueError(
                    f"{role}={item} may be a constant or the column at that position. Write {float(item)} for the "
                    f"constant, or {files.tables[0].searched(item)[item]!r} for the column."
                )
            item = float(item)
        if isinstance(item, float):
            channels[role].append(Channel(str(item), {}, item))
        elif files.has(item) or len(terms(item)) == 1 or role == "manual":
            channels[role] += [Channel(name, {n: 1.0}) for n, name in files.find(item)]
        else:
            channels[role] += _sums(files, item)
    own = [c for role in ("y", "u", "disturbance") for c in channels.get(role, [])]
    if twice := [c.name for c in own if sum(c[1:] == other[1:] for other in own) > 1]:
        raise ValueError(f"The column {twice[0]!r} is given twice. Each signal needs its own.")
    files.require_consistent()
    return channels


def _sums(files: Files, text: str) -> list[Channel]:
    """Return the channels of a sum of columns, such as "P + I + D"."""
    offset = sum(sign * term for sign, term in terms(text) if isinstance(term, float))
    found = [(sign, files.find(term)) for sign, term in terms(text) if not isinstance(term, float)]
    if len({len(streams) for _, streams in found}) != 1:
        raise ValueError(f"The terms of {text!r} must be columns with the same number of channels.")
    channels = []
    for j in range(len(found[0][1])):
        signs: dict[int, float] = {}
        for sign, streams in found:
            signs[streams[j][0]] = signs.get(streams[j][0], 0.0) + sign
        name = " ".join(f"{'+' if sign > 0 else '-'} {streams[j][1]}" for sign, streams in found)
        channels.append(Channel((f"{offset} {name}" if offset else name).removeprefix("+ "), signs, offset))
    return channels
