"""Which form of PID a log shows, and its gains, by separable least squares.

While no limit is active, whatever the anti-windup,

    u - r = kp (e - (1 - b) s) + ki dt sum(e) + kd D + F d + a constant for each such stretch,

in the notation of `PID`. Given a form (the weight b, the ramp, the filters and the dead band), that is linear in the
gains. A cascade is the same with -y[inner] as one more term, and with all but F d passed through the inner PI.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from closedloop_envs.controllers import PID, Cascade
from closedloop_envs.controllers.pid import dead_zone
from metaici._util.filters import low_pass
from metaici.data.arrays import bridge_gaps
from metaici.data.replay import anchors, replay
from metaici.recovery.least_squares import REJECTED, LeastSquares, solve
from metaici.recovery.trials import (
    BETTER,
    EXACT,
    PRICE,
    SLIGHT,
    Record,
    Trial,
    free_rows,
    is_rounding,
    last_digit,
    misfit,
    unround,
    wanders,
)

FEWEST_ROWS = 12
# The longest time constant of a filter, in rows.
LONGEST = 50
# Filters can follow skipped steps and uneven stamps. Where much is left unexplained, a form costs this many terms.
DOUBT = 15
# The numbers of a form, each with the value at which it does nothing.
IDLE = {
    "measurement_filter": 0.0,
    "setpoint_rate": np.inf,
    "dead_band": 0.0,
    "derivative_filter": 0.0,
    "inner_rate": 0.0,
    "setpoint_weight": 1.0,
}
# With y = 0 its u is the setpoint behind a ramp of 1 in each row.
_RAMP = PID(1, dt=1, setpoint_rate=1)


@dataclass(frozen=True)
class Form:
    """The settings of a PID besides its gains and limits. `inner_rate` is ki / kp of a cascade's inner loop."""

    measurement_filter: float = 0.0
    setpoint_rate: float = np.inf
    dead_band: float = 0.0
    derivative_filter: float = 0.0
    inner_rate: float = 0.0
    setpoint_weight: float = 1.0
    dead_band_form: str = "subtract"
    derivative_on: str = "error"  # While the form is being found, "either" frees the setpoint's share in P and D.

    @property
    def active(self) -> list[str]:
        """The numbers that do something."""
        return [name for name, idle in IDLE.items() if getattr(self, name) != idle]


class Estimate(NamedTuple):
    """A law without its limits, and the share of u's spread that it leaves on the rows where none is active."""

    controller: Any
    residual: float
    explained: bool  # whether the log's last digits account for that


