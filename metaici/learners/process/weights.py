"""From the fits of a plant's outputs to the weights of a `Process`, with their posterior and the filter's noise."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy.special import expit

from metaici.data.excerpts import excerpt
from metaici.estimation.posterior import mixture
from metaici.estimation.windows import Table
from metaici.learners.process import posterior
from metaici.learners.process.fitting import ProcessFit, best_of
from metaici.learners.process.loads.colour import Colour
from metaici.learners.process.loads.drift import Drift
from metaici.learners.process.loads.shared import unexplained_part
from metaici.learners.process.loads.start import Start
from metaici.learners.process.parts import LOAD
from metaici.learners.process.record import Record
from metaici.operators.process.operator import PathForm
from metaici.operators.process.shapes import SHAPES
from metaici.operators.weights import Weights
from metaici.systems.disturbance import Channels, NoiseModel

# The noise of the model's own Kalman filter is fitted to about this many rows.
NOISE_ROWS = 2500
MOST_RIVALS = 3
# The odds of the rival in which every input moves every output. No log can refute a weak enough path.
COMPLETE_ODDS = 0.25


class FilterNoise(NamedTuple):
    """The noise of a model's own Kalman filter at one output, for single rows: a drifting load and a coloured sensor.

    sensor, colour, innovation: variances in the output's units. load: a variance in the units of a path's drive.
    load_spread: the standard deviation of the load about its mean.
    """

    sensor: float
    colour: float
    decay: float
    load: float
    load_spread: float
    innovation: float


def filter_noise(fit: ProcessFit) -> FilterNoise:
    """Return the noise that serves a filter best. It cannot foresee steps or waves, so it takes them as drift."""
    table, units, output = fit.record.table, fit.record.units, fit.record.output
    record = Record(Table.of(excerpt(table.episodes, NOISE_ROWS)), units, output, 1)
    main, scale = fit.paths[0], float(units["y_scale"][output]) ** 2
    times = main.response_time * np.array([0.3, 2.0, 20.0])
    drifts = [Drift(LOAD, level) for level in 2 * np.log((1 / times + main.rate) / times)]
    starts = ((Start(False), drift, Colour(share, 1.0)) for drift in drifts for share in (-3.0, 1.0))
    plain = best_of(ProcessFit(record, fit.plant_paths, parts, has_fixed_paths=True) for parts in starts).refined(6)
    drift, colour = plain.disturbances[1:]
    assert isinstance(drift, Drift) and isinstance(colour, Colour)
    share, load = expit(colour.share), plain.variance * np.exp(drift.level)
    return FilterNoise(
        scale * plain.variance * (1 - share),
        scale * plain.variance * share,
        expit(colour.decay),
        load,
        np.sqrt(load * record.duration),
        scale * plain.variance * plain.filter.inflation**2,
    )


def bias(fit: ProcessFit) -> float:
    """Return the mean load, as a constant drive of the main path.

    What the paths leave of y is the load's work, so it obeys the main path's equation: left' + rate left = load. The
    paths start at rest, so the load must also have balanced their first drives.
    """
    table, units, output, rate = fit.record.table, fit.record.units, fit.record.output, fit.paths[0].rate
    record, left, lengths = Record(table, units, output, 1), unexplained_part(fit), table.steps + 1
    first_y = (table.y[table.first, output] - units["y_offset"][output]) / units["y_scale"][output]
    loads = (left[table.first + table.steps] - left[table.first]) / lengths
    loads += rate * (first_y + np.add.reduceat(left, table.first) / lengths)
    for path in fit.plant_paths:
        terms = path.terms_before(record, fit.was_off, record.inputs[[path.input]][:, table.first])
        loads -= fit.coefficients[fit.columns_of(path)] @ terms * (rate / path.rate if path.rate else 1.0)
    return float(np.average(loads, weights=lengths))


def forms_of(fit: ProcessFit) -> list[PathForm]:
    """Return the structure of each of the plant's paths to the fit's output."""
    output = fit.record.output
    return [PathForm(output, p.input, p.shape, int(p.delay), p.degree, p.valve is not None) for p in fit.plant_paths]


def plant_weights(first: Weights, fits: list[ProcessFit], noises: list[FilterNoise]) -> Weights:
    """Return the weights of one structure, from a fit of each output."""
    forms, params, keys = [], {"bias": np.array([bias(fit) for fit in fits])}, []
    for fit in fits:
        own = forms_of(fit)
        for form, path in zip(own, fit.plant_paths, strict=True):
            values = {"gain": fit.coefficients[fit.columns_of(path)], "late": path.delay % 1, **path.values}
            values |= {"valve": path.valve} if path.valve else {}
            params |= {form.key(name): np.array(value, dtype=float) for name, value in values.items()}
        forms += own
        # This is the order of `plant_vector`.
        keys += [form.key("gain") for form in own]
        keys += [form.key(name) for form in own for name in ("late", *SHAPES[form.shape].parameters)]
    weights = Weights(replace(first.operator, paths=tuple(forms)), params, first.constants, traced=first.traced)  # type: ignore[type-var]
    places = weights.unflatten(np.arange(weights.theta.size))
    order = np.concatenate([places[key] for key in (*keys, "bias")], axis=None)
    # The bias moves with the other numbers, as the plant must still pass through the middle of its data.
    slopes = scipy.linalg.block_diag(*map(_bias_slopes, fits))
    mixing = np.block([[np.eye(len(slopes.T)), 0 * slopes.T], [slopes, np.eye(len(fits))]])
    known = scipy.linalg.block_diag(*map(posterior.covariance, fits), *map(_bias_variance, fits))
    spread = np.concatenate([*map(_first_spread, fits), [_bias_spread(fit) for fit in fits]])
    roots = np.zeros((2, weights.theta.size, len(order)))
    roots[0, order], roots[1, order] = mixing @ _root(known), mixing @ _root(known + np.diag(spread**2))
    ny, nu = len(fits), len(first.constants["v_scale"])
    columns = FilterNoise(*np.transpose(noises))
    states = weights.core.init(first.constants["y_offset"]).size + 2 * ny
    noise = NoiseModel(Channels(nu, ny, 2 * ny, ny), np.append(np.ones(ny), columns.decay), np.zeros((states, ny)))
    learned: Any = {"posterior": roots[0], "root": roots[1], "filter_noise": np.array(noises)}
    learned["noise"] = np.append(columns.innovation, np.zeros(nu))
    return replace(weights, learned=learned).with_noise_model(noise)


def _root(covariance: np.ndarray) -> np.ndarray:
    """Return a square L with L L' = covariance, whose entries may differ in size by many orders."""
    scale = np.sqrt(np.diag(covariance))
    values, vectors = np.linalg.eigh(covariance / scale / scale[:, None])
    return scale[:, None] * vectors * np.sqrt(values.clip(0))


