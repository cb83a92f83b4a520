"""The posterior of one plant: Gaussian in its context z, and in the network's last matrix H. It needs no torch."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.estimation.levenberg_marquardt import Damping, damped_solve
from metaici.learners.network.forecasts import KNEE, EpisodeRows, corrected, forecast, least_variance, mean_square
from metaici.operators.network import NetworkPlant, reach
from metaici.operators.weights import Weights

# A few numbers need no more steps than this, nor more forecasts.
CONTEXT_STEPS, FORECASTS = 2000, 200
# The filter runs through stretches of this many rows side by side, each after a run-in.
STRETCH, RUN_IN = 25, 25
ITERATIONS, FOLDS = 8, 5
# What may be left of the prior precision of H, if these data are predicted better for it. The first leaves H as it
# is, since it was trained on longer forecasts than this regression sees.
LOOSENINGS = 10.0 ** np.array([6, 0, -0.5, -1, -1.5, -2, -2.5, -3])
# The tightest prior wins whose error is within this factor of the least. A looser one also moves H where these data
# never were, which no stretch of them can show.
TOLERATED = 1.25


def condition(weights: Weights, task: list[Episode], forgetting: float = 1.0) -> Weights:
    """Return the posterior after these episodes. The earlier precision is first multiplied by `forgetting`."""
    learned: Any = dict(weights.learned)
    for name in ("context_precision", "head_precision"):
        learned[name] = forgetting * learned[name]
    params, rows = dict(weights.params), EpisodeRows.of(task, weights.constants)
    if params["context"].size:
        part = excerpt(task, CONTEXT_STEPS)
        own = rows if part is task else EpisodeRows.of(part, weights.constants)
        params["context"], learned["context_precision"] = _context(replace(weights, learned=learned), own)
    signals = np.hstack([rows.y, rows.u])
    known, seen = weights.constants["reach"], reach(signals.min(axis=0), signals.max(axis=0))
    constants = weights.constants | {"reach": np.stack([np.minimum(known, seen)[0], np.maximum(known, seen)[1]])}
    params["head"], learned["head_precision"] = _head(Weights(weights.operator, params, constants, learned), rows)
    return Weights(weights.operator, params, constants, learned)


def head_root(weights: Weights) -> np.ndarray:
    """Return the matrix R that measures how far features f lie from the data, as |f R|^2.

    R R' = (P / n)^-1 / len(P), where P is the precision of H from n steps. The mean of |f R|^2 over them is at most 1.
    """
    precision, one = weights.learned["head_precision"], weights.params["layer0"].shape[1] - 1
    steps = precision[one, one]  # That feature is always 1.
    return np.linalg.inv(np.linalg.cholesky(precision * len(precision) / steps)).T


def head_spreads(weights: Weights) -> np.ndarray:
    """Return the rms error of each output's step, less the sensor's part, in the units of H's row for that output."""
    learned, step = weights.learned, weights.constants["step_scale"]
    variance = learned["variance"][0] * (1 - np.diag(learned["doubt"]).clip(0, 1))
    return np.sqrt(variance) / np.where(step > 0, step, np.inf)


def draws(weights: Weights, n: int, rng: np.random.Generator) -> list[Weights]:
    """Return n random networks from the posterior of the context z and the last matrix H.

    z ~ N(its estimate, 1 / precision), and row i of H ~ N(its estimate, q_i R R'), with the R of `head_root`.
    q_i is the variance of the error of a step, less the sensor's part. That error is the network's own, and recurs
    wherever the state does. So more rows of data do not average it out, and a draw is off by about as much.
    """
    learned, params, size = weights.learned, weights.params, head_spreads(weights)
    root = np.linalg.inv(np.linalg.cholesky(learned["context_precision"]))
    contexts = params["context"] + rng.normal(size=(n, len(root))) @ root
    heads = params["head"] + size[:, None] * (rng.normal(size=(n, *params["head"].shape)) @ head_root(weights).T)
    return [replace(weights, params=params | {"context": z, "head": h}) for z, h in zip(contexts, heads, strict=True)]


def filtered(weights: Weights, rows: EpisodeRows, contexts: np.ndarray | None = None) -> np.ndarray:
    """Return the (rows, ny) states that the learned filter estimates, or (C, rows, ny) for (C, 1, size) contexts."""
    learned = weights.learned
    plant, (total, ny) = _plant(weights, contexts), rows.y.shape
    first = np.arange(0, total, STRETCH)
    states = np.empty((*plant.params["context"].shape[:-2], len(first), STRETCH, ny))
    x, fresh = np.broadcast_to(rows.y[first], states[..., 0, :].shape), np.append(True, rows.left[:-1] == 0)
    for k in range(-RUN_IN, STRETCH):
        at = (first + k).clip(0, total - 1)
        predicted = np.where(
            (fresh[at] | (k == -RUN_IN))[:, None], rows.y[at], plant.step(x, _spread(rows.u[at - 1], x))
        )
        x = corrected(rows, at, predicted, learned["doubt"], weights.constants)
        states[..., max(k, 0), :] = x
    return states.reshape(*states.shape[:-3], -1, ny)[..., :total, :]


