"""A periodic load: a sinusoid of unknown period, size and phase."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from metaici.learners.process.fitting import ProcessFit, best_of
from metaici.learners.process.loads.drift import calmed
from metaici.learners.process.parts import Disturbance, DisturbanceModel, Unknown
from metaici.learners.process.record import Record

MOST_WAVES = 4
# A wave must go through this many periods in a stretch. A slower one is a drift.
FEWEST_PERIODS = 1.5
# A peak of the errors' periodogram is tried if it promises this share of a wave's price.
PROMISING = 0.5


@dataclass(frozen=True)
class Wave(Disturbance):
    """Two states that turn by `angle` radians in each row, one of which adds to y. Each stretch has its own phase."""

    angle: float

    def unknowns(self, record: Record) -> list[Unknown]:
        """List the angle."""
        return [Unknown("angle", 1 / record.duration, 2 * np.pi * FEWEST_PERIODS / record.duration, 3 / record.size)]

    def complexity(self, record: Record) -> float:
        """The cost already holds the price of the size and the phase. This is for the choice of the period."""
        return 1.5

    def add_to(self, model: DisturbanceModel) -> None:
        """Add the two states, whose start is unknown."""
        cos, sin = np.cos(self.angle * model.record.size), np.sin(self.angle * model.record.size)
        states = model.add_states(np.array([[cos, sin], [-sin, cos]]), np.array([1.0, 0.0]))
        model.start[states] = model.record.wide_variance / 3

    def findings(self, record: Record) -> list[tuple[str, int, int, float]]:
        """Report the period."""
        return [("wave", 0, 0, 2 * np.pi / self.angle)]


def with_wave(fit: ProcessFit) -> Iterator[ProcessFit]:
    """Yield the fit with a wave at the highest peak of its errors' periodogram."""
    record = fit.record
    if sum(isinstance(part, Wave) for part in fit.disturbances) >= MOST_WAVES:
        return
    stretches = np.split(fit.errors, np.flatnonzero(record.first)[1:])
    length = 2 ** (4 * max(map(len, stretches))).bit_length()
    power = sum(np.abs(np.fft.rfft(errors, length)) ** 2 for errors in stretches) * 2 / (record.count * fit.variance)
    angles, (_, _, low, high, _) = 2 * np.pi * np.fft.rfftfreq(length, record.size), Wave(0.0).unknowns(record)[0]
    power = np.where((low < angles) & (angles < high), power, 0.0)
    if power.max() > PROMISING * 4 * fit.price:
        yield best_of(base.exchanged(None, Wave(float(angles[power.argmax()]))) for base in (fit, calmed(fit)))
