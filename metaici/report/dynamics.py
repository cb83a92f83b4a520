"""A linearised model in the terms of the trade: gain, time constants, dead time, step and frequency response."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from metaici.models.model import Model


class Mode(NamedTuple):
    """A real pole, or a pair of complex ones."""

    kind: str  # "lag", "oscillation", "slow" (not told from an integrator), or "unstable"
    time_constant: float  # of its decay or growth
    period: float | None
    damping: float | None


@dataclass(frozen=True, eq=False)
class Dynamics:
    """x+ = a x + b u, y = c x. Modes slower than `duration`, the longest record, cannot be told from integrators."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    dt: float
    duration: float

    @classmethod
    def of(cls, model: Model) -> "Dynamics":
        """At rest at the data's mean output."""
        system = model.linearize()
        return cls(system.A, system.B, system.C, model.dt, model.dt * float(model.profile.longest))

    @cached_property
    def modes(self) -> list[Mode]:
        """Unstable ones first, then from slow to fast. The poles at 0 of a dead time are left out."""
        poles = np.linalg.eigvals(self.a).astype(complex)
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

    @property
    def gain(self) -> np.ndarray:
        """(ny, nu): c (I - a)^-1 b. NaN if the plant does not settle."""
        return self.response(np.zeros(1))[0].real if self.settles else np.full((len(self.c), self.b.shape[1]), np.nan)

    @cached_property
    def horizon(self) -> int:
        """Steps that show a step response: until it has settled or, if it never does, clearly grown."""
        slowest = max((mode.time_constant for mode in self.modes), default=0.0)
        time = 3 * self.modes[0].time_constant if self.unstable else 5 * slowest if self.settles else self.duration / 4
        return int(min(time, 15 * self.duration) / self.dt) + len(self.a) + 10

    def step(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Times, and the (time, ny, nu) response to a unit step in each input. Long ones are thinned."""
        n, nu = self.b.shape
        stride, whole = -(-steps // 1000), np.block([[self.a, self.b], [np.zeros((nu, n)), np.eye(nu)]])
        with np.errstate(all="ignore"):
            jump, states = np.linalg.matrix_power(whole, stride), [np.eye(n + nu)[:, n:]]
            for _ in range(steps // stride):
                states.append(jump @ states[-1])
            return self.dt * stride * np.arange(len(states)), self.c @ np.array(states)[:, :n]

    @property
    def dead_time(self) -> np.ndarray:
        """(ny, nu): how long an output stays exactly still after a step, beyond the one sample that any takes."""
        moved = np.abs(self.step(min(len(self.a) + 1, 1000))[1])
        moving = moved > 1e-9 * moved.max(axis=0)
        return np.where(moving.any(axis=0), (moving.argmax(axis=0) - 1) * self.dt, np.nan)

    def time_to(self, share: float) -> np.ndarray:
        """(ny, nu): when the step response first reaches `share` of its final value. NaN if it has none."""
        time, y = self.step(self.horizon)
        with np.errstate(all="ignore"):
            reached = y / self.gain >= share
        return np.where(reached.any(axis=0), time[reached.argmax(axis=0)], np.nan)

    def response(self, frequencies: np.ndarray) -> np.ndarray:
        """(frequency, ny, nu): c (z I - a)^-1 b at z = exp(j w dt)."""
        z = np.exp(1j * frequencies * self.dt)[:, None, None]
        return self.c @ np.linalg.solve(z * np.eye(len(self.a)) - self.a, self.b[None])
