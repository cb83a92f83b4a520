"""A PID whose gains depend on the operating point."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.arrays import Array, clip, join, like, times
from closedloop_envs.checks import choice
from closedloop_envs.controllers.base import BuiltinController, frozen_array
from closedloop_envs.controllers.pid import PID, slew

# The settings of a `PID` that a schedule replaces. The velocity form needs no anti-windup.
REPLACED = ("kp", "ki", "kd", "anti_windup", "tracking_time")


class _State(NamedTuple):
    """The parts of xc, each one number."""

    level: Array  # C less its derivative term
    proportional: Array  # the signal that kp multiplies
    derivative: Array  # tf D - e, where D is the signal that kd multiplies
    setpoint: Array  # after its ramp
    y: Array  # after its filter
    u: Array


class ScheduledPID(BuiltinController):
    """A gain-scheduled PID for one input and one output, in velocity form, so that a change of gains gives no bump.

        C[k] = L[k] + kd(v) D[k]
        L[k] = L[k-1] + kp(v) (p[k] - p[k-1]) + ki(v) dt e[k],    p = e - (1 - b) s

    D is the filtered derivative, and e, s and b are as in `PID`. What a limit takes off u is taken off L too.

    points: two or more rising values of the scheduling variable v, in the units of y.
    kp, ki, kd: one number, or one for each point. Gains are interpolated linearly, and held beyond the end points.
    on: v is the "measurement" after its filter, or the "setpoint" after its ramp.
    options: `dt`, and any other keyword of `PID` but those of the anti-windup.

        ScheduledPID([40, 70, 120], kp=[2.0, 0.8, 0.4], ki=[0.04, 0.016, 0.008], dt=2, limits=(0, 100))
    """

    _LINEAR: ClassVar[dict[str, Any]] = PID._LINEAR
    points: np.ndarray
    kp: np.ndarray
    ki: np.ndarray
    kd: np.ndarray
    on: str
    dt: float
    _unit: PID

    def __init__(
        self,
        points: ArrayLike,
        kp: ArrayLike,
        ki: ArrayLike,
        kd: ArrayLike = 0,
        *,
        on: Literal["measurement", "setpoint"] = "measurement",
        **options: Any,
    ) -> None:
        knots = frozen_array("points", points)
        if knots.ndim != 1 or len(knots) < 2 or np.any(np.diff(knots) <= 0):
            raise ValueError(f"points must be two or more rising numbers; got {points!r}.")
        gains = {name: frozen_array(name, gain) for name, gain in (("kp", kp), ("ki", ki), ("kd", kd))}
        for name, gain in gains.items():
            if gain.shape not in ((), knots.shape):
                raise ValueError(f"{name} must be one number, or one for each of {len(knots)} points; got {gain}.")
        if not gains["ki"].any():
            raise ValueError("A ScheduledPID needs integral action, since its velocity form would drift; got ki=0.")
        if unused := sorted(set(REPLACED) & set(options)):
            raise ValueError(f"A ScheduledPID is in velocity form, which cannot wind up. Leave out {unused[0]}.")
        unit = PID(1, **options)  # It checks and holds the other settings, and filters the signals.
        shared = {name: value for name, value in unit._settings.items() if name not in REPLACED}
        self._store(points=knots, **gains, on=choice("on", on, "measurement", "setpoint"), **shared)
        object.__setattr__(self, "_unit", unit)

    @classmethod
    def from_pids(cls, points: ArrayLike, pids: list[PID], **options: Any) -> ScheduledPID:
        """Return the schedule that has the gains of one PID at each point, and the other settings of the first."""
        shared = {name: value for name, value in pids[0].settings().items() if name not in REPLACED}
        return cls(points, *np.transpose([pid.gains(1).ravel() for pid in pids]), **shared | options)

    def at(self, y: ArrayLike) -> PID:
        """Return the `PID` with the gains that hold while the loop rests at y."""
        kp, ki, kd = (gain.item() for gain in self._gains(np.reshape(y, 1).astype(float)))
        return self._unit.replace(kp=kp, ki=ki, kd=kd, anti_windup="back_calculation", tracking_time=self.dt)

    def linear(self, ny: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return (a, b, c, d) of K: y -> -C half way between the end points. `at(y).linear(1)` gives it elsewhere."""
        return self.at(self.points[[0, -1]].mean()).linear(ny)

    def chosen_settings(self) -> dict[str, Any]:
        own = ["points", "kp", "ki", *["kd"] * bool(self.kd.any()), *["on"] * (self.on != "measurement")]
        shared = {name: value for name, value in self._unit.chosen_settings().items() if name != "kp"}
        return {name: self.settings()[name] for name in own} | shared

    def inputs(self, ny: int) -> int:
        if ny != 1:
            raise ValueError(f"A ScheduledPID controls one output; got {ny}.")
        return self._unit.inputs(1)

    def init(self, y0: Array, setpoint0: Array, u0: Array | None = None) -> Array:
        s, m, e = self._unit._signals(y0, y0, y0, setpoint0)
        zero = 0 * e if u0 is None else 0 * (e + u0)
        (kp, ki, _), p = self._gains(s if self.on == "setpoint" else m), self._proportional(s, e)
        level = kp * p if u0 is None else u0 - self.dt * ki * e
        start = _State(level, p, -self._differentiated(m, e), y0, y0, zero if u0 is None else u0)
        return join(*(part + zero for part in start))

    def _gains(self, v: Array) -> list[Array]:
        """Return kp, ki and kd at the (..., 1) values v. A sum of ramps interpolates them, and can be compiled."""
        widths = np.diff(self.points)
        ramps = clip(v - like(self.points[:-1], v), 0 * widths, widths)
        tables = (np.broadcast_to(gain, self.points.shape) for gain in (self.kp, self.ki, self.kd))
        return [float(table[0]) + times(np.diff(table)[None] / widths, ramps) for table in tables]

    def _proportional(self, s: Array, e: Array) -> Array:
        return e - (1 - self._unit.setpoint_weight.item()) * s

    def _differentiated(self, m: Array, e: Array) -> Array:
        return e if self._unit.derivative_on == "error" else -m

    def _advance(self, xc: Array, y: Array, setpoint: Array) -> tuple[_State, Array]:
        old, tf = _State(*(xc[..., i : i + 1] for i in range(len(_State._fields)))), self._unit.derivative_filter
        s, m, e = self._unit._signals(old.setpoint, old.y, y, setpoint)
        (kp, ki, kd), p = self._gains(s if self.on == "setpoint" else m), self._proportional(s, e)
        level = old.level + kp * (p - old.proportional) + self.dt * ki * e
        derivative = (old.derivative + self._differentiated(m, e)) / (tf + self.dt)
        return _State(level, p, tf * derivative - self._differentiated(m, e), s, m, old.u), level + kd * derivative

    def _actuate(self, xc: Array, advanced: _State, demand: Array, ny: int) -> tuple[Array, Array]:
        rate = self._unit.rate_limit
        u = clip(demand if rate is None else slew(advanced.u, demand, rate * self.dt), *self.bounds(ny))
        return join(*(part + 0 * u for part in advanced._replace(level=advanced.level + u - demand, u=u))), u
