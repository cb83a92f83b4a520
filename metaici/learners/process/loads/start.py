"""What is known of the plant at the start of each stretch.

A free first state can absorb the only transient of a warm-up, so a start from rest is worth testing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from metaici.learners.process.fitting import ProcessFit
from metaici.learners.process.parts import LOAD, OFFSET, Disturbance, DisturbanceModel
from metaici.learners.process.record import Record

# At rest, u still carries the noise that the controller passes on. It moves y by about this many variances of noise.
REST_VARIANCE = 10.0


@dataclass(frozen=True)
class Start(Disturbance):
    """The offset of y is always unknown. Unless the plant is at rest, so are its states and the inputs under way."""

    is_at_rest: bool

    @property
    def needs_dead_time(self) -> bool:
        """The inputs that are under way last for the dead time."""
        return not self.is_at_rest

    def add_to(self, model: DisturbanceModel) -> None:
        """Set the variances of the first state."""
        record: Record = model.record
        variance = REST_VARIANCE if self.is_at_rest else record.wide_variance
        model.start[model.plant_states] = model.start[LOAD] = variance * model.load_unit**2
        model.start[model.plant_states.stop - 1], model.start[OFFSET] = variance, record.wide_variance
        if not self.is_at_rest:  # The inputs from before the start act as a load would, until the dead time has passed.
            share = np.clip(model.dead_time + 1 - record.age, 0, 1) / (model.dead_time + 1)
            model.variances[:, LOAD] += share * variance * model.load_unit**2 / 10


def with_other_start(fit: ProcessFit) -> Iterator[ProcessFit]:
    """Yield the fit under the other starts: on the move, at rest under the first u, and at rest under u = 0."""
    old = next(part for part in fit.disturbances if isinstance(part, Start))
    for is_at_rest, was_off in (False, False), (True, False), (True, True):
        if (is_at_rest, was_off) != (old.is_at_rest, fit.was_off):
            yield replace(fit.exchanged(old, Start(is_at_rest)), was_off=was_off)
