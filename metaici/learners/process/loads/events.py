"""Rows that no plant explains, such as an opened door or a loose thermocouple. They count for almost nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from metaici.learners.process.fitting import ProcessFit, best_of
from metaici.learners.process.parts import LOAD, OFFSET, Disturbance, DisturbanceModel
from metaici.learners.process.record import Record

MOST_EVENTS = 8
# An innovation is an outlier beyond this many robust standard deviations.
OUTLIER = 4.5


@dataclass(frozen=True)
class Event(Disturbance):
    """From the block `start` up to `stop`, the sensor, the offset and the load each get noise of this `variance`."""

    start: int
    stop: int
    variance: float

    def complexity(self, record: Record) -> float:
        """This is for the choice of the two ends and of the variance."""
        return 4.5

    def in_blocks(self, ratio: float) -> "Event":
        """Keep the event's rows."""
        return Event(int(self.start / ratio), int(np.ceil(self.stop / ratio)), self.variance * ratio)

    def add_to(self, model: DisturbanceModel) -> None:
        """Add the variance in the event's blocks."""
        blocks = slice(self.start, self.stop)
        model.sensor[blocks] += self.variance
        model.variances[blocks, OFFSET] += self.variance
        model.variances[blocks, LOAD] += self.variance * model.load_unit**2

    def findings(self, record: Record) -> list[tuple[str, int, int, float]]:
        """Report the event's blocks."""
        return [("event", self.start, self.stop, 0.0)]


def with_event(fit: ProcessFit) -> Iterator[ProcessFit]:
    """Yield the fit with an event over its worst cluster of outliers."""
    record, errors = fit.record, fit.errors
    deviation = max(np.median(np.abs(errors[record.seen])) / 0.6745, record.least_variance**0.5)
    outliers = np.flatnonzero(np.abs(errors) > OUTLIER * deviation)
    if not len(outliers) or sum(isinstance(part, Event) for part in fit.disturbances) >= MOST_EVENTS:
        return
    trials = []
    for gap in (3, 20):
        clusters = np.split(outliers, np.flatnonzero(np.diff(outliers) > gap) + 1)
        worst = max(clusters, key=lambda blocks: float(np.sum(errors[blocks] ** 2)))
        start, stop = int(worst[0]), int(worst[-1]) + 1
        power = np.mean(errors[start:stop] ** 2) * (fit.filter.inflation / deviation) ** 2
        trials += [fit.exchanged(None, Event(start, stop, float(share * power))) for share in (0.05, 0.4)]
    yield best_of(trials)