def errors_of(weights: Weights, rows: EpisodeRows, contexts: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the errors of up to `FORECASTS` forecasts across the data, and a mask that is 1 where y was measured."""
    learned = weights.learned
    at = np.flatnonzero(rows.left)
    at = at[:: -(-len(at) // FORECASTS)]
    x = filtered(weights, rows, contexts)[..., at, :]
    return forecast(_plant(weights, contexts), rows, at, x, len(learned["variance"]))[1:]


def _plant(weights: Weights, contexts: np.ndarray | None) -> NetworkPlant:
    return NetworkPlant(weights.params | ({} if contexts is None else {"context": contexts}), weights.constants)


def _spread(u: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(u, (*x.shape[:-1], u.shape[-1]))


class _Context(NamedTuple):
    """A context z with the loss there, and that loss's Gauss-Newton matrix and half its gradient."""

    z: np.ndarray
    cost: float
    precision: np.ndarray
    gradient: np.ndarray


def _context(weights: Weights, rows: EpisodeRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the context z and its precision, by Levenberg-Marquardt on the training loss."""
    learned = weights.learned
    mean, prior, variance = weights.params["context"], learned["context_precision"], learned["variance"]
    shifts = np.vstack([0 * mean, 1e-5 * np.eye(len(mean))])
    gain = (1 + 1 / KNEE) / len(variance)  # Forecasts overlap, and the steps of one share their error.

    def linearised(z: np.ndarray) -> _Context:
        errors, counts = errors_of(weights, rows, (z + shifts)[:, None])
        squares = mean_square(errors[0], variance)
        cost = gain * KNEE * counts.shape[-1] * np.log1p(squares).sum() + (z - mean) @ prior @ (z - mean)
        residuals = (errors * np.sqrt(gain / (1 + squares[..., None]) / variance)).reshape(len(shifts), -1)
        slopes = (residuals[1:] - residuals[0]) / 1e-5
        return _Context(z, cost, prior + slopes @ slopes.T, slopes @ residuals[0] + prior @ (z - mean))

    def step(damping: float) -> tuple[_Context, float]:
        move = damped_solve(best.precision, best.gradient, damping)
        promise = float(move @ (2 * best.gradient - best.precision @ move))
        return linearised(best.z - move) if promise >= 1 else best, promise

    best, damping = linearised(mean), Damping(1e-4)
    if not (mean.size and np.isfinite(best.cost)):
        return mean, prior
    for _ in range(ITERATIONS):
        if not (found := damping.descend(step, lambda trial: best.cost - trial.cost, 1.0)):  # noqa: B023
            break
        best = found[0]
    return best.z, best.precision


def _head(weights: Weights, rows: EpisodeRows) -> tuple[np.ndarray, np.ndarray]:
    """Return H and its precision, by Bayesian regression on single steps. Cross-validation sets the prior's width."""
    learned = weights.learned
    plant, at, step = _plant(weights, None), np.flatnonzero(rows.left), weights.constants["step_scale"]
    x = plant.on_circles(filtered(weights, rows)[at])
    misses = (rows.y[at + 1] - plant.step(x, rows.u[at])) * rows.seen[at + 1]
    variance = np.maximum(learned["variance"][0], np.median(misses**2, axis=0)) + least_variance(weights.constants)
    trust = (rows.seen[at + 1].mean(axis=1) / (1 + KNEE * mean_square(misses, variance)))[:, None] ** 0.5
    features, misses = plant.features(x, rows.u[at]) * trust, misses * trust
    prior, gram, moment = learned["head_precision"], features.T @ features, features.T @ misses
    costs = np.zeros(len(LOOSENINGS))
    for fold in np.array_split(np.arange(len(at)), FOLDS):
        own, wanted = features[fold], misses[fold]
        for i, loosening in enumerate(LOOSENINGS):
            change = np.linalg.solve(loosening * prior + gram - own.T @ own, moment - own.T @ wanted)
            costs[i] += np.sum((wanted - own @ change) ** 2 / variance)
    loosening = LOOSENINGS[np.argmax(costs <= TOLERATED * costs.min())]
    change = np.linalg.solve(loosening * prior + gram, moment) / np.where(step > 0, step, np.inf)
    return weights.params["head"] + change.T, min(loosening, 1) * prior + gram
