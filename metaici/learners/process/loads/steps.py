"""A load that steps at an unknown time, through the plant or straight on the output."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from metaici.learners.process.fitting import ProcessFit, best_of
from metaici.learners.process.loads.drift import calmed
from metaici.learners.process.parts import LOAD, OFFSET, Disturbance, DisturbanceModel
from metaici.learners.process.record import Record

# One move adds up to this many steps. A drift that imitates them all only gives way once they are all there.
AT_ONCE = 5
# Loads that step more often than this are left to the drift.
MOST_STEPS = 15


@dataclass(frozen=True)
class Step(Disturbance):
    """The state LOAD or OFFSET jumps at one block, by an unknown amount with this prior `variance`."""

    state: int
    block: int
    variance: float

    def complexity(self, record: Record) -> float:
        """The cost already holds the price of the step's size. This is for the choice of its time."""
        return 1.75

    def in_blocks(self, ratio: float) -> "Step":
        """Keep the step's time and size."""
        variance = self.variance * ratio ** (3 if self.state == LOAD else 1)
        return Step(self.state, int((self.block + 0.5) / ratio), variance)

    def add_to(self, model: DisturbanceModel) -> None:
        """Add the variance to the state at that block."""
        model.variances[min(self.block, len(model.variances) - 1), self.state] += self.variance

    def findings(self, record: Record) -> list[tuple[str, int, int, float]]:
        """Report the step's block."""
        block = min(self.block, len(record.y) - 1)
        return [("step", block, block + 1, 0.0)]


def likeliest_step(fit: ProcessFit) -> tuple[Step, float]:
    """Return the step that would lower the cost the most, and by about how much."""
    basis = np.linalg.qr(fit.white[:-1].T)[0].T
    scores, whole = (array[..., [LOAD, OFFSET]] for array in fit.filter.shocks(np.vstack([fit.errors, basis])))
    # The gains would be fitted again, so the part of a step's effect that they can imitate says nothing.
    score, information = scores[0], np.maximum(whole - np.sum(scores[1:] ** 2, axis=0), 1e-3 * whole)
    squared = np.where(fit.record.first[:, None], 0.0, np.nan_to_num(score**2 / information / fit.variance, posinf=0.0))
    block, state = np.unravel_index(squared.argmax(), squared.shape)
    # The prior allows for three times the least-squares size.
    best = 9 * squared.max()
    return Step(int(state), int(block), float(best / information[block, state])), float(squared.max() - np.log1p(best))


def with_steps(fit: ProcessFit) -> Iterator[ProcessFit]:
    """Yield the fit with the likeliest further steps: under its drifts as they are, and under weaker ones."""
    room = min(AT_ONCE, MOST_STEPS - sum(isinstance(part, Step) for part in fit.disturbances))
    for trial in {base.disturbances: base for base in (fit, calmed(fit))}.values():
        trials: list[ProcessFit] = []
        while len(trials) < room and (found := likeliest_step(trial))[1] > fit.price:
            trials.append(trial := trial.exchanged(None, found[0]))
        yield from [best_of(trials)] if trials else []


def with_moved_steps(fit: ProcessFit) -> Iterator[ProcessFit]:
    """Yield the fit with each step at its best time, given the others. They were placed under an earlier plant."""
    moved = fit
    for step in (part for part in fit.disturbances if isinstance(part, Step)):
        without = moved.exchanged(step, None)
        moved = best_of([moved, without, without.exchanged(None, likeliest_step(without)[0])])
    yield from [moved] * (moved.score < fit.score - 1)
