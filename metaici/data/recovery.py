"""Recovering a saturated PID from what it logged.

While no limit is active, u - r = kp e + ki dt sum(e) + kd D + a constant, whatever the anti-windup. Linear regression
on those stretches gives the gains. Replays of the whole law then choose the limits and the anti-windup.
"""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from closedloop_envs.controllers import PID
from metaici._util.differences import variation
from metaici._util.errors import FitError, FitWarning
from metaici.data.arrays import bridge_gaps
from metaici.data.checks import as_episodes
from metaici.data.episode import Episode
from metaici.data.replay import ANCHOR_ROWS, replay
from metaici.data.trials import Record, Trial, telling
from metaici.data.wording import describe, requirements, suspicion

# What a term or a setting adds to the `_cost` of a law.
PRICE = 0.05
# Residuals below the first are all alike. Rounding and a sensor's curvature leave up to the second.
EXACT, SLIGHT = 1e-6, 0.02
# A recovered law that leaves more than this, beyond rounding, is not the one that ran.
ACCEPTED = 0.1
FEWEST_ROWS = 12


def fit_controller(episodes: Episode | Iterable[Episode]) -> PID:
    """The PID that gave the logged u from the logged setpoint, y and r.

    It finds the gains (matrices for several channels), the limits that the log reaches, the anti-windup, and what
    the derivative acts on and its filter. Manual stretches, and any controller that the episodes hold, are ignored.

    Raises `FitError` if no PID replays the log. Gives a `FitWarning` if one does only with u shifted or with a
    constant added to r, since a PID holds neither.
    """
    found = recover(as_episodes(episodes))
    if needs := " and ".join(requirements(found)):
        warnings.warn(f"{describe(found.controller)} replays the log only if {needs}.", FitWarning, stacklevel=2)
    return found.controller


def recover(episodes: list[Episode]) -> Trial:
    """`fit_controller`, with the shift of u, the bias and the residual."""
    usable = [episode for episode in episodes if episode.referenced and not (episode.manual or episode.u_assumed)]
    if not usable:
        raise ValueError("A controller is recovered from a logged u with its setpoint or r; these episodes have none.")
    inputs = [Record.of(episode).u for episode in usable]
    scale = variation(np.concatenate(inputs))
    activity = [(np.diff(u, axis=0, prepend=u[:1]) / scale) ** 2 @ np.ones(len(scale)) for u in inputs]
    found = best_pid(telling(usable, activity), scale, usable[0].dt)
    if found is None:
        raise FitError(f"No PID can be recovered: u follows the error on fewer than {FEWEST_ROWS} unsaturated rows.")
    whole = found.but(records=[Record.of(episode) for episode in usable])
    if whole.excess > ACCEPTED:
        raise FitError(
            f"No PID replays this log. The nearest, {describe(found.controller)}, misses u by {whole.residual:.0%} "
            f"of its spread. {suspicion(whole.aligned[0].u, whole.errors[: len(whole.aligned[0].u)], usable[0].dt)}"
        )
    return whole


class _Regression(NamedTuple):
    cost: float
    gains: np.ndarray  # (3, nu, ny): kp, ki and kd
    shift: int
    options: dict[str, Any]


