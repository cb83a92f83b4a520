"""Sections on simulated process loops. Errors are those of the frequency response, in percent."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import numpy as np

import metaici
from benchmarks.loops import Loop, draw, draw_member, draw_pair, response_of
from benchmarks.regression.figures import Figure, Figures, Trial, count, coverage, error

SOURCES, TARGETS = 8, 5
fit = partial(metaici.fit, progress=False)


def score(trial: Trial, loops: Iterable[tuple[object, Loop]], learn: Callable[..., metaici.Model] = fit) -> Figures:
    """Of the models that `learn` makes of named loops. A refusal is an infinite error, with a warning."""
    rows = []
    for name, loop in loops:
        start = time.process_time()
        try:
            model = learn(loop.episode)
        except (ValueError, metaici.FitError) as refusal:
            seconds, miss, found, notes = time.process_time() - start, np.inf, "refused", [str(refusal)]
        else:
            seconds, found, notes = time.process_time() - start, model.operator, model.notes
            miss = 100 * loop.error(response_of(model, loop.angles))
        rows.append((miss, bool(notes), seconds))
        trial.say(f"{name:>3} {miss:6.1f}% {seconds:4.1f} s  {loop.label}, {len(loop.episode)} rows -> {found}", *notes)
    errors, warned, times = np.transpose(rows)
    return {
        "good (within 25%)": count(errors <= 25, "higher"),
        "over 50% off, no warning": count((errors > 50) & (warned == 0), "lower"),
        "within 10%, yet warned": count((errors <= 10) & (warned == 1), "lower"),
        "median error, %": error(errors, 1.0),
        "median CPU seconds": Figure(float(np.median(times))),
    }


def loops(trial: Trial) -> Figures:
    """One loop for each seed, with its controller."""
    return score(trial, ((seed, draw(seed)) for seed in trial.seeds))


def no_controller(trial: Trial) -> Figures:
    """The same loops, with their controller withheld."""

    def learn(log: metaici.Episode) -> metaici.Model:
        return fit(metaici.Episode(log.y, log.u, setpoint=log.setpoint, dt=log.dt))

    return score(trial, ((seed, draw(seed)) for seed in trial.seeds), learn)


def pairs(trial: Trial) -> Figures:
    """Two inputs and two outputs."""
    return score(trial, ((seed, draw_pair(seed)) for seed in trial.seeds))


def fleets(trial: Trial) -> Figures:
    """One fleet for each seed. Further members are adapted, and fitted alone, from one change of the setpoint."""
    targets, prior_of = [], {}
    for fleet in trial.seeds:
        prior = metaici.meta_fit([[draw_member(fleet, i).episode] for i in range(SOURCES)], progress=False)
        for i in range(SOURCES, SOURCES + TARGETS):
            targets.append((f"{fleet}.{i}", loop := draw_member(fleet, i, short=True)))
            prior_of[id(loop.episode)] = prior
    ways = {"adapt": lambda log: prior_of[id(log)].adapt(log, progress=False), "fit": fit}
    return {f"{way}: {name}": f for way, learn in ways.items() for name, f in score(trial, targets, learn).items()}


def intervals(trial: Trial) -> Figures:
    """The 90% intervals of `process_model` on loops with one lag. A refusal or an integrator misses all three."""
    names, held, widths = ("gain", "time_constants", "dead_time"), [], []
    for seed in trial.seeds:
        loop = draw(seed, kinds=("lag",))
        path, dt = loop.plant.paths[0][0], loop.episode.dt
        true = np.array([path.gain, path.lags[0] * dt, loop.plant.dead_times[0] * dt])
        low, high = np.full((2, 3), np.nan)
        with suppress(ValueError, metaici.FitError):
            if not (process := fit(loop.episode).process_model()).integrating:
                low, high = np.transpose([[np.ravel(bound)[0] for bound in process.intervals[n]] for n in names])
        held.append((low <= true) & (true <= high))
        # A dead time counts as at least 20 samples, so that a width of 10% is one of 2 samples or more.
        widths.append(100 * (high - low) / np.maximum(abs(true), [0, 0, 20 * dt]))
        found = zip(true, low, high, held[-1], strict=True)
        trial.say(f"{seed:>3}", *(f"{t:.4g} {'in' if h else 'OUTSIDE'} [{a:.4g}, {b:.4g}];" for t, a, b, h in found))
    figures = {}
    for name, hits, width in zip(names, np.transpose(held), np.transpose(widths), strict=True):
        figures |= {f"{name}: coverage, %": coverage(hits), f"{name}: width, %": error(width, 1.0)}
    return figures
