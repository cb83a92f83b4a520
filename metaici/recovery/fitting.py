"""Recovering a saturated PID, or a cascade of two, from what it logged.

A regression on the rows where no limit is active gives the form and the gains. Replays of the whole law then choose
the limits and the anti-windup.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.optimize

from closedloop_envs.controllers import PID, Cascade, ScheduledPID
from closedloop_envs.controllers.feedforward import SETTINGS as LEAD_LAG
from metaici._util.differences import variation
from metaici._util.errors import FitError, FitWarning
from metaici.data.checks import as_episodes
from metaici.data.episode import Episode
from metaici.data.repeats import update_period
from metaici.recovery.forms import FEWEST_ROWS, Estimate, Form, Regression
from metaici.recovery.lead_lag import likeliest_lead_lag
from metaici.recovery.retuning import likeliest_retuning
from metaici.recovery.schedule import best_schedule
from metaici.recovery.trials import (
    BETTER,
    EXACT,
    PRICE,
    SLIGHT,
    UNSEEN,
    Record,
    Trial,
    busiest_stretches,
    free_rows,
    misfit,
    with_sample_time,
)
from metaici.recovery.wording import changes, describe, in_words, requirements, slower_than_log, suspicion

# A recovered law that leaves more than this, beyond rounding, is not the one that ran.
ACCEPTED = 0.1
# The settings that are refined on the replay, where they are in use.
REFINED = ("kp", "ki", "kd", "derivative_filter", "tracking_time", "setpoint_weight", "setpoint_rate", "rate_limit")


def fit_controller(episodes: Episode | Iterable[Episode]) -> PID | Cascade | ScheduledPID:
    """Return the simplest PID that gave the logged u from the logged setpoint, y, r and disturbances.

    It finds the gains (matrices for several channels), the limits that the log reaches and every other setting of
    `PID`. With two outputs and one input the result may be a `Cascade`, and for a single loop a `ScheduledPID`.
    Manual stretches, and any controller that the episodes hold, are ignored.

    Raises `FitError` if no such law replays the log, or if the gains change within it. Gives a `FitWarning` if one
    does only with u shifted or with a constant added to r, since a PID holds neither. If the controller runs only
    once in several rows, the result has its gains at the log's sample time, and a `FitWarning` says so.
    """
    found = recover(as_episodes(episodes))
    if needs := " and ".join(requirements(found)):
        warnings.warn(f"{describe(found.controller)} replays the log only if {needs}.", FitWarning, stacklevel=2)
    if found.period > 1:
        warnings.warn(slower_than_log(found.period, found.controller.dt), FitWarning, stacklevel=2)
    return found.controller


def split_by_controller(episodes: Episode | Iterable[Episode]) -> list[Episode]:
    """Return the episodes cut wherever the gains were changed, each part under its own recovered controller.

    Any bias is added to r. Raises `FitError` if some part has no controller, or has u logged late.
    """
    parts = []
    for group, found in recover_each(as_episodes(episodes)):
        if found.shift:
            raise FitError(f"{describe(found.controller)} replays the log only if {requirements(found)[0]}.")
        parts += [episode.under(found.controller, bias=found.bias) for episode in group]
    return parts


def recover_each(episodes: list[Episode]) -> list[tuple[list[Episode], Trial]]:
    """Return the episodes in order, in groups that ran under one set of gains, each with its law."""
    try:
        return [(episodes, recover(episodes))]
    except Retuned as change:
        index, row = change.place
        cut = episodes[index]
        before, after = [*episodes[:index], *([cut[:row]] if row else [])], [cut[row:], *episodes[index + 1 :]]
        try:
            return recover_each(before) + recover_each(after)
        except FitError:  # Then the change was no retuning, and the rows of a part would mean nothing to the user.
            raise _unexplained(change.nearest) from None


class Retuned(FitError):
    """The gains change at `place`: the index of an episode, and a row of it."""

    place: tuple[int, int]
    nearest: Trial  # the whole log under the law of the side that fits most of its rows


def recover(episodes: list[Episode]) -> Trial:
    """Return the controller of `fit_controller` as a trial, which also holds the shift of u, the bias and residual."""
    index = [i for i, e in enumerate(episodes) if e.referenced and not (e.manual or e.u_assumed)]
    if not index:
        raise ValueError("A controller is recovered from a logged u with its setpoint or r; these episodes have none.")
    usable, dt = [episodes[i] for i in index], episodes[0].dt
    records = [Record.of(episode) for episode in usable]
    scale = variation(np.concatenate([record.u for record in records]))
    activity = [(np.diff(one.u, axis=0, prepend=one.u[:1]) / scale) ** 2 @ np.ones(len(scale)) for one in records]
    found = best_pid(stretches := busiest_stretches(usable, activity), scale, dt)
    whole = found and found.but(records=records)
    richer = None if whole and whole.explained else _richer_law(Trial(records, scale, None), stretches, dt)
    if richer and richer.excess < SLIGHT and (whole is None or BETTER * richer.residual < whole.residual):
        return richer
    if whole is None:
        raise FitError(
            "No PID can be recovered: u does not follow the error, too few of its rows are free of any limit, or laws "
            "of different structure fit alike. " + suspicion(records[0].u, np.ones_like(records[0].u), dt)
        )
    if not whole.explained and (retuning := _retuning(whole, dt)):
        place, laws = retuning
        change = Retuned(
            f"No one PID replays this log: the gains change at row {place[1]} of episode {index[place[0]]}. "
            "split_by_controller gives an episode for each set of gains."
        )
        change.place = index[place[0]], place[1]
        change.nearest = min((law.but(records=records) for law in laws), key=lambda law: np.median(abs(law.errors)))
        raise change
    if whole.excess > ACCEPTED:
        raise _unexplained(whole)
    return whole


def _unexplained(nearest: Trial) -> FitError:
    """Return the error for a log that no law replays, with the rows in which the nearest law fails."""
    worst = max(nearest.records, key=lambda record: len(record.u) * nearest.but(records=[record]).residual ** 2)
    own = nearest.but(records=[worst])
    return FitError(
        f"No PID replays this log. The nearest, a {in_words(nearest.controller)}, misses u by "
        f"{nearest.residual:.0%} of its spread. {suspicion(own.aligned[0].u, own.local_errors, own.controller.dt)}"
    )


def _richer_law(whole: Trial, stretches: list[Record], dt: float) -> Trial | None:
    """Return the log under a PID with lead-lag feedforward, or under a gain schedule, if its stretches suggest one."""
    if (lead_lag := likeliest_lead_lag(stretches)) is None:
        schedule = best_schedule(whole.but(records=stretches), dt)
        return schedule and schedule.but(records=whole.records)
    shaped = [record._replace(measured=lead_lag.along(record.measured)) for record in stretches]
    if (found := best_pid(shaped, whole.scale, dt)) is None:
        return None
    settings = {name: dt * times.squeeze() for name, times in zip(LEAD_LAG, lead_lag, strict=True)}
    return _retune(found, **settings).but(records=whole.records)


def _retuning(whole: Trial, dt: float) -> tuple[tuple[int, int], list[Trial]] | None:
    """Return the record and row at which the gains change, and each side's law, if those do far better than one."""
    if (found := likeliest_retuning(whole.records)) is None:
        return None
    place, sides = found
    shared = whole.but(records=[*sides[0], *sides[1]]).residual
    laws = []
    for side in sides:
        if (law := best_pid(side, whole.scale, dt)) is None or BETTER * law.residual > shared:
            return None
        laws.append(law)
    # Each law has to fail on the other side, and not only by the errors that a slow log leaves at each setpoint step.
    crossed = min(law.but(records=side).residual for law, side in zip(laws, sides[::-1], strict=True))
    steady = crossed < (BETTER**2 if any(law.slow for law in [whole, *laws]) else BETTER) * max(
        law.residual for law in laws
    )
    return None if steady or not changes(laws[0].controller, laws[1]) else (place, laws)


