"""Finding the row at which a controller's gains were changed.

The steps of u are a linear function of the recent steps of its signals, for every linear form of PID. So the log is
cut where two such regressions explain it far better than one.
"""

import numpy as np

from metaici.recovery.trials import Record, free_rows

# Each part needs this many rows for each term of the regression.
ROWS_PER_TERM = 5
# A cut counts if it leaves at most this share of the squared error.
LEFT = 0.3


def likeliest_retuning(records: list[Record]) -> tuple[tuple[int, int], list[list[Record]]] | None:
    """Return the record and the row at which new gains start, and the stretches just before and after that row.

    Returns None if there is no sign of a change.
    """
    y, setpoint, r, u, measured = map(np.concatenate, zip(*records, strict=True))
    starts = np.cumsum([0, *(len(record.u) for record in records)])
    unsaturated, unhurried, _ = free_rows(records)
    usable = (unsaturated & unhurried).all(axis=1) & ~np.isnan(y).any(axis=1) & ~np.isin(np.arange(len(y)), starts)
    rows = np.flatnonzero(np.convolve(usable, np.ones(4))[: len(y)] == 4)
    steps = np.diff(np.hstack([u - r, y, setpoint, measured]), axis=0, prepend=np.nan)
    nu = u.shape[1]
    columns = np.hstack([(setpoint - y)[rows], steps[rows, nu:], steps[rows - 1], steps[rows - 2], steps[rows, :nu]])
    fewest = ROWS_PER_TERM * columns.shape[1]
    if len(rows) < 2 * fewest + 4:
        return None
    columns /= np.linalg.norm(columns, axis=0) + 1e-300

    def error(part: np.ndarray) -> np.ndarray:
        """Return the squared error in each row, of the regression on `part`."""
        gains = np.linalg.lstsq(part[:, :-nu], part[:, -nu:], rcond=1e-7)[0]
        return ((columns[:, -nu:] - columns[:, :-nu] @ gains) ** 2).sum(axis=1)

    def best_cut(cut: int, width: int) -> tuple[float, int, int, int]:
        """Fit each side of `cut`. Return their error over that of one fit, the best row to part at, and the window."""
        first, last = max(cut - width, 0), min(cut + width, len(rows))
        # The rows in which the change itself shows follow neither law.
        before, after = error(columns[first:cut])[first:last], error(columns[cut + 3 : last])[first:last]
        totals = np.cumsum(before)[:-4] + np.cumsum(after[::-1])[::-1][4:]
        place = fewest - 1 + int(totals[fewest - 1 : len(totals) - fewest + 1].argmin())
        shared = error(np.delete(columns[first:last], np.s_[place + 1 : place + 4], axis=0))[first:last]
        return (
            totals[place] / (shared.sum() - shared[place + 1 : place + 4].sum() + 1e-12),
            first + place + 1,
            first,
            last - 1,
        )

    # Windows of every size are tried, since a log may hold several changes.
    found = []
    for parts in (2, 4, 8, 16):
        width = max(len(rows) // parts, fewest + 4)
        for cut in np.unique(np.linspace(fewest, len(rows) - fewest - 4, 2 * parts + 1).astype(int)):
            if min(cut + width, len(rows)) - max(cut - width, 0) >= 2 * fewest + 4:
                found.append(best_cut(best_cut(cut, width)[1], width))
    left, cut, first, last = min(found, default=(1.0, 0, 0, 0))
    if left > LEFT:
        return None
    index = int(np.searchsorted(starts, rows[cut], side="right") - 1)
    row = 0 if rows[cut] - starts[index] <= 7 else int(rows[cut] - starts[index])

    def excerpt(begin: int, end: int) -> list[Record]:
        parts = (slice(max(begin - start, 0), max(end - start, 0)) for start in starts)
        cut = (Record(*(signal[part] for signal in record)) for record, part in zip(records, parts, strict=False))
        return [record for record in cut if len(record.u) > 2]

    return (index, row), [excerpt(rows[first], rows[cut]), excerpt(rows[cut + 3], rows[last])]
