"""Tests of what a fit's criterion assumes: that innovations are unpredictable, and that a loop can be simulated."""

import numpy as np
import scipy.special

from metaici._util.differences import variation
from metaici._util.filters import low_pass
from metaici.estimation.fit import Fit
from metaici.estimation.residuals import KNEE
from metaici.estimation.windows import Table

# A controller is exact if it replays u to this share of u's spread.
EXACT = 0.02


def innovations(fit: Fit) -> np.ndarray:
    """Return one plant's errors in y, in standard deviations and clipped at the knee, and 0 where there is none."""
    errors = np.nan_to_num(fit.problems[0].errors(fit.weights[0]))
    return np.clip(-errors / fit.residuals.variance[: errors.shape[1]] ** 0.5, -KNEE, KNEE)


def residual_tests(fit: Fit) -> tuple[float, float]:
    """Return the p-values of the innovations being unrelated to their own past, and to the past moves of the inputs.

    Each is a score test, s' V^-1 s with s = Z'e and V = Z' diag(e^2) Z, on a bank Z of lags at all time scales. So
    it holds for loads that come in bursts too. The least over the outputs is corrected for their number.
    """
    table, errors = fit.problems[0].table, innovations(fit)
    moves = np.diff(table.u, axis=0, prepend=table.u[:1]) * (table.age > 0)[:, None]
    poles = [0.0, *(1 - 0.5 ** np.arange(1, max(2, np.log2(table.steps.max()) - 2)))]

    def bank(signals: np.ndarray) -> np.ndarray:
        return np.hstack([low_pass(np.vstack([0 * signals[:1], signals[:-1]]), pole) for pole in poles])

    def chance(error: np.ndarray, regressors: np.ndarray) -> float:
        scores = regressors * error[:, None] / variation(regressors)
        values, vectors = np.linalg.eigh(scores.T @ scores)
        kept = values > 1e-9 * values[-1]
        statistic = np.sum((scores.sum(axis=0) @ vectors[:, kept]) ** 2 / values[kept])
        return float(scipy.special.chdtrc(kept.sum(), statistic)) if kept.any() else 1.0

    inputs = bank(moves)
    own, driven = np.min([[chance(e, bank(e[:, None])), chance(e, inputs)] for e in errors.T], axis=0)
    return min(1.0, own * errors.shape[1]), min(1.0, driven * errors.shape[1])


def controllers_are_exact(table: Table) -> bool:
    """Return whether every controller that is given replays the logged u."""
    misses = [episode.u - episode.replayed.u for episode in table.episodes if episode.controller is not None]
    spread = table.variation[table.y.shape[1] :]
    return not misses or bool(np.all(np.sqrt(np.mean(np.concatenate(misses) ** 2, axis=0)) < EXACT * spread))


def can_simulate(predictor: Fit) -> bool:
    """Return whether every loop in a prediction-error fit's data is known exactly, so that it can be simulated.

    Episodes with no controller must show no feedback either: replaying u around a hidden loop would favour bias.
    """
    return controllers_are_exact(predictor.table) and (predictor.diverged or not np.any(_coupling(predictor) < -3.5))


def is_open_loop(predictor: Fit) -> bool:
    """Return whether a prediction-error fit's data have no controller, no setpoint, and not even a hint of feedback."""
    if predictor.diverged or any(e.controller is not None or e.referenced for e in predictor.table.episodes):
        return False
    return bool(np.all(_coupling(predictor) > -2))


def shows_feedthrough(predictor: Fit) -> bool:
    """Return whether open-loop innovations go with the u of their own row. Under feedback they go against it."""
    return is_open_loop(predictor) and bool(np.any(_coupling(predictor) > 6))


def _coupling(fit: Fit) -> np.ndarray:
    """Return a z-score for each input: how far its unpredictable part goes with the innovations of the same row.

    It is positive if the input would move y that way, in one unit of the plant's own time. That outlasts an
    inverse response, yet is too short for the slow modes, which the want of a direct term spoils.
    """
    (problem,), plant, errors = fit.problems, fit.weights[0].core, innovations(fit)
    table = problem.table
    # With few lags, a smooth u is not all foreseen, and its sensor's noise would pass for feedback.
    lags = int(np.clip(np.median(table.steps) // 50, 4, 16))
    free = np.repeat([episode.controller is None for episode in table.episodes], table.steps + 1)
    rows = np.flatnonzero(free & (table.age >= lags) & np.append(table.age[2:] > 1, [False] * 2))
    if len(rows) < 10 * lags:
        return np.zeros(0)
    x = np.tile(fit.form.operator.first_states(plant, table.y.mean(axis=0)[None]), (1 + table.u.shape[1], 1))
    u = table.u.mean(axis=0) + 0.01 * variation(table.u) * np.eye(len(x), len(x) - 1, -1)
    for _ in range(int(np.clip(1 / fit.form.constants.get("h", 0.1), 2, 200))):
        x = plant.step(x, u)
    effect = (plant.output(x)[1:] - plant.output(x)[0]) / table.variation[: errors.shape[1]]
    surprises = np.empty((table.driven, len(rows)))
    for surprise, signal in zip(surprises, table.u.T, strict=False):
        past = np.column_stack([np.ones(len(rows)), *(signal[rows - lag] for lag in range(1, lags + 1))])
        present = signal[rows] + signal[rows + 1]  # Over two rows, for a logger that writes u a row late.
        surprise[:] = present - past @ np.linalg.lstsq(past, present)[0]

    def z_scores(surprises: np.ndarray) -> np.ndarray:
        clipped = np.clip(surprises, *np.quantile(surprises, [0.02, 0.98], axis=1, keepdims=True))
        products = (effect[: table.driven] @ errors[rows].T) * clipped
        return products.sum(axis=1) / (np.linalg.norm(products, axis=1) + 1e-300)

    scores = z_scores(surprises)
    if scores.max() <= -scores.min():
        return scores
    # An input that moves together with one that has a direct term would seem to be coupled too.
    direct = surprises[scores.argmax()]
    others = z_scores(surprises - np.outer(surprises @ direct / (direct @ direct), direct))
    return np.where(scores == scores.max(), scores, others)
