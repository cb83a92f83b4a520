"""What the fit of a process found in its log besides the plant, as values that can print themselves."""

from typing import NamedTuple

import numpy as np

from metaici._util.wording import duration
from metaici.learners.process.fitting import ProcessFit
from metaici.learners.process.stretches import Stretch

# A file keeps each kind by its place here, so a new kind goes at the end.
SENTENCES = {
    "used": "The fit used {rows}.",
    "shutdown": "The fit left out {rows}, where y was far from every setpoint.",
    "event": "No plant explains {y} in {rows}, so those rows count for almost nothing.",
    "step": "An unmeasured load on {y} steps at {row}.",
    "wave": "An unmeasured load on {y} swings with a period of {period}.",
    "drift": "An unmeasured load on {y} drifts.",
    "colour": "The noise on {y} is coloured, as behind a filter.",
}


class LogFinding(NamedTuple):
    """A stretch that the fit used or left out, or a disturbance that it found.

    kind: "used", "shutdown", "event", "step", "wave", "drift" or "colour".
    output: the name of the output that it concerns, or "" for all of them.
    episode, start, stop: its rows, in the episodes as `fit` got them. They are 0 if it lasts throughout.
    period: that of a wave, in seconds.
    """

    kind: str
    output: str
    episode: int
    start: int
    stop: int
    period: float

    def __str__(self) -> str:
        where = f" of episode {self.episode}" * bool(self.episode)
        rows, row = f"rows {self.start} to {self.stop - 1}{where}", f"row {self.start}{where}"
        return SENTENCES[self.kind].format(rows=rows, row=row, y=self.output, period=duration(self.period))


def as_array(fits: list[ProcessFit], used: list[Stretch], shutdowns: list[Stretch]) -> np.ndarray:
    """Return the findings as rows of (kind, output or -1, episode, start, stop, period in samples), for a file."""
    kinds = list(SENTENCES)
    rows: list[tuple[float, ...]] = [(kinds.index("used"), -1, *stretch, 0) for stretch in used]
    rows += [(kinds.index("shutdown"), -1, *stretch, 0) for stretch in shutdowns]
    for output, fit in enumerate(fits):
        for kind, start, stop, period in (each for part in fit.disturbances for each in part.findings(fit.record)):
            stretch, row = fit.record.logged_row(start)
            first, length = used[stretch].start + row, (stop - start) * fit.record.size
            place = (used[stretch].episode, first, min(first + length, used[stretch].stop)) if stop else (0, 0, 0)
            rows.append((kinds.index(kind), output, *place, period))
    return np.array(sorted(set(rows)), dtype=float)


def used_stretches(rows: np.ndarray) -> list[Stretch]:
    """Return the stretches that the fit used, from the result of `as_array`."""
    return [Stretch(*row) for row in rows[rows[:, 0] == 0, 2:5].astype(int).tolist()]


def from_array(rows: np.ndarray, outputs: list[str], dt: float) -> list[LogFinding]:
    """Read back the result of `as_array`, given the outputs' names and the sample time."""
    kinds, names = list(SENTENCES), [*outputs, ""]
    return [
        LogFinding(kinds[int(kind)], names[int(output)], int(episode), int(start), int(stop), period * dt)
        for kind, output, episode, start, stop, period in rows.tolist()
    ]