class Regression:
    """The equation above on the records of a trial.

    inner: the output on which a cascade's inner loop acts, or None for one PID.
    hurried: what becomes of the rows in which u moves at its top speed. They "break" a stretch; or they are only
        left out ("skip"), as the integrator runs on; or they "count", as that speed is no limit.
    """

    def __init__(self, trial: Trial, dt: float, inner: int | None = None, hurried: str = "break") -> None:
        self.trial, self.dt, self.inner, self.hurried, self.scale = trial, dt, inner, hurried, trial.scale
        self.records = [record._replace(y=bridge_gaps(record.y)) for record in trial.aligned]
        self.finer = [unround(record) for record in trial.aligned]
        y, setpoint, r, u, self.measured = map(np.concatenate, zip(*trial.aligned, strict=True))
        self.outer = [i for i in range(y.shape[1]) if i != inner]
        self.target, self.digits = (u - r) / self.scale, last_digit(u) / np.sqrt(12) / self.scale
        self.errors = np.abs(setpoint - y)[:, self.outer][~np.isnan(y).any(axis=1)]
        self.jump = max(np.abs(np.diff(record.setpoint, axis=0)).max(initial=0) for record in self.records)
        # A filter's state is unknown at the start of a record and after a gap. It fades as the rows age.
        time = np.arange(len(y))
        unknown = np.isnan(y).any(axis=1) | np.isin(time, np.cumsum([0, *(len(one.u) for one in self.records)]))
        self.age = time - np.maximum.accumulate(unknown * time)
        unsaturated, unhurried, self.stride = free_rows(trial.aligned)
        if hurried == "count":
            self.stride = np.full(len(self.scale), np.inf)
        self.free = unsaturated & (unhurried | (hurried == "count"))
        breaks = ~(self.free if hurried == "break" else unsaturated)
        outside, fresh = np.hstack([setpoint, self.measured]), unknown.copy()
        for start, stop in pairwise([*np.flatnonzero(unknown), len(y)]):
            fresh[start + anchors(outside[start:stop], trial.anchor_rows)] = True
        self.stretch = np.cumsum(breaks | fresh[:, None], axis=0)
        self._ramp = cache(self._ramp)  # type: ignore[method-assign]
        self._rows = cache(self._rows)  # type: ignore[method-assign]
        if self.usable and (self.measured.size or r.any()):
            # What is added to C can hold u inside a limit while the integrator is clamped at it.
            forward = self._fit(Form(derivative_on="either"))[0]
            added = r + self.scale * (self.measured @ forward[:, forward.shape[1] - self.measured.shape[1] :].T)
            sides = [(side * (u - 1.3 * added) >= np.max(side * u, axis=0), side * u) for side in (1, -1)]
            clamped = np.any([past & (np.mean(v == v.max(axis=0), axis=0) > 0.02) for past, v in sides], axis=0)
            if np.mean(self.free & ~clamped) > self.free.mean() / 3:
                self.free, self.stretch = self.free & ~clamped, self.stretch + np.cumsum(clamped, axis=0)
                self._rows.cache_clear()  # type: ignore[attr-defined]

    @property
    def usable(self) -> bool:
        """Whether each input has enough free rows."""
        return all(len(rows) - len(first) >= FEWEST_ROWS for rows, first, _ in self._rows(1))

    @property
    def spread(self) -> float:
        """The residual of a law with no gains."""
        return _rms(self._errors(Form(), np.zeros((len(self.scale), self._terms(Form()).shape[1]))))

    @property
    def drifts(self) -> bool:
        """Whether a textbook PID leaves errors that matter, and that wander."""
        errors = self._errors(Form(), None)
        return _rms(errors) > SLIGHT / 2 and wanders(errors)

    def estimate(self, integral: bool = False) -> Estimate:
        """Return the simplest law that explains u about as well as the richest. With `integral`, it has that term."""
        richest = self.richest
        gains, best = self._fit(richest)
        explained = is_rounding(best, self.digits.max(), self._rounding(richest, gains))
        # The rounding of u is white, so beside it alone a far smaller gain is still real.
        sharpness = 4 if EXACT < best < 1.15 * self.digits.max() else 1
        form_price = DOUBT if self.trial.slow else 1 if explained else 1 + DOUBT * best**2 / (best**2 + SLIGHT**2)

        @cache
        def judge(form: Form) -> tuple[float, Form, np.ndarray]:
            form = self._refine(form)
            gains, cost = self._prune(form, lambda residual: sharpness * misfit(residual, explained), best, integral)
            # A filter in D alone and one on y stand in for each other, with other gains, unless the setpoint tells
            # them apart. A weight undoes that, and is then more often seen with the second.
            price = sum(1 if n == "setpoint_weight" and not self.trial.slow else form_price for n in form.active)
            price -= (form.setpoint_weight == 0) / 2
            price += DOUBT * (0.95 < form.setpoint_weight < 1.05 and form.setpoint_weight != 1 and best > EXACT)
            price += bool(form.derivative_filter) * (0.5 if self.jump else -0.25) + (form.derivative_on != "error") / 4
            return cost + PRICE * price, form, gains

        weight = 0.5 if self.jump else 1.0
        starts = (replace(richest, derivative_on=on, setpoint_weight=weight) for on in ("error", "measurement"))
        found = min(map(judge, starts), key=lambda result: result[0])
        while True:
            rival = min(map(judge, _neighbours(found[1], weight, self.dt)), key=lambda result: result[0])
            if rival[0] > found[0] - PRICE / 10:
                break
            found = rival
        _, form, gains = found
        residual = _rms(self._errors(form, gains))
        explained = is_rounding(residual, self.digits.max(), self._rounding(form, gains))
        return Estimate(self._controller(form, gains), residual, explained)

    @cached_property
    def richest(self) -> Form:
        """The form with the least residual, however many settings it has."""
        # Without its inner integrator, a cascade can be mimicked through the plant, and a search would stop there.
        rates = [0.0] if self.inner is None else [0.03 / self.dt, 0.2 / self.dt]
        return min((self._search(Form(derivative_on="either", inner_rate=rate)) for rate in rates), key=self.residual)

    def _search(self, form: Form) -> Form:
        """Add whichever number of the form helps most, scanned over its whole range, until none does."""
        times = self.dt * np.geomspace(0.15, LONGEST / 2, 8)
        grids = {"measurement_filter": times, "derivative_filter": times[:-1]}
        if self.jump:
            grids["setpoint_rate"] = self.jump / self.dt / np.geomspace(1.2, 1000, 14)
        if (reach := np.quantile(self.errors, 0.95)) > 0:
            grids["dead_band"] = reach * np.geomspace(0.003, 1, 12)
        for _ in range(8):
            if (residual := self._fit(form)[1]) < EXACT + self.digits.max():
                break
            bases = [(replace(form, dead_band_form=kind), "dead_band") for kind in ("subtract", "cut")]
            bases += [(form, name) for name in grids if name != "dead_band"]
            rivals = [self._scan(base, name, grids[name]) for base, name in bases if name in grids]
            rival = min(map(self._refine, sorted(rivals, key=self.residual)[:2]), key=self.residual)
            if self.residual(rival) > 0.985 * residual:
                break
            form = rival
        return self._refine(form)

    def _scan(self, form: Form, name: str, grid: np.ndarray) -> Form:
        """Return the form with the best value of one number: from a geometric grid, and then refined."""

        def residual(log: float) -> float:
            return self.residual(replace(form, **{name: float(np.exp(log))}))  # type: ignore[arg-type]

        logs = np.log(grid)
        start, step = min(logs, key=residual), abs(logs[1] - logs[0])
        # A band that cuts has to be met closely, as the residual falls in steps and has no slope to follow.
        options = {"xatol": 1e-5 if name == "dead_band" and form.dead_band_form == "cut" else 0.03}
        found = scipy.optimize.minimize_scalar(residual, bounds=(start - step, start + step), options=options)
        return replace(form, **{name: float(np.exp(min(found.x, start, key=residual)))})  # type: ignore[arg-type]

    def _refine(self, form: Form) -> Form:
        """Return the form with all its active numbers refined by Gauss-Newton. A weight of 0 stays 0."""
        names = [n for n in form.active if getattr(form, n) and (n, form.dead_band_form) != ("dead_band", "cut")]
        if not names:
            return form
        start, skipped = np.array([getattr(form, name) for name in names]), self._skipped(form)

        def scaled(factors: np.ndarray) -> Form:
            return replace(form, **dict(zip(names, (start * factors).tolist(), strict=True)))

        found = scipy.optimize.least_squares(
            lambda factors: self._errors(scaled(factors), None, skipped),
            np.ones(len(names)),
            bounds=(
                1e-3,
                [
                    max(LONGEST * self.dt / x, 1) + 1e-6 if "filter" in n else 30
                    for n, x in zip(names, start, strict=True)
                ],
            ),
            diff_step=1e-5,
            ftol=1e-3,
            gtol=1e-15,
            max_nfev=12,
        )
        return scaled(found.x)

    def _prune(
        self, form: Form, misfit: Callable[[float], float], best: float, integral: bool
    ) -> tuple[np.ndarray, float]:
        """Return the (nu, terms) gains with idle ones at 0, and their cost. `best` is any form's least residual."""
        terms, ny = self._terms(form), len(self.outer)
        pinned = np.zeros(terms.shape[1], dtype=bool)
        pinned[ny : 2 * ny], pinned[3 * ny : 3 * ny + (self.inner is not None)] = integral, True

        def cost(problem: LeastSquares, gains: np.ndarray) -> float:
            residual, blurred = problem.residual(gains), problem.blurred(gains)
            # To do a little better than rounding allows, a law must be smoothing the log's last digit.
            if blurred > problem.digit / 2 and residual < min(1.1 * np.hypot(blurred, problem.digit), 1.6 * best):
                residual = min(residual, best)
            # Gains of mixed sign mimic a filter or a delay, and a weight above 1 a ramp. They must leave nothing,
            # and do clearly better than any others.
            pid = gains[: 3 * ny].reshape(3, ny)
            odd = np.sum((pid > 0).any(axis=0) & (pid < 0).any(axis=0)) + pid[1].any() * (form.setpoint_weight > 1.05)
            doubt = misfit(BETTER * residual + EXACT) - misfit(residual) + 3 * PRICE
            doubt = doubt if residual < 1.2 * problem.digit + EXACT else REJECTED
            return misfit(residual) + PRICE * np.count_nonzero(gains) + doubt * odd

        blurs = self._centre(np.hstack([self._terms(form, self.finer) - terms, 0 * self.target]), form)
        parts = zip(self._centre(np.hstack([terms, self.target]), form), blurs, self.digits, strict=True)
        found = [LeastSquares(rows, blur[:, :-1], digit).prune(cost, pinned) for rows, blur, digit in parts]
        return np.array([gains for gains, _ in found]), sum(total for _, total in found)

    def _controller(self, form: Form, scaled: np.ndarray) -> Any:
        gains, ny = scaled * self.scale[:, None] + 0.0, len(self.outer)
        pid = gains[:, : 3 * ny].reshape(len(gains), 3, ny).swapaxes(0, 1)
        forward = gains[:, gains.shape[1] - self.measured.shape[1] :]
        options: dict[str, Any] = {name: getattr(form, name) for name in form.active if name != "inner_rate"}
        options |= {"dead_band_form": form.dead_band_form} if form.dead_band else {}
        options |= {"derivative_on": form.derivative_on} if pid[2].any() else {"derivative_filter": 0}
        of_u: dict[str, Any] = {"feedforward": _plain(forward) if forward.any() else None, "dt": self.dt}
        if self.inner is None:
            return PID(_plain(pid[0]), _plain(pid[1]), _plain(pid[2]), **options, **of_u)
        gain = gains[0, 3 * ny]
        kp, ki, kd = map(_plain, pid / (gain or np.inf))
        outer = PID(kp, ki, kd, **options, dt=self.dt)
        return Cascade(outer, PID(gain, gain * form.inner_rate, **of_u), inner_output=self.inner)

    def _terms(self, form: Form, records: list[Record] | None = None) -> np.ndarray:
        """Return the (rows, terms) regressors: P, I and D of each outer output, the inner output, the disturbances."""
        parts = []
        for i, (y, _, _, _, measured) in enumerate(records or self.records):
            s = self._ramp(i, form.setpoint_rate, records is not None)
            m = first_order_lag(y[:, self.outer], form.measurement_filter / self.dt)
            e = dead_zone(s - m, np.array(form.dead_band), form.dead_band_form)
            slopes = (
                np.hstack([e, -m]) if form.derivative_on == "either" else e if form.derivative_on == "error" else -m
            )
            columns = [
                e - (1 - form.setpoint_weight) * s,
                self.dt * np.cumsum(e, axis=0),
                first_order_lag(
                    np.diff(slopes, axis=0, prepend=slopes[:1]) / self.dt, form.derivative_filter / self.dt
                ),
                s if form.derivative_on == "either" else s[:, :0],
                y[:, :0] if self.inner is None else -y[:, [self.inner]],
            ]
            terms = np.hstack(columns)
            if form.inner_rate:
                terms = terms + form.inner_rate * self.dt * np.cumsum(terms - terms[0], axis=0)
            parts.append(np.hstack([terms, measured]))
        return np.concatenate(parts)

    def _ramp(self, i: int, rate: float, finer: bool) -> np.ndarray:
        """Return the setpoint of record i, behind a ramp."""
        y, setpoint = (signal[:, self.outer] for signal in (self.finer if finer else self.records)[i][:2])
        if np.isinf(rate):
            return setpoint
        stride, zero = rate * self.dt, np.zeros_like(y)
        # Within the noise of the setpoint the loop was at rest. Further off, the ramp is taken to start from y.
        resting = np.abs(y[0] - setpoint[0]) < 0.25 * self.jump
        return stride * replay(_RAMP, np.where(resting, setpoint[0], y[0]) / stride, zero, setpoint / stride, zero).u

    def _skipped(self, form: Form) -> int:
        """Return how many rows it takes the filters to forget their start."""
        return int(min(1 + 8 * (form.measurement_filter + form.derivative_filter) / self.dt, self.age.max() / 4))

    def _rows(self, skipped: int) -> list[tuple[np.ndarray, ...]]:
        """Return, for each input, the rows that count, the first of each stretch among them, and their lengths."""
        rows = [np.flatnonzero(free & (self.age > skipped)) for free in self.free.T]
        stretches = (
            np.unique(labels[kept], return_index=True, return_counts=True)
            for labels, kept in zip(self.stretch.T, rows, strict=True)
        )
        return [(kept, first, sizes) for kept, (_, first, sizes) in zip(rows, stretches, strict=True)]

    def _centre(self, columns: np.ndarray, form: Form, skipped: int | None = None) -> Iterator[np.ndarray]:
        """Yield each input's regressors and its target, one of the last nu columns, less each stretch's mean.

        They are scaled so that a norm is an rms. An inner integrator turns the outer constant into a slope, too.
        """
        nu = len(self.scale)
        for i, (rows, first, sizes) in enumerate(self._rows(self._skipped(form) if skipped is None else skipped)):
            if len(rows) - len(first) < FEWEST_ROWS:
                rows, first, sizes = self._rows(1)[i]
            part = np.column_stack([columns[:, :-nu], columns[:, i - nu], np.arange(len(columns))])[rows]
            part -= np.repeat(np.add.reduceat(part, first) / sizes[:, None], sizes, axis=0)
            part, time = part[:, :-1], part[:, -1:]
            if form.inner_rate:
                slopes = np.add.reduceat(part * time, first) / (np.add.reduceat(time**2, first) + 1e-9)
                part = part - time * np.repeat(slopes, sizes, axis=0)
            yield part / np.sqrt(len(rows) - len(first))

    def _fit(self, form: Form) -> tuple[np.ndarray, float]:
        """Return the (nu, terms) gains by least squares, and their residual."""
        parts = list(self._centre(np.hstack([self._terms(form), self.target]), form))
        gains = np.array([solve(rows) for rows in parts])
        return gains, _rms(
            np.concatenate([rows[:, -1] - rows[:, :-1] @ own for rows, own in zip(parts, gains, strict=True)])
        ) / np.sqrt(len(parts))

    def residual(self, form: Form) -> float:
        """Return the residual of the best gains under a form."""
        return self._fit(form)[1]

    def _errors(self, form: Form, gains: np.ndarray | None, skipped: int | None = None) -> np.ndarray:
        parts = self._centre(np.hstack([self._terms(form), self.target]), form, skipped)
        errors = [
            rows[:, -1] - rows[:, :-1] @ (solve(rows) if gains is None else gains[i]) for i, rows in enumerate(parts)
        ]
        return np.concatenate(errors) / np.sqrt(len(errors))

    def _rounding(self, form: Form, gains: np.ndarray) -> float:
        moved = np.hstack([self._terms(form, self.finer) - self._terms(form), 0 * self.target])
        sizes = [np.linalg.norm(rows[:, :-1] @ own) for rows, own in zip(self._centre(moved, form), gains, strict=True)]
        return float(np.sqrt(np.mean(np.square(sizes) + self.digits**2)))