def best_pid(records: list[Record], scale: np.ndarray, dt: float) -> Trial | None:
    """The simplest PID that replays the records best, however well that is. None if they cannot show one."""
    # u is never tried early: a plant's inverse is a PD of the next y, and would pass for its controller.
    base = Trial(records, scale, None)
    found = min((fit for shift in (0, 1, 2) for fit in _regressions(base.but(shift=shift), dt)), key=lambda f: f.cost)
    if not np.isfinite(found.cost) or not found.gains.any():
        return None
    u = np.concatenate([record.u for record in records])
    limits = np.stack([u.min(axis=0), u.max(axis=0)])

    def replayed(fit: _Regression) -> Trial:
        pid = _pid(fit.gains, dt=dt, limits=limits, **fit.options)
        return _best_windup(_with_bias(base.but(controller=pid, shift=fit.shift)))

    trial = replayed(found)
    # A weak integrator does little within a stretch, and shows only in the long run.
    if trial.residual > SLIGHT and not found.gains[1].any():
        integrating = replayed(_regress(base.but(shift=found.shift), dt, integral=True, **found.options))
        trial = integrating if 2 * integrating.residual < trial.residual else trial
    for side, channel in np.ndindex(limits.shape):
        wider = limits.copy()
        wider[side, channel] = (-np.inf, np.inf)[side]
        if _as_good(simpler := _retuned(trial, limits=wider), trial):
            trial, limits = simpler, wider
    # A false limit may have swayed the choice of the anti-windup.
    final = None if np.isinf(limits).all() else limits.squeeze()
    trial = _polished(_best_windup(_retuned(trial, limits=final, anti_windup="clamp", tracking_time=None)))
    return simpler if _as_good(simpler := trial.but(bias=0.0), trial) else trial


def _regressions(trial: Trial, dt: float) -> Iterable[_Regression]:
    for on in ("error", "measurement"):

        def filtered(log_steps: float, on: str = on) -> _Regression:
            return _regress(trial, dt, derivative_on=on, derivative_filter=dt * float(np.exp(log_steps)))

        yield (plain := _regress(trial, dt, derivative_on=on, derivative_filter=0.0))
        if np.isfinite(plain.cost):
            grid = np.linspace(-2, 3, 6)
            start = grid[np.argmin([filtered(point).cost for point in grid])]
            best = scipy.optimize.minimize_scalar(
                lambda point: filtered(point).cost, bounds=(start - 1, start + 1), options={"xatol": 1e-3}
            )
            yield filtered(best.x)


