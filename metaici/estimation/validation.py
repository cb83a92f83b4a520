"""Cross-validation of one fit over stretches of its data, without fitting again.

    e_b + J_b (J'J - J_b'J_b + prior precision)^-1 J_b'e_b

are the errors in stretch b after one Gauss-Newton step on the rest. The evidence counts samples, and cannot see that a
record has been to some states only once. A flexible term learns such a visit by heart, which this shows up.
"""

import numpy as np

from metaici.estimation.levenberg_marquardt import Fit, damped_solve
from metaici.estimation.priors import Single

FOLDS = 10


def held_out_size(fit: Fit[Single]) -> float:
    """As `Residuals.size`, for the errors in each of `FOLDS` stretches under a fit to the others.

    The linearisation can be far off in one stretch, so they are averaged by the logarithm of how much the errors grow.
    """
    if fit.diverged:
        return np.inf
    if "held_out_size" not in fit.__dict__:
        fit.__dict__["held_out_size"] = fit.residuals.size + _log_growth(fit)
    return fit.__dict__["held_out_size"]


def _log_growth(fit: Fit[Single]) -> float:
    (problem,), size = fit.problems, 1 + len(fit.form.theta)
    grams = np.zeros((FOLDS, size, size))
    with np.errstate(all="ignore"):
        for index, batch in enumerate(problem.batches):
            rows = problem.reduced_jacobian(fit.weights[0], fit.weighting, index)
            folds = batch.rows * FOLDS // len(problem.table.y)
            for fold in np.unique(folds):
                own = rows[folds == fold].reshape(-1, size)
                grams[fold] += own.T @ own
    if not abs(grams.sum()) < 1e40:
        return np.inf
    rest = (grams.sum(axis=0) - grams)[:, 1:, 1:] + np.diag(fit.point.prior.std**-2.0)
    moves = [damped_solve(matrix, gram[1:, 0], 0.0) for matrix, gram in zip(rest, grams, strict=True)]
    steps = np.column_stack([np.ones(FOLDS), moves])
    growth = np.sum(steps[..., None] * grams * steps[:, None], axis=(1, 2)) / (grams[:, 0, 0] + 1e-300)
    return float(np.log(np.maximum(growth, 1)).mean() / 2)