def _neighbours(form: Form, weight: float, dt: float) -> Iterator[Form]:
    """Yield the forms one step away: simpler ones, and those whose filter and weight can mimic this one's."""
    yield replace(form, derivative_on="error" if form.derivative_on == "measurement" else "measurement")
    for name in form.active:
        yield replace(form, **{name: IDLE[name]})  # type: ignore[arg-type]
    if 0 < form.setpoint_weight < 0.1:
        yield replace(form, setpoint_weight=0.0)
    slowest = max(form.measurement_filter, form.derivative_filter)
    for on_y, in_d in ((slowest or dt, 0.0), (0.0, slowest or dt)):
        for b in {1.0, weight} if slowest else {form.setpoint_weight}:
            yield replace(form, measurement_filter=on_y, derivative_filter=in_d, setpoint_weight=b)


def first_order_lag(signal: np.ndarray, rows: float) -> np.ndarray:
    """Return the signal behind a first-order filter of that many rows, which starts at its first value."""
    if not rows:
        return signal
    return signal[0] + low_pass(signal - signal[0], rows / (1 + rows)) / (1 + rows)


def _rms(errors: np.ndarray) -> float:
    return float(np.linalg.norm(errors))


def _plain(gain: np.ndarray) -> Any:
    return gain.item() if gain.size == 1 else gain