def _regress(trial: Trial, dt: float, integral: bool = False, **options: Any) -> _Regression:
    """The gains by least squares, with a free constant for each unsaturated stretch. Idle terms are dropped."""
    records, derivative = trial.aligned, PID(0, 0, 1, dt=dt, **options)
    if sum(len(record.u) for record in records) < FEWEST_ROWS:
        return _Regression(np.inf, np.zeros(0), trial.shift, options)
    terms, ages = [], []
    for logged, setpoint, _, _ in records:
        y, time = bridge_gaps(logged), np.arange(len(logged))
        ages.append(time - np.maximum.accumulate(np.isnan(logged).any(axis=1) * time))
        slope = replay(derivative, derivative.init(y[0], setpoint[0]), y, setpoint, np.zeros_like(y)).u
        terms.append(np.hstack([setpoint - y, dt * np.cumsum(setpoint - y, axis=0), slope]))
    x, r, u = np.concatenate(terms), *(np.concatenate([getattr(one, name) for one in records]) for name in "ru")
    age = np.concatenate(ages)
    pinned = np.repeat([False, integral, False], x.shape[1] // 3)
    gains, cost = np.zeros((u.shape[1], x.shape[1])), 0.0
    for i, column in enumerate(u.T):
        # The derivative's state is unknown at the start of a record and after a gap, and fades with its filter.
        free = (column > column.min()) & (column < column.max())
        free &= age > min(1 + 8 * derivative.derivative_filter / dt, age.max() / 4)
        stretch = np.cumsum(~free | (age % ANCHOR_ROWS == 0))[free]
        _, first, size = np.unique(stretch, return_index=True, return_counts=True)
        if len(stretch) - len(first) < FEWEST_ROWS:
            return _Regression(np.inf, gains, trial.shift, options)
        rows = np.column_stack([x, (column - r[:, i])])[free]
        rows -= np.repeat(np.add.reduceat(rows, first) / size[:, None], size, axis=0)
        gains[i], own = _sparse_fit(np.linalg.qr(rows, mode="r") / (trial.scale[i] * np.sqrt(len(rows))), pinned)
        cost += own
    extras = bool(trial.shift) / 2 + 2 * bool(derivative.derivative_filter) + (derivative.derivative_on != "error") / 4
    by_term = gains.reshape(len(gains), 3, -1).swapaxes(0, 1)
    return _Regression(cost + PRICE * extras, by_term, trial.shift, options if by_term[2].any() else {})


def _sparse_fit(rows: np.ndarray, pinned: np.ndarray) -> tuple[np.ndarray, float]:
    """The last column from the others, dropping idle ones that are not `pinned`: the coefficients and their cost."""
    size = np.maximum(np.linalg.norm(rows[:, :-1], axis=0), 1e-300)

    def solve(kept: np.ndarray) -> tuple[np.ndarray, float]:
        scaled = np.linalg.lstsq(rows[:, :-1] / size * kept, rows[:, -1], rcond=1e-9)[0] * kept
        miss = np.linalg.norm(rows[:, :-1] / size @ scaled - rows[:, -1])
        return scaled / size, float(_cost(float(miss)) + PRICE * kept.sum())

    kept = np.ones(len(size), dtype=bool)
    best = solve(kept)
    while (kept & ~pinned).any():
        fewer = [kept & (np.arange(len(kept)) != i) for i in np.flatnonzero(kept & ~pinned)]
        kept, found = min(((mask, solve(mask)) for mask in fewer), key=lambda pair: pair[1][1])
        if found[1] > best[1]:
            break
        best = found
    return best


def _pid(gains: np.ndarray, **options: Any) -> PID:
    kp, ki, kd = (gain.item() if gain.size == 1 else gain for gain in gains + 0.0)
    return PID(kp, ki, kd, **options)


def _retuned(trial: Trial, **settings: Any) -> Trial:
    return trial.but(controller=trial.controller.replace(**settings))


def _cost(residual: float) -> float:
    """A term pays its price if it cuts a large residual by 5%, or a slight one to a third."""
    return float(np.log(np.hypot(residual, SLIGHT)) + PRICE * np.log(residual + EXACT))


def _as_good(simpler: Trial, trial: Trial) -> bool:
    return _cost(simpler.residual) <= _cost(trial.residual) + PRICE


def _with_bias(trial: Trial) -> Trial:
    """An input without an integrator may have a constant added."""
    unlimited = _retuned(trial, limits=None)
    u, (low, high) = np.concatenate([record.u for record in trial.aligned]), trial.controller.limits
    miss = np.ma.median(np.ma.masked_array(unlimited.errors, (u <= low) | (u >= high)), axis=0).filled(0)
    return trial.but(bias=miss * trial.scale * ~np.atleast_2d(trial.controller.ki).any(axis=1))


def _best_windup(trial: Trial) -> Trial:
    if not trial.controller.ki.any() or trial.controller.limits is None or trial.residual < EXACT:
        return trial
    times = [None, *trial.controller.dt * np.geomspace(1, 256, 5)]
    others = [_retuned(trial, anti_windup="back_calculation", tracking_time=time) for time in times]
    best = min(others, key=lambda other: other.residual)
    for simpler in (_retuned(trial, anti_windup="conditional"), trial):
        best = simpler if _as_good(simpler, best) else best
    return best


def _polished(trial: Trial) -> Trial:
    """Every number that is not zero, refined on the replay itself."""
    if not EXACT < trial.residual < 0.5:
        return trial
    names = [
        n for n in ("kp", "ki", "kd", "derivative_filter", "tracking_time") if np.any(getattr(trial.controller, n))
    ]
    start = [np.array(getattr(trial.controller, name)) for name in names]
    ends = np.cumsum([np.count_nonzero(value) for value in start])

    def scaled(logs: np.ndarray) -> Trial:
        values = [value.copy() for value in start]
        for value, part in zip(values, np.split(logs, ends[:-1]), strict=True):
            value[value != 0] *= np.exp(part - 1)
        return _retuned(trial, **dict(zip(names, values, strict=True)))

    found = scipy.optimize.least_squares(
        lambda logs: scaled(logs).errors.ravel(),
        np.ones(ends[-1]),
        diff_step=1e-4,
        bounds=(0.5, 1.5),
        ftol=1e-2,
        gtol=None,
        max_nfev=8,
    )
    return min(trial, scaled(found.x), key=lambda other: other.residual)
