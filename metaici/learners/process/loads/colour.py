"""Sensor noise with a memory, as behind a transmitter's filter."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from metaici.learners.process.fitting import ProcessFit, best_of
from metaici.learners.process.loads.drift import calmed
from metaici.learners.process.parts import Disturbance, DisturbanceModel, Unknown
from metaici.learners.process.record import Record


@dataclass(frozen=True)
class Colour(Disturbance):
    """c+ = decay c + white noise, which adds to y. That noise has a share of the sensor's variance, and v has the rest.

    The share and the decay are kept as logits, so that they stay between 0 and 1.
    """

    share: float
    decay: float

    def unknowns(self, record: Record) -> list[Unknown]:
        """List the share and the decay."""
        return [Unknown("share", 1.5, -10.0, 5.0), Unknown("decay", 1.0, -3.0, 9.0)]

    def complexity(self, record: Record) -> float:
        """The share and the decay trade off against each other, so they cost less than two parameters."""
        return 1.5

    def in_blocks(self, ratio: float) -> "Colour":
        """Keep the memory's length in time."""
        return self.at(decay=float(logit(expit(self.decay) ** ratio)))

    def add_to(self, model: DisturbanceModel) -> None:
        """Add the state c, which starts in its stationary distribution."""
        share, decay = expit(self.share), expit(self.decay)
        state = model.add_states(np.array([[decay]]), np.ones(1))
        model.variances[:, state], model.start[state] = share, share / (1 - decay**2)
        model.sensor *= 1 - share

    def findings(self, record: Record) -> list[tuple[str, int, int, float]]:
        """Report the colour."""
        return [("colour", 0, 0, 0.0)]


def with_colour(fit: ProcessFit) -> Iterator[ProcessFit]:
    """Yield the fit with coloured noise, if it has none."""
    if not any(isinstance(part, Colour) for part in fit.disturbances):
        starts = Colour(2.0, 0.0), Colour(2.0, 1.5), Colour(-1.5, 2.5)
        yield best_of(base.exchanged(None, colour) for base in (fit, calmed(fit)) for colour in starts)