def best_pid(records: list[Record], scale: np.ndarray, dt: float) -> Trial | None:
    """Return the simplest law that replays the records best, however well that is; or None if they show none."""
    period = update_period([record.u for record in records])
    if period > 1:
        updates = [kept for record in records if len((kept := record.at_updates(period)).u)]
        if (found := _best_pid_of_every_row(updates, scale, period * dt)) and not found.slow:
            law = with_sample_time(found.controller, dt)
            found = found.but(records=records, controller=law, shift=period * found.shift, period=period)
            # A coarse last digit also holds u for several rows, but then the same law fits the rows in between.
            if found.excess < ACCEPTED and BETTER * found.residual < found.but(period=1).residual:
                return found
    return _best_pid_of_every_row(records, scale, dt)


def _best_pid_of_every_row(records: list[Record], scale: np.ndarray, dt: float) -> Trial | None:
    """Return the result of `best_pid` for a controller that runs at least once in each row."""
    base, shape = Trial(records, scale, None), (records[0].y.shape[1], len(scale))
    # u is never tried early: a plant's inverse is a PD of the next y, and would pass for its controller.
    shifts = {shift: found for shift in (0, 1, 2) for found in _regressions(base.but(shift=shift), dt)[:1]}
    plain = {shift: one.residual(Form(derivative_on="either")) for shift, one in shifts.items()}
    # A late u passes for a derivative of the wrong sign, which a law may not have.
    if {0, 1} <= plain.keys() and 0.8 * plain[0] < plain[1] < 1.05 * plain[0]:
        plain[0] = max(plain[0], shifts[0].estimate().residual)
    likely = [
        shift for shift in plain if not shift or plain[shift] < min(*plain.values(), 0.8 * plain.get(0, 1)) + EXACT
    ]
    regressions = [one for shift in likely for one in _regressions(base.but(shift=shift), dt)]
    if shape == (2, 1) and regressions and min(one.residual(one.richest) for one in regressions) > EXACT:
        regressions += [one for inner in (1, 0) for one in _regressions(base.but(shift=likely[-1]), dt, inner)]
        regressions += [one for inner in (1, 0) for one in _regressions(base, dt, inner) if likely[-1]]
    least = {one: one.residual(one.richest) for one in regressions}
    estimates = [(one, one.estimate()) for one in least if least[one] < 2 * min(least.values()) + EXACT]
    # Where u is mostly at a limit, any law that pushes the right way replays it. Only the free rows show the gains.
    estimates = [(one, estimate) for one, estimate in estimates if estimate.residual < one.spread / 2]
    if not estimates:
        return None
    near = 2 * min(estimate.residual for _, estimate in estimates) + EXACT
    trials = [_law(*pair) for pair in estimates if pair[1].residual < near]
    # A law that is found afresh ten times as often is no rival to one that explains the log.
    slow = any(trial.slow for trial in trials) and not any(trial.explained for trial in trials if not trial.slow)
    trials = [trial for trial in trials if trial.slow == slow]
    explained = min(trials, key=lambda trial: trial.residual).explained
    # The inner output follows u. If that lets one PID and a cascade fit alike, the log does not say which ran.
    rivals = [one for one in least if least[one] < 1.3 * min(least.values())]
    if (
        not explained
        and len({one.inner for one in rivals if one.inner is None or one.richest.inner_rate > 1e-3 / dt}) > 1
    ):
        return None
    return _logged_cascade(min(trials, key=lambda trial: misfit(trial.residual, explained) + PRICE * _terms(trial)), dt)


