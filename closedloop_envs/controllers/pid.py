"""The PID controller, in the forms that PLCs, Arduino libraries and servos run."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.arrays import Array, clip, join, like, namespace, times
from closedloop_envs.checks import choice, positive
from closedloop_envs.controllers.base import (
    BuiltinController,
    Limits,
    checked_limits,
    frozen_array,
    gain_matrix,
    magnitudes,
    per_channel,
)


class _State(NamedTuple):
    """The parts of xc. One that the settings do not need is empty: an idle integrator would be a pole at 1."""

    integral: Array
    derivative: Array  # tf D - kd e
    setpoint: Array  # after its ramp
    y: Array  # after its filter
    u: Array


class _Layout(NamedTuple):
    """The settings on a plant of one size."""

    gains: np.ndarray  # (3, nu, ny): kp, ki and kd
    integrating: np.ndarray  # (integrators, nu): picks the inputs that have one
    differentiating: np.ndarray  # (derivatives, nu)
    parts: list[slice]  # of xc


class PID(BuiltinController):
    """A discrete PID controller in parallel form, with limits and anti-windup.

    C[k] = kp (e[k] - (1 - b) s[k]) + I[k] + D[k], with e = s - m and

        I[k] = clip(I[k-1] + ki dt e[k], limits)
        D[k] = (tf D[k-1] + kd (e[k] - e[k-1])) / (tf + dt)
        s[k] = s[k-1] + clip(setpoint[k] - s[k-1], +-setpoint_rate dt)
        m[k] = (tm m[k-1] + dt y[k]) / (tm + dt)

    b is `setpoint_weight`, tf is `derivative_filter` and tm is `measurement_filter`. By default s is the setpoint and
    m is y. Times and rates are in the data's time unit. It starts with I = D = 0, s = m = y[0] and e[-1] = e[0].

    derivative_on: "measurement" differentiates -m in place of e.
    dead_band: e is 0 within this distance of 0. Beyond it, `dead_band_form="subtract"` takes that much off e, and
        "cut" leaves e whole.
    rate_limit: u moves by at most rate_limit dt in a step, starting from 0.
    feedforward: F, of shape (nu, disturbances). F d is added to r wherever a measured disturbance d is given.
    feedforward_lead, feedforward_lag, feedforward_delay: times, each a number or one for each disturbance. F then acts
        on (lead s + 1) exp(-delay s) / (lag s + 1) d. The delay is rounded to whole samples.
    anti_windup: one of

    - "clamp": as above. What is clipped is I - kp (1 - b) m, the level that u would have at e = 0;
    - "conditional": I is not clipped, but keeps its old value while it pushes u further into a limit;
    - "back_calculation": I is not clipped, but gains dt / tracking_time of (u - r - C) after each step.
      `tracking_time` defaults to the integral time kp / ki.
    """

    _LINEAR: ClassVar[dict[str, Any]] = {"limits": None, "setpoint_rate": None, "dead_band": 0, "rate_limit": None}
    kp: np.ndarray
    ki: np.ndarray
    kd: np.ndarray
    dt: float
    derivative_on: str
    derivative_filter: float
    anti_windup: str
    tracking_time: float | None
    setpoint_weight: np.ndarray
    setpoint_rate: np.ndarray | None
    measurement_filter: np.ndarray
    dead_band: np.ndarray
    dead_band_form: str
    rate_limit: np.ndarray | None
    feedforward: np.ndarray | None
    feedforward_lead: np.ndarray
    feedforward_lag: np.ndarray
    feedforward_delay: np.ndarray

    def __init__(
        self,
        kp: ArrayLike,
        ki: ArrayLike = 0,
        kd: ArrayLike = 0,
        *,
        dt: float,
        limits: Limits = None,
        derivative_on: Literal["error", "measurement"] = "error",
        derivative_filter: float = 0,
        anti_windup: Literal["clamp", "conditional", "back_calculation"] = "clamp",
        tracking_time: float | None = None,
        setpoint_weight: ArrayLike = 1,
        setpoint_rate: ArrayLike | None = None,
        measurement_filter: ArrayLike = 0,
        dead_band: ArrayLike = 0,
        dead_band_form: Literal["subtract", "cut"] = "subtract",
        rate_limit: ArrayLike | None = None,
        feedforward: ArrayLike | None = None,
        feedforward_lead: ArrayLike = 0,
        feedforward_lag: ArrayLike = 0,
        feedforward_delay: ArrayLike = 0,
    ) -> None:
        if not 0 <= derivative_filter < np.inf:
            raise ValueError(f"derivative_filter must be a time of 0 or more; got {derivative_filter}.")
        self._store(
            kp=frozen_array("kp", kp),
            ki=frozen_array("ki", ki),
            kd=frozen_array("kd", kd),
            dt=positive("dt", dt),
            limits=checked_limits(limits),
            derivative_on=choice("derivative_on", derivative_on, "error", "measurement"),
            derivative_filter=float(derivative_filter),
            anti_windup=choice("anti_windup", anti_windup, "clamp", "conditional", "back_calculation"),
            tracking_time=None if tracking_time is None else positive("tracking_time", tracking_time),
            setpoint_weight=magnitudes("setpoint_weight", setpoint_weight),
            setpoint_rate=None if setpoint_rate is None else magnitudes("setpoint_rate", setpoint_rate, zero=False),
            measurement_filter=magnitudes("measurement_filter", measurement_filter),
            dead_band=magnitudes("dead_band", dead_band),
            dead_band_form=choice("dead_band_form", dead_band_form, "subtract", "cut"),
            rate_limit=None if rate_limit is None else magnitudes("rate_limit", rate_limit, zero=False),
            feedforward=None if feedforward is None else frozen_array("feedforward", feedforward),
            feedforward_lead=magnitudes("feedforward_lead", feedforward_lead),
            feedforward_lag=magnitudes("feedforward_lag", feedforward_lag),
            feedforward_delay=magnitudes("feedforward_delay", feedforward_delay),
        )

    @classmethod
    def from_standard(cls, kc: ArrayLike, ti: float | None = None, td: float = 0, **options: Any) -> PID:
        """Return the PID with C = Kc (e + (1 / Ti) integral of e + Td de/dt). `ti=None` is no integral action."""
        gain = frozen_array("kc", kc)
        return cls(gain, 0 if ti is None else gain / positive("ti", ti), gain * td, **options)

    @classmethod
    def from_series(cls, kc: ArrayLike, ti: float | None = None, td: float = 0, **options: Any) -> PID:
        """Return the PID with C = Kc (1 + 1 / (Ti s)) (1 + Td s) e, the series or interacting form.

        `ti=None` is no integral action. For a reset rate in repeats per minute, Ti is 60 / that rate, in seconds.
        """
        gain, reset = frozen_array("kc", kc), 0 if ti is None else 1 / positive("ti", ti)
        return cls(gain * (1 + td * reset), gain * reset, gain * td, **options)

    def gains(self, ny: int) -> np.ndarray:
        """Return kp, ki and kd, as a (3, nu, ny) array."""
        return self._layout(ny).gains

    def inputs(self, ny: int) -> int:
        return self.gains(ny).shape[1]

    def init(self, y0: Array, setpoint0: Array, u0: Array | None = None) -> Array:
        (kp, ki, kd), integrating, differentiating, parts = self._layout(y0.shape[-1])
        s, m, e = self._signals(y0, y0, y0, setpoint0)
        # Any of the signals may be the one with the batch axes.
        e = e if u0 is None else e + 0 * u0[..., :1]
        y0, m, zero = y0 + 0 * e, m + 0 * e, times(0 * kp, e)
        integral = zero if u0 is None else u0 - self._proportional(kp, s, e) - times(self.dt * ki, e)
        slope = times(differentiating @ kd, e if self.derivative_on == "error" else -m)
        start = _State(times(integrating, integral), -slope, y0, y0, zero if u0 is None else zero + u0)
        return _pack(start, parts)

    def _signals(self, s: Array, m: Array, y: Array, setpoint: Array) -> tuple[Array, Array, Array]:
        """Return s, m and e, from the s and m of the step before."""
        if self.setpoint_rate is not None:
            setpoint = slew(s, setpoint, self.setpoint_rate * self.dt)
        if self.measurement_filter.any():
            y = m + like(self.dt / (self.measurement_filter + self.dt), y) * (y - m)
        return setpoint, y, dead_zone(setpoint - y, self.dead_band, self.dead_band_form)

    def _proportional(self, kp: np.ndarray, s: Array, e: Array) -> Array:
        return times(kp, e) - times(kp * (1 - self.setpoint_weight), s)

    def _advance(self, xc: Array, y: Array, setpoint: Array) -> tuple[_State, Array]:
        (kp, ki, kd), integrating, differentiating, parts = self._layout(y.shape[-1])
        old, tf = _State(*(xc[..., part] for part in parts)), self.derivative_filter
        s, m, e = self._signals(old.setpoint, old.y, y, setpoint)
        integral = old.integral + times(self.dt * integrating @ ki, e)
        if self.anti_windup == "clamp" and self.limits is not None:
            level = times(integrating @ kp * (1 - self.setpoint_weight), m)
            integral = level + clip(integral - level, *self.bounds(y.shape[-1])[:, ki.any(axis=1)])
        slope = times(differentiating @ kd, e if self.derivative_on == "error" else -m)
        derivative = (old.derivative + slope) / (tf + self.dt)
        c = self._proportional(kp, s, e) + times(integrating.T, integral) + times(differentiating.T, derivative)
        return _State(integral, tf * derivative - slope, s, m, old.u), c

    def _actuate(self, xc: Array, advanced: _State, demand: Array, ny: int) -> tuple[Array, Array]:
        (kp, ki, _), integrating, _, parts = self._layout(ny)
        u, integral = demand, advanced.integral
        if self.rate_limit is not None:
            u = slew(advanced.u, demand, self.rate_limit * self.dt)
        u = clip(u, *self.bounds(ny))
        if self.anti_windup == "conditional":
            old = xc[..., parts[0]]
            integral = namespace(u).where(times(integrating, demand - u) * (integral - old) > 0, old, integral)
        elif self.anti_windup == "back_calculation":
            integral_time = (integrating @ np.abs(kp).sum(axis=1)) / (integrating @ np.abs(ki).sum(axis=1))
            share = self.dt / np.maximum(self.tracking_time or integral_time[:, None], self.dt)
            integral = integral + times(share * integrating, u - demand)
        return _pack(advanced._replace(integral=integral, u=u), parts), u

    def _layout(self, ny: int) -> _Layout:
        if (layout := self._cache.get(ny)) is None:
            named = {"kp": self.kp, "ki": self.ki, "kd": self.kd}
            # A plain 0 means "no such term", whatever the shape of the others.
            given = {name: gain_matrix(name, k, ny) for name, k in named.items() if k.ndim or k}
            shapes = {k.shape for k in given.values()} or {(ny, ny)}
            if len(shapes) > 1:
                found = ", ".join(f"{name} {k.shape}" for name, k in given.items())
                raise ValueError(f"kp, ki and kd must have one shape (nu, ny); got {found}.")
            zero = np.zeros(shapes.pop())
            gains, nu = np.stack([given.get(name, zero) for name in named]), len(zero)
            for name in ("setpoint_weight", "setpoint_rate", "measurement_filter", "dead_band", "rate_limit"):
                if (value := getattr(self, name)) is not None:
                    per_channel(name, value, nu if name == "rate_limit" else ny)
            integrating, differentiating = (np.eye(nu)[gain.any(axis=1)] for gain in gains[1:])
            optional = [self.setpoint_rate is not None, self.measurement_filter.any(), self.rate_limit is not None]
            sizes = [len(integrating), len(differentiating)]
            sizes += [size if needed else 0 for size, needed in zip((ny, ny, nu), optional, strict=True)]
            parts = [slice(*ends) for ends in pairwise([0, *accumulate(sizes)])]
            layout = self._cache[ny] = _Layout(gains, integrating, differentiating, parts)
        return layout


def dead_zone(error: Array, band: np.ndarray, form: str) -> Array:
    """Return 0 for an error within +-band, and else the error less the band or, in the form "cut", all of it."""
    if not band.any():
        return error
    beyond = error - clip(error, -band, band)
    return beyond if form == "subtract" else namespace(error).where(abs(beyond) > 0, error, beyond)


def slew(old: Array, target: Array, stride: np.ndarray) -> Array:
    """Return `target`, or the nearest value to it that lies within `stride` of `old`."""
    xp, stride = namespace(old), like(stride, old)
    return xp.minimum(xp.maximum(target, old - stride), old + stride)


def _pack(state: _State, parts: list[slice]) -> Array:
    return join(*(value[..., : part.stop - part.start] for value, part in zip(state, parts, strict=True)))
