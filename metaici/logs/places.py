"""Saying where rows stand in their files."""

from typing import NamedTuple

import numpy as np

# A row's place is its number in its file, plus this for each file before it.
PER_FILE = 2**40


class Places(NamedTuple):
    """Describes rows by their place in their files. `words` has each file's word for a row, such as "line"."""

    words: list[str]
    files: list[str]

    def describe(self, places: np.ndarray) -> str:
        """Return the places of some rows as text, such as "lines 4-7, 12"."""
        places = np.unique(places)
        file = int(places[0] // PER_FILE)
        rows = places[places // PER_FILE == file] % PER_FILE
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1)[:6] + 1)
        shown = ", ".join(f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs[:6])
        text = f"{self.words[file]}{'s' * (len(rows) > 1)} {shown}" + (f" of {self.files[file]}" if self.files else "")
        return text + " and more" * (len(runs) > 6 or len(rows) < len(places))


def count_rows(count: int) -> str:
    """Return a number of rows as text, such as "1 row" or "12 rows"."""
    return f"{count} row{'' if count == 1 else 's'}"