def _regressions(trial: Trial, dt: float, inner: int | None = None) -> list[Regression]:
    """Return a regression for each way to treat the rows in which u moves fastest: as a rate limit, or not."""
    if sum(len(record.u) for record in trial.aligned) <= FEWEST_ROWS:
        return []
    found = [Regression(trial, dt, inner)]
    if np.isfinite(found[0].stride).any():
        # Behind coarse digits, any smooth signal seems to have a top speed.
        coarse = np.any(found[0].stride < 30 * found[0].digits * trial.scale)
        found += [Regression(trial, dt, inner, hurried) for hurried in ("skip", "count")[: 1 + int(coarse)]]
    return [regression for regression in found if regression.usable]


def _law(regression: Regression, estimate: Estimate) -> Trial:
    """Return the estimate completed to a whole law, or a law with a slower log or an integrator if that fits better."""
    trial, dt, rate = regression.trial, regression.dt, regression.stride / regression.dt
    integrates = getattr(estimate.controller, "outer", estimate.controller).ki.any()
    found = _complete(trial, estimate.controller, rate)
    if integrates and regression.inner is None and regression.drifts:
        slow = Regression(trial.but(slow=True), dt, hurried=regression.hurried)
        possible = slow.usable and (not estimate.explained or slow.residual(Form()) < estimate.residual)
        if possible and (rival := slow.estimate(integral=True)).residual < 0.9 * estimate.residual:
            pid = rival.controller
            skipping = _complete(slow.trial, pid.replace(kp=pid.kp + UNSEEN * dt * pid.ki), rate)
            # Its state is fitted ten times as often, so a law that does better without that help is the true one.
            return min(found, skipping, key=lambda other: other.residual)
    # A weak integrator does little within a stretch, and shows only in the long run.
    if not integrates and not found.explained and (regression.inner is not None or found.residual > SLIGHT):
        integrating = _complete(trial, regression.estimate(integral=True).controller, rate)
        if 2 * integrating.residual < found.residual or _terms(integrating) < _terms(found):
            return min(found, integrating, key=lambda other: other.residual)
    return found


