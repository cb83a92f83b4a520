"""A load that drifts as a random walk, through the plant or straight on the output."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from metaici.learners.process.fitting import ProcessFit, best_of
from metaici.learners.process.parts import LOAD, OFFSET, Disturbance, DisturbanceModel, Unknown
from metaici.learners.process.record import Record


@dataclass(frozen=True)
class Drift(Disturbance):
    """d+ = d + white noise, where d is the state LOAD or OFFSET. `level` is the log of that noise's variance.

    log_memory: if given, a load returns to its mean with a time constant of exp(log_memory) rows.
    """

    state: int
    level: float
    log_memory: float | None = None

    def unknowns(self, record: Record) -> list[Unknown]:
        """List the level, and any memory."""
        memory = Unknown("log_memory", 1.0, np.log(record.size), np.log(10 * record.duration))
        return [Unknown("level", 1.5, -30.0, 12.0), *[memory] * (self.log_memory is not None)]

    def complexity(self, record: Record) -> float:
        """Most loads do fade, so the memory is cheap. Without it, the plant's own lag would be bent to make them."""
        return 1 + 0.3 * (self.log_memory is not None)

    def in_blocks(self, ratio: float) -> "Drift":
        """A longer block gathers more drift, and averages more noise away. A load is a slope, and so grows further."""
        return self.at(level=self.level + (4 if self.state == LOAD else 2) * np.log(ratio))

    def add_to(self, model: DisturbanceModel) -> None:
        """Add the noise to its state."""
        if self.log_memory is None:
            model.variances[:, self.state] += np.exp(self.level)
            return
        decay = np.exp(-model.record.size / np.exp(self.log_memory))
        state = model.add_load(decay)
        model.variances[:, state], model.start[state] = np.exp(self.level), np.exp(self.level) / (1 - decay**2)

    def findings(self, record: Record) -> list[tuple[str, int, int, float]]:
        """Report the drift."""
        return [("drift", 0, 0, 0.0)]


def with_drift(fit: ProcessFit) -> Iterator[ProcessFit]:
    """Yield the fit with each drift that it lacks: as a further part, and in the place of the other drift."""
    drifts = [part for part in fit.disturbances if isinstance(part, Drift)]
    for state in {LOAD, OFFSET} - {drift.state for drift in drifts}:
        for old in (None, *drifts):
            # A drift that the filter follows in t blocks has a level of about t^-2, or t^-4 behind an integration.
            times = np.array([1.5, 6.0, 30.0])
            slope = (1 / times + fit.paths[0].rate * fit.record.size) if state == LOAD else 1.0
            yield best_of(fit.exchanged(old, Drift(state, level)) for level in 2 * np.log(slope / times))


def with_other_memory(fit: ProcessFit) -> Iterator[ProcessFit]:
    """Yield the fit with a drifting load that fades if it did not, and the other way round."""
    for drift in (part for part in fit.disturbances if isinstance(part, Drift) and part.state == LOAD):
        times = np.log(fit.paths[0].response_time * np.array([3, 15])) if drift.log_memory is None else [None]
        yield best_of(fit.exchanged(drift, replace(drift, log_memory=time)) for time in times)


def calmed(fit: ProcessFit) -> ProcessFit:
    """Return the fit with far weaker drifts. A drift imitates any other load, and would hide its worth."""
    return fit.with_parts(part.at(level=part.level - 4) if isinstance(part, Drift) else part for part in fit.parts)
