"""Saying where rows stand in their files."""

from typing import NamedTuple

import numpy as np

# A row's place is its number in its file, plus this for each file before it.
PER_FILE = 2**40


class Places(NamedTuple):
    """`words` is what users call a row in each file, and `files` their names if there are several."""

    words: list[str]
    files: list[str]

    def describe(self, places: np.ndarray) -> str:
        """Rows as ranges, such as "lines 4-7, 12"."""
        places = np.unique(places)
        file = int(places[0] // PER_FILE)
        rows = places[places // PER_FILE == file] % PER_FILE
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1)[:6] + 1)
        shown = ", ".join(f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs[:6])
        text = f"{self.words[file]}{'s' * (len(rows) > 1)} {shown}" + (f" of {self.files[file]}" if self.files else "")
        return text + " and more" * (len(runs) > 6 or len(rows) < len(places))


def count_rows(count: int) -> str:
    """Such as "1 row" or "12 rows"."""
    return f"{count} row{'' if count == 1 else 's'}"
