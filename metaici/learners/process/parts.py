"""The contract of a part of a process model, and the state-space model of the disturbances that such parts build."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from metaici.learners.process import kernels
from metaici.learners.process.record import Record

# Every disturbance model starts with these two states. The load acts through the plant, and the offset adds to y.
LOAD, OFFSET = 0, 1
MOST_STATES = 16
# On an integrator, a load of unit size moves y by 1 in this many blocks.
RAMP_BLOCKS = 40


class Unknown(NamedTuple):
    """A number that is fitted: the name of its field, the size of a bold step in it, and its bounds.

    doubt: its standard deviation before any data, in strides.
    """

    name: str
    stride: float
    low: float
    high: float
    doubt: float = 3.0


@dataclass(frozen=True)
class Part:
    """A part of a model, with values for its unknowns."""

    def unknowns(self, record: Record) -> list[Unknown]:
        """List the fields that Levenberg-Marquardt moves."""
        return []

    def complexity(self, record: Record) -> float:
        """Return the part's price, as a number of parameters."""
        return len(self.unknowns(record))

    def at(self, **values: float) -> Self:
        """Return the part with other values."""
        return replace(self, **values)


@dataclass(frozen=True)
class Disturbance(Part):
    """A part of what moves y besides the inputs."""

    @property
    def needs_dead_time(self) -> bool:
        """Whether the part depends on the plant's dead time. If none does, one filter serves every dead time."""
        return False

    def add_to(self, model: "DisturbanceModel") -> None:
        """Put the part's states and variances into the model."""
        raise NotImplementedError

    def in_blocks(self, ratio: float) -> "Disturbance":
        """Return about the same part for a record whose blocks are `ratio` times as long."""
        return self

    def findings(self, record: Record) -> list[tuple[str, int, int, float]]:
        """List what to tell the user: a kind of `findings.SENTENCES`, the blocks' start and stop, and any period."""
        return []


class DisturbanceModel:
    """x+ = f x + w,  y = h x + v, in blocks. Variances are multiples of that of the sensor's noise.

    variances: (blocks, n), of the w that leads to each block.
    start: (n,), of the state at the start of each stretch.
    sensor: (blocks,), of v.
    load_unit: the load that moves y by about 1.
    dead_time: that of the plant, in blocks.
    """

    def __init__(self, record: Record, plant: tuple[np.ndarray, ...], rate: float, dead_time: float) -> None:
        (f, g, h), self.record, self.load_unit, self.dead_time = plant, record, rate + 1 / RAMP_BLOCKS, dead_time
        self.n, self.plant_states, room = 2, slice(2, 2 + len(g)), MOST_STATES
        self._f, self._h, self.start = np.eye(room), np.eye(room)[OFFSET], np.zeros(room)
        self.variances, self.sensor = np.zeros((len(record.y), room)), np.where(record.seen, 1.0, np.inf)
        self._f[self.add_states(f, h), LOAD] = g

    def add_load(self, decay: float) -> slice:
        """Add a further load that fades by the factor `decay` in each block, and return where its state lies."""
        state = self.add_states(np.array([[decay]]), np.zeros(1))
        self._f[self.plant_states, state] = self._f[self.plant_states, LOAD, None]
        return state

    def add_states(self, f: np.ndarray, h: np.ndarray) -> slice:
        """Add states with their own f and h, and return where they lie."""
        states, self.n = slice(self.n, self.n + len(h)), self.n + len(h)
        self._f[states, states], self._h[states] = f, h
        return states

    def filter(self) -> "Filter":
        """Return the Kalman filter of the finished model."""
        n, first = self.n, self.record.first
        f, h, variances = self._f[:n, :n].copy(), self._h[:n], self.variances[:, :n].copy()
        gains, totals = kernels.filter_gains(f, h, variances, self.start[:n], self.sensor, first)
        return Filter(f, h, gains, totals**-0.5, first)


@dataclass(frozen=True, eq=False)
class Filter:
    """The gains of a Kalman filter along a record. `scales` is 1 over each innovation's standard deviation."""

    f: np.ndarray
    h: np.ndarray
    gains: np.ndarray
    scales: np.ndarray
    first: np.ndarray

    @cached_property
    def inflation(self) -> float:
        """The geometric mean of the innovations' standard deviations, over the blocks that were measured."""
        return float(np.exp(-np.log(self.scales[self.scales > 0]).mean()))

    def whiten(self, signals: np.ndarray) -> np.ndarray:
        """Return the standardised innovations of each of the (signals, blocks) rows."""
        return kernels.whiten(self.f, self.h, self.gains, self.scales, self.first, signals)

    def shocks(self, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and the information of a shock to each state at each block, given whitened signals."""
        return kernels.shock_statistics(self.f, self.h, self.gains, self.scales, self.first, errors)
