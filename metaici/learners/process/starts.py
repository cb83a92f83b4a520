"""Where the search for a process model starts: the best of a grid, in any form that is prescribed."""

from dataclasses import replace

import numpy as np

from metaici.estimation.improve import improve
from metaici.learners.process import dynamics
from metaici.learners.process.fitting import PlantPrior, ProcessFit, best_of
from metaici.learners.process.loads.drift import Drift
from metaici.learners.process.loads.start import Start
from metaici.learners.process.loads.waves import with_wave
from metaici.learners.process.parts import LOAD, OFFSET
from metaici.learners.process.paths import Path
from metaici.learners.process.record import Record
from metaici.learners.process.structure import finalists
from metaici.operators.process.operator import Process
from metaici.operators.process.shapes import SHAPES

# A record needs this many blocks to be fitted without a prior.
FEWEST_ALONE = 30


def first_fit(record: Record, operator: Process) -> ProcessFit:
    """Return the best paths from a grid of first-order lags and dead times, under two guesses of the disturbances."""
    return _in_best_shape([_under_drift(record), _from_rest(record)], operator)


def calm_fit(record: Record, operator: Process) -> ProcessFit:
    """Return the best paths that explain the record with almost no load."""
    return _in_best_shape([_from_rest(record)], operator)


def _lags(record: Record) -> list[float]:
    return np.geomspace(record.duration / 10, 2 * record.size, 4).tolist()


def _under_drift(record: Record) -> ProcessFit:
    """Return the best first-order paths of a plant that starts on the move, under a load that drifts."""
    starts = []
    for lag in _lags(record):
        grid = dynamics.lag_grid(record, record.main, [lag])
        drifts = [Drift(LOAD, 4 * np.log(min(speed * record.size / lag, 1))) for speed in (1, 5)]
        starts += [_on_grid(ProcessFit(record, (grid[0],), (Start(False), drift)), grid) for drift in drifts]
    # A periodic load comes before the shapes, or a swinging plant would take its place for good.
    return improve(best_of(start.refined(6) for start in sorted(starts, key=lambda fit: fit.score)[:2]), [_a_wave])


def _from_rest(record: Record) -> ProcessFit:
    """Return the best first-order paths of a plant that starts from rest, and whose output only drifts a little."""
    starts, parts = [], (Start(True), Drift(OFFSET, -3.0))
    for lag in _lags(record):
        grid = dynamics.lag_grid(record, record.main, [lag])
        starts += [_on_grid(ProcessFit(record, (grid[0],), parts, was_off), grid) for was_off in (False, True)]
    return best_of(starts).refined(6)


def _in_best_shape(fits: list[ProcessFit], operator: Process) -> ProcessFit:
    if operator.shape is not None or operator.paths is not None:
        return best_of(in_given_form(fit, operator) for fit in fits)
    trials = (trial for fit in fits for trial in dynamics.reshaped(fit, fit.paths[0], SHAPES))
    return best_of([*fits, *finalists(trials, fits[0], 8)])


def _on_grid(fit: ProcessFit, grid: list[Path]) -> ProcessFit:
    """Return the fit with the best main path of the grid, and the best first-order path from each other input."""
    fit = dynamics.best_path(fit, fit.paths[0], grid)
    for channel in (channel for channel in range(len(fit.record.inputs)) if channel != fit.record.main):
        fit = dynamics.with_path(fit, channel)
    return fit if len(fit.paths) == 1 else dynamics.best_path(fit, fit.paths[0], grid)


def in_given_form(fit: ProcessFit, operator: Process) -> ProcessFit:
    """Return the fit with the shapes, and any paths and curves, that the operator prescribes."""
    forms = {form.input: form for form in operator.paths or () if form.output == fit.record.output}
    for channel in range(fit.record.table.u.shape[1]):
        if operator.paths is not None and channel not in forms:
            fit = fit.with_parts(part for part in fit.parts if not (isinstance(part, Path) and part.input == channel))
            continue
        if channel not in [path.input for path in fit.paths]:
            fit = dynamics.with_path(fit, channel)
        old = next(path for path in fit.paths if path.input == channel)
        shape, degree = (forms[channel].shape, forms[channel].degree) if forms else (str(operator.shape), 1)
        if (old.shape, old.degree) != (shape, degree):
            fit = dynamics.best_path(fit, old, dynamics.starts_in(shape, replace(old, degree=degree), fit.record))
            fit = fit.refined()
    return fit.refined()


def fit_under_prior(record: Record, operator: Process, prior: PlantPrior) -> ProcessFit:
    """Return a first fit under a family's prior, from the family's mean or else from the record alone."""
    forms = [form for form in operator.paths or () if form.output == record.output]
    values, paths = iter(prior.mean[sum(form.degree for form in forms) :].tolist()), []
    for form in forms:
        delay, numbers = next(values), {name: next(values) for name in SHAPES[form.shape].parameters}
        paths.append(Path(form.input, form.shape, max(delay, record.least_delay), degree=form.degree).at(**numbers))
    drift = Drift(LOAD, 4 * np.log(min(0.3 * record.size / paths[0].response_time, 1)))
    starts = [ProcessFit(record, tuple(paths), (Start(False), drift), prior=prior)]
    starts += [replace(first_fit(record, operator), prior=prior)] if record.count >= FEWEST_ALONE else []
    return best_of(start.refined() for start in starts)


def _a_wave(fit: ProcessFit) -> list[ProcessFit]:
    """Return the fit with one more periodic load, if its errors suggest one."""
    return finalists(with_wave(fit), fit)