def _bias_slopes(fit: ProcessFit) -> np.ndarray:
    """Return the derivatives of the `bias` in the `plant_vector`, from the balance of the paths at the data's mean."""
    record, (main, *_), of_gains, of_rates = fit.record, fit.plant_paths, [], {}
    level = (record.table.y[:, record.output].mean() - record.units["y_offset"][record.output]) / record.units[
        "y_scale"
    ][record.output]
    for path in fit.plant_paths:
        terms = path.terms_before(record, False, record.inputs[[path.input]]).mean(axis=1)
        of_gains.append(-terms * (main.rate / path.rate if path.rate else 1.0))
        if path is not main and path.rate:
            share = fit.coefficients[fit.columns_of(path)] @ terms / path.rate
            level, of_rates[path] = level - share, main.rate * share / path.rate
    of_rates[main] = level
    of_shapes = [
        of_rates[path] if name == "rate" else 0.0 for path in fit.plant_paths for name in ("delay", *path.values)
    ]
    return np.concatenate([*of_gains, of_shapes])


def _bias_variance(fit: ProcessFit) -> float:
    """Return the variance that the sensor's noise alone leaves in the `bias`."""
    return fit.variance * (fit.paths[0].rate ** 2 / fit.record.count + 2 / fit.record.duration**2)


def _bias_spread(fit: ProcessFit) -> float:
    return float(abs(fit.coefficients[0])) + 1e-9


def _first_spread(fit: ProcessFit) -> np.ndarray:
    """Return how far each entry of the `plant_vector` may move if the plant changes. `update` needs that."""
    gains = [np.full(path.degree, abs(fit.coefficients[fit.columns_of(path)][0])) / 2 for path in fit.plant_paths]
    strides = [[1.0, *(unknown.stride / 2 for unknown in path.unknowns(fit.record)[1:])] for path in fit.plant_paths]
    return np.concatenate([*gains, *strides])


def with_rivals(first: Weights, fits: list[ProcessFit], seeks_rivals: bool) -> Weights:
    """Return the weights of these fits. Their alternatives each have a rival in the place of one output's fit."""
    noises = [filter_noise(fit) for fit in fits]
    rivals = [
        (odds, [rival if other is fit else other for other in fits])
        for fit in (fits if seeks_rivals else [])
        for odds, rival in posterior.rivals(fit)
    ]
    structures = [(1.0, fits), *sorted(rivals, key=lambda pair: -pair[0])[:MOST_RIVALS]]
    if seeks_rivals and (complete := [posterior.with_every_path(fit) for fit in fits]) != fits:
        structures.append((COMPLETE_ODDS, complete))
    total = sum(odds for odds, _ in structures)
    return mixture([(odds / total, plant_weights(first, each, noises)) for odds, each in structures])
