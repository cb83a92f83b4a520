"""Recovering a gain-scheduled PID from what it logged.

Between two rows in which no limit is active, the velocity form of `ScheduledPID` gives

    Δ(u - r) = kp(v) Δp + ki(v) dt e + Δ(kd(v) D) + F Δd.

Given the points of the schedule, that is linear in the gains at those points. Points are added one at a time, and
moved by nonlinear least squares together with the setpoint's weight and the derivative's filter.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
import scipy.optimize

from closedloop_envs.controllers import ScheduledPID
from metaici.data.arrays import bridge_gaps
from metaici.recovery.forms import FEWEST_ROWS, first_order_lag
from metaici.recovery.trials import BETTER, EXACT, Trial, free_rows

MOST_POINTS = 9
# A further point, term or setting must cut the residual to this share.
CLEAR = 0.8
# A residual below this share of the spread of u needs no explanation.
NEGLIGIBLE = 1e-4


@dataclass(frozen=True, eq=False)
class _Regression:
    """The equation above on the records of a trial, under one form of the law."""

    trial: Trial
    dt: float
    on: str
    derivative_on: str | None  # None for a PI
    points: np.ndarray
    setpoint_weight: float = 1.0
    derivative_filter: float = 0.0

    @cached_property
    def solution(self) -> tuple[np.ndarray, np.ndarray]:
        """The gains (kp, ki and any kd at each point, and then F), and the errors that they leave in Δu."""
        blocks, free = [], free_rows(self.trial.records)[0][:, 0]
        for y, setpoint, r, u, measured in self.trial.records:
            seen = ~np.isnan(y[:, 0]) & free[: len(u)]
            free, y = free[len(u) :], bridge_gaps(y)
            v, e = (y if self.on == "measurement" else setpoint)[:, 0], setpoint - y
            shares = np.transpose([np.interp(v, self.points, unit) for unit in np.eye(len(self.points))])
            terms = [shares * _steps(e - (1 - self.setpoint_weight) * setpoint), shares * self.dt * e]
            if self.derivative_on:
                slope = _steps(e if self.derivative_on == "error" else -y) / self.dt
                terms.append(_steps(shares * first_order_lag(slope, self.derivative_filter / self.dt)))
            usable = np.convolve(seen, np.ones(3))[: len(u)] == 3
            blocks.append(np.hstack([*terms, _steps(measured), _steps(u - r)])[usable])
        rows = np.concatenate(blocks)
        gains = np.linalg.lstsq(rows[:, :-1], rows[:, -1], rcond=1e-9)[0]
        return gains, (rows[:, -1] - rows[:, :-1] @ gains) / self.trial.scale

    @property
    def residual(self) -> float:
        """The rms of the errors. The floor makes all exact laws alike."""
        return float(np.sqrt(np.mean(self.solution[1] ** 2))) + EXACT

    @cached_property
    def seen(self) -> tuple[float, float]:
        """The lowest and the highest value of the scheduling variable in the records."""
        v = np.concatenate([record.y if self.on == "measurement" else record.setpoint for record in self.trial.records])
        return np.nanmin(v), np.nanmax(v)

    @property
    def tables(self) -> np.ndarray:
        """The (terms, points) gains: kp, ki and any kd."""
        terms = 3 if self.derivative_on else 2
        return self.solution[0][: terms * len(self.points)].reshape(terms, -1)

    @property
    def is_plausible(self) -> bool:
        """Whether the gains have one sign and some gain really changes. Other tables mimic a filter or a late u."""
        tables = self.tables * np.sign(self.tables[1, 0])
        one_sign = np.all(tables[:2] > 0) and tables[-1].min() > -0.05 * tables[-1].max()
        return bool(one_sign and np.any(tables[:2].min(axis=1) < CLEAR * tables[:2].max(axis=1)))

    def refined(self, *settings: str) -> "_Regression":
        """Return the regression with its points, and these settings, moved to where they leave the least."""
        span, n = np.ptp(self.points), len(self.points)
        scale = np.array([span] * n + [self.dt if name == "derivative_filter" else 1.0 for name in settings])
        start = np.append(self.points, [getattr(self, name) for name in settings])

        def moved(shift: np.ndarray) -> _Regression:
            values = start + shift * scale
            # Beyond the log, gains would only be extrapolated.
            points = np.sort(values[:n].clip(*self.seen))
            return replace(self, points=points, **dict(zip(settings, abs(values[n:]), strict=True)))

        found = scipy.optimize.least_squares(
            lambda shift: moved(shift).solution[1] / self.residual, 0 * start, ftol=1e-3, max_nfev=12
        )
        return min(self, moved(found.x), key=lambda regression: regression.residual)

    def controller(self, limits: tuple[float, float] | None) -> ScheduledPID:
        """Return the schedule with the gains that were found."""
        forward = self.solution[0][self.tables.size :]
        # A feedforward gain that moves u by next to nothing is an error of the fit.
        moved = abs(forward) * np.ptp(np.concatenate([record.measured for record in self.trial.records]), axis=0)
        return ScheduledPID(
            self.points,
            *self.tables,
            dt=self.dt,
            on=self.on,  # type: ignore[arg-type]
            limits=limits,
            derivative_on=self.derivative_on or "error",
            derivative_filter=self.derivative_filter if self.derivative_on else 0,
            setpoint_weight=self.setpoint_weight,
            feedforward=forward.squeeze() if np.any(moved > 0.01 * self.trial.scale) else None,
        )


def best_schedule(trial: Trial, dt: float) -> Trial | None:
    """Return the trial under the simplest schedule that fits its records, or None if fixed gains do about as well."""
    y, setpoint, _, u, _ = map(np.concatenate, zip(*trial.records, strict=True))
    if (y.shape[1], u.shape[1]) != (1, 1) or np.sum(free_rows(trial.records)[0]) < 10 * FEWEST_ROWS:
        return None
    rich = [
        _Regression(trial, dt, on, derivative_on, np.linspace(np.nanmin(v), np.nanmax(v), 2 * MOST_POINTS), 1.0, dt)
        for (on, v), derivative_on in product(
            {"measurement": y, "setpoint": setpoint}.items(), ("measurement", "error")
        )
        if np.nanmin(v) < np.nanmax(v) and len(u) > 12 * MOST_POINTS
    ]
    if not rich or len(rich[0].solution[1]) < 12 * MOST_POINTS:
        return None
    richest = min(rich, key=lambda regression: regression.residual)
    if richest.residual > CLEAR**2 * replace(richest, points=richest.points[:1]).residual:
        return None

    found = replace(richest, points=richest.points[[0, -1]])
    settings = ("setpoint_weight", "derivative_filter")
    while len(found.points) < MOST_POINTS and found.residual > NEGLIGIBLE:
        more = (replace(found, points=np.union1d(found.points, [point])) for point in richest.points[1:-1])
        rival = min(more, key=lambda regression: regression.residual).refined(*settings)
        if rival.residual > CLEAR * found.residual and found.residual < BETTER * richest.residual:
            break
        found = rival
    found = _simplified(found.refined(*settings))

    if np.any(np.diff(found.points) <= 0) or not found.is_plausible:
        return None
    low, high = (end if np.sum(u == end) > 2 else np.inf * side for side, end in ((-1, u.min()), (1, u.max())))
    return Trial(trial.records, trial.scale, found.controller(None if np.isinf([low, high]).all() else (low, high)))


def _simplified(found: _Regression) -> _Regression:
    """Return the regression without each setting, term and point that does not clearly lower its residual."""
    allowed = found.residual / CLEAR + NEGLIGIBLE
    for change in ({"setpoint_weight": 1.0}, {"derivative_filter": 0.0}, {"derivative_on": None}):
        found = simpler if (simpler := replace(found, **change)).residual < allowed else found  # type: ignore[arg-type]
    while len(found.points) > 2:
        fewer = (replace(found, points=np.delete(found.points, i)) for i in range(len(found.points)))
        if (simpler := min(fewer, key=lambda regression: regression.residual).refined()).residual > allowed:
            break
        found = simpler
    return found


def _steps(signal: np.ndarray) -> np.ndarray:
    return np.diff(signal, axis=0, prepend=signal[:1])