def _complete(trial: Trial, controller: Any, rate: np.ndarray) -> Trial:
    """Return the trial under this controller, with the limits, bias and anti-windup that replay the log best."""
    u = np.concatenate([record.u for record in trial.records])
    limits, rated = np.stack([u.min(axis=0), u.max(axis=0)]), np.isfinite(rate).any()
    rate = np.where(np.isfinite(rate), rate, np.ptp(u, axis=0) / controller.dt)
    trial = _retune(trial.but(controller=controller), limits=limits, rate_limit=rate.squeeze() if rated else None)
    trial = _best_windup(_with_bias(trial))
    # The regression does not see that an integrator is clamped while u is free, and a ramp can mimic that.
    ramps = [
        name for name, value in trial.controller.flat_settings().items() if name.endswith("setpoint_rate") and value
    ]
    if ramps and _as_good(simpler := _best_windup(_retune(trial, **dict.fromkeys(ramps))), trial):
        trial = simpler
    trial = _hidden_by_limits(trial)
    if rated and _as_good(simpler := _retune(trial, rate_limit=None), trial):
        trial = simpler
    for side, channel in np.ndindex(limits.shape):
        wider = limits.copy()
        wider[side, channel] = (-np.inf, np.inf)[side]
        if _as_good(simpler := _retune(trial, limits=wider), trial):
            trial, limits = simpler, wider
    # A false limit may have swayed the choice of the anti-windup.
    trial = _polish(_best_windup(_retune(trial, limits=None if np.isinf(limits).all() else limits.squeeze())))
    return simpler if _as_good(simpler := trial.but(bias=0.0), trial) else trial


def _logged_cascade(trial: Trial, dt: float) -> Trial:
    """Return a cascade if u follows one output whose logged setpoint is a PID of the other; or else the trial."""
    if not isinstance(trial.controller, PID) or (trial.records[0].y.shape[1], len(trial.scale)) != (2, 1):
        return trial
    used = np.flatnonzero(trial.controller.gains(2).any(axis=(0, 1)))
    if len(used) != 1:
        return trial
    i, o = [used[0]], [1 - used[0]]
    records = [Record(y[:, o], s[:, o], 0 * r, s[:, i], d[:, :0]) for y, s, r, _, d in trial.records]
    outer = _best_pid_of_every_row(records, variation(np.concatenate([record.u for record in records])), dt)
    if outer is None or outer.excess > ACCEPTED or requirements(outer):
        return trial
    kp, ki, kd = trial.controller.gains(2)[:, 0, i[0]]
    both = trial.but(
        controller=Cascade(outer.controller, trial.controller.replace(kp=kp, ki=ki, kd=kd), inner_output=i[0])
    )
    return both if both.excess < ACCEPTED / 2 else trial


def _uses(controller: Any, *names: str) -> bool:
    """Return whether any of these settings is given and not zero, in any loop."""
    return any(np.any(value) for name, value in controller.flat_settings().items() if name.split(".")[-1] in names)


def _terms(trial: Trial) -> float:
    """Return how many numbers and choices a hypothesis has."""
    loops = [getattr(trial.controller, name, trial.controller) for name in ("outer", "inner")]
    chosen = (value for loop in dict.fromkeys(loops) for value in loop.chosen_settings().values())
    return sum(max(int(np.count_nonzero(value)), 1) for value in chosen) + (bool(trial.shift) + trial.slow) / 2


