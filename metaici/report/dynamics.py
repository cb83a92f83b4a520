"""A linearised model in the terms of the trade: its modes and its step response."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from metaici.models.linearization import LinearPlant


class Mode(NamedTuple):
    """A real pole, or a pair of complex ones."""

    kind: str  # "lag", "oscillation", "slow" (not told from an integrator), or "unstable"
    time_constant: float  # of its decay or growth
    period: float | None
    damping: float | None


@dataclass(frozen=True, eq=False)
class Dynamics:
    """A linearised plant. Modes slower than `duration`, that of the longest record, count as integrators."""

    plant: LinearPlant
    dt: float
    duration: float

    @cached_property
    def modes(self) -> list[Mode]:
        """The plant's modes: unstable ones first, then from slow to fast. Poles at 0 are left out."""
        poles = np.linalg.eigvals(self.plant.a).astype(complex)
        rates = np.log(poles[(np.abs(poles) > 1e-3) & (poles.imag >= 0)]) / self.dt
        found = []
        for rate in sorted(rates, key=lambda rate: -rate.real):
            time, swings = 1 / max(abs(rate.real), 1e-300), abs(rate.imag) * self.duration > 0.3
            steady = "oscillation" if swings else "slow" if time > 3 * self.duration else "lag"
            kind = "unstable" if rate.real * self.duration > 1 / 3 else steady
            found.append(
                Mode(kind, time, *((2 * np.pi / rate.imag, -rate.real / abs(rate)) if swings else (None, None)))
            )
        return found

    @property
    def unstable(self) -> bool:
        return any(mode.kind == "unstable" for mode in self.modes)

    @property
    def settles(self) -> bool:
        """Whether a step leads to a steady state that the data could have shown."""
        return (
            all(mode.kind != "slow" and (mode.damping is None or mode.damping > 0) for mode in self.modes)
            and not self.unstable
        )

    @cached_property
    def horizon(self) -> int:
        """The number of steps that show a step response: until it has settled or, if it never does, clearly grown."""
        slowest = max((mode.time_constant for mode in self.modes), default=0.0)
        time = 3 * self.modes[0].time_constant if self.unstable else 5 * slowest if self.settles else self.duration / 4
        return int(min(time, 15 * self.duration) / self.dt + self.plant.dead_times.max()) + 10


def step_response(plant: LinearPlant, rows: np.ndarray) -> np.ndarray:
    """Return y after a unit step in each input, at evenly spaced rows from 0, with shape (rows, ny, nu)."""
    (n, nu), stride = plant.b.shape, int(rows[1])
    whole = np.block([[plant.a, plant.b], [np.zeros((nu, n)), np.eye(nu)]])
    with np.errstate(all="ignore"):
        jump, states = np.linalg.matrix_power(whole, stride), [np.eye(n + nu)[:, n:]]
        for _ in rows[1:]:
            states.append(jump @ states[-1])
        y = plant.c @ np.array(states)[:, :n]
    late = [
        [np.interp(rows - d, rows, y[:, i, j]) for j, d in enumerate(plant.dead_times)] for i in range(len(plant.c))
    ]
    return np.moveaxis(np.array(late), -1, 0) @ plant.wiring