def _retune(trial: Trial, **settings: Any) -> Trial:
    """Return the trial with other settings. In a cascade, the setpoint's go to the outer loop, and others inside."""
    if isinstance(trial.controller, Cascade):
        outer = ("setpoint_weight", "derivative_on")
        settings = {n if "." in n else f"{'outer' if n in outer else 'inner'}.{n}": v for n, v in settings.items()}
    return trial.but(controller=trial.controller.replace(**settings))


def _as_good(simpler: Trial, trial: Trial) -> bool:
    return misfit(simpler.residual, trial.explained) <= misfit(trial.residual, trial.explained) + PRICE


def _with_bias(trial: Trial) -> Trial:
    """Return the trial with the constant that is added to each input that has no integrator."""
    unlimited = _retune(trial, limits=None, rate_limit=None)
    unsaturated, unhurried, _ = free_rows(trial.aligned)
    miss = np.ma.median(np.ma.masked_array(unlimited.errors, ~(unsaturated & unhurried)), axis=0).filled(0)
    if isinstance(trial.controller, Cascade):
        return trial.but(bias=miss * trial.scale * (not _uses(trial.controller, "ki")))
    return trial.but(bias=miss * trial.scale * ~np.atleast_2d(trial.controller.ki).any(axis=1))


def _best_windup(trial: Trial) -> Trial:
    pid, trial = (
        getattr(trial.controller, "inner", trial.controller),
        _retune(trial, anti_windup="clamp", tracking_time=None),
    )
    if not pid.ki.any() or (pid.limits is None and pid.rate_limit is None) or trial.residual < EXACT:
        return trial
    times = [None, *pid.dt * np.geomspace(1, 256, 5)]
    others = [_retune(trial, anti_windup="back_calculation", tracking_time=time) for time in times]
    best = min(others, key=lambda other: other.residual)
    for simpler in (others[0], _retune(trial, anti_windup="conditional"), trial):
        best = simpler if _as_good(simpler, best) else best
    return best


def _hidden_by_limits(trial: Trial) -> Trial:
    """Choose the setpoint's share in P and D by replay, which alone shows it if each step drives u into a limit."""
    pid = getattr(trial.controller, "outer", trial.controller)
    moves = any(np.ptp(record.setpoint, axis=0).any() for record in trial.records)
    if trial.explained or not moves:
        return trial
    best = trial
    for on in ("error", "measurement")[: 1 + pid.kd.any()]:
        for weight in {float(pid.setpoint_weight), 1.0, 0.75, 0.5, 0.25, 0.0}:
            rival = _retune(trial, setpoint_weight=weight, derivative_on=on)
            for windup in ("clamp", "conditional", "back_calculation")[: 1 + 2 * pid.ki.any()]:
                other = _retune(rival, anti_windup=windup, tracking_time=None)
                best = min(best, other, key=lambda one: one.residual)
    best = _polish(_best_windup(best))
    # In a log that skips steps, the moment of each step within its row passes for a small weight.
    return trial if _as_good(trial, best) or (trial.slow and trial.residual < BETTER * best.residual) else best


def _polish(trial: Trial) -> Trial:
    """Return the trial with every number that is in use refined on the replay itself."""
    # Between rate limits the regression has only short stretches to go by.
    if (
        not EXACT < trial.residual < 0.5
        or trial.slow
        or (trial.explained and not _uses(trial.controller, "rate_limit"))
    ):
        return trial
    settings = {n: np.array(v) for n, v in trial.controller.flat_settings().items() if n.split(".")[-1] in REFINED}
    start = {n: v for n, v in settings.items() if v.any() and not (n.endswith("weight") and np.all(v == 1))}
    ends = np.cumsum([np.count_nonzero(value) for value in start.values()])

    def scaled(logs: np.ndarray) -> Trial:
        values = [value.copy() for value in start.values()]
        for value, part in zip(values, np.split(logs, ends[:-1]), strict=True):
            value[value != 0] *= np.exp(part - 1)
        return _retune(trial, **dict(zip(start, values, strict=True)))

    found = scipy.optimize.least_squares(
        lambda logs: scaled(logs).errors.ravel(),
        np.ones(ends[-1]),
        diff_step=1e-4,
        bounds=(0.2, 1.8),
        ftol=1e-2,
        gtol=1e-15,
        max_nfev=8,
    )
    return better if (better := scaled(found.x)).residual < 0.97 * trial.residual else trial
