"""Operator inference as ridge regression, on the weak form of the differential equation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import comb
from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.lib.stride_tricks import sliding_window_view

from metaici.reduced.library import Library
from metaici.reduced.runs import Run, batches


class RidgeEstimate(NamedTuple):
    """A least-squares solution theta with its residual and its covariance, which together give the cost nearby.

    The blocks run along the flattened (r, columns) theta.
    """

    theta: np.ndarray
    covariances: list[np.ndarray]
    residual: float


def weak_form(library: Library, runs: list[Run], dt: float, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the regressors and the rates of the weak form, which averages the differential equation over windows.

        sum_k w_k (x[k+1] - x[k]) / dt = theta sum_k w_k (mean regressors over step k)

    w is (1 - s^2)^4 over `width` steps, which averages noise out. The means have fourth order, so a width
    of 1 is a fourth-order difference scheme. Inputs are held over each step.
    """
    regressors, rates = [], []
    for x, u, mu in batches(runs):
        f = library.terms(x, x[..., :0])
        means = (f[:, 1:] + f[:, :-1]) / 2
        if u.shape[1] >= 3:
            curvature = np.diff(f, 2, axis=1)
            ends = [2 * curvature[:, :1] - curvature[:, 1:2], curvature, 2 * curvature[:, -1:] - curvature[:, -2:-1]]
            curvature = np.concatenate(ends, axis=1)
            means -= (curvature[:, 1:] + curvature[:, :-1]) / 24
        rows = np.concatenate([np.diff(x, axis=1) / dt, means, u], axis=-1)
        steps = min(width, u.shape[1])
        parts = [_average(rows, steps)[:, :: max(1, steps // 8)]]
        # A transient at the start of a run would hardly reach a full window, so shorter ones, noisier and
        # so weighted less, lead up to it.
        for short in (steps >> k for k in range(1, steps.bit_length())):
            parts.append(short / steps * _average(rows[:, : 2 * short], short)[:, :: max(1, short // 4)])
        rows = np.concatenate(parts, axis=1)
        rows = rows.reshape(-1, rows.shape[-1])
        rates.append(rows[:, : library.order])
        regressors.append(library.regressors(rows[:, library.order :], mu))
    return np.concatenate(regressors), np.concatenate(rates)


def _average(rows: np.ndarray, steps: int) -> np.ndarray:
    w = (1 - np.linspace(-1, 1, steps + 2)[1:-1] ** 2) ** 4
    return rows if steps == 1 else sliding_window_view(rows, steps, axis=1) @ (w / w.sum())


def window_width(runs: list[Run], modes: bool) -> int:
    """Return the steps in a window of the weak form: enough to average out noise, but fewer than one swing takes.

    modes: whether the states are POD modes. Those differ widely in speed, so they get half as long.
    """
    long = [x for x, _, _ in batches(runs) if x.shape[1] > 8]
    if not long:
        return 1

    def pool(f: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return np.concatenate([f(x).reshape(-1, x.shape[-1]) for x in long])

    def moves(lag: int) -> np.ndarray:
        return np.mean(pool(lambda x: x[:, lag:] - x[:, :-lag]) ** 2, axis=0) - 2 * noise

    # Sixth differences leave almost nothing of a smooth signal, and the median ignores a fast transient.
    rough = np.median(np.abs(pool(lambda x: np.diff(x, 6, axis=1))), axis=0)
    noise = (rough / 0.6745) ** 2 / comb(12, 6)
    signal = pool(lambda x: x).var(axis=0) - noise
    clear, lag = signal > noise, 1
    while 8 * lag < max(x.shape[1] for x in long) and not (
        clear.any() and np.median((moves(lag) > 0.6 * signal)[clear])
    ):
        lag += 1 + lag // 4
    if not clear.any():
        return 2 * lag
    # A window of w steps leaves noise of about 8 sigma / w^1.5 in a step. Aim for 0.3% of the step.
    ratio = np.median(lag * np.sqrt(noise / np.maximum(moves(lag), 1e-300))[clear])
    width = min((8 * ratio / 0.003) ** (2 / 3), lag if modes else 2 * lag)
    return round(width) if width >= 4 else 1


def cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of a matrix that is semidefinite up to rounding. Its diagonal is overwritten."""
    diagonal = np.abs(np.diag(matrix))
    for jitter in 10.0 ** np.arange(-15, 1, 2):
        np.fill_diagonal(matrix, np.where(diagonal > 0, diagonal * (1 + jitter), 1.0))
        try:
            return scipy.linalg.cholesky(matrix.T, lower=True, check_finite=False)
        except np.linalg.LinAlgError:
            continue
    return np.diag(np.sqrt(np.diag(matrix)))


def inverse(matrix: np.ndarray, active: np.ndarray) -> np.ndarray:
    """Return the inverse of the `active` rows and columns of a normal matrix, with zeros elsewhere."""
    result, index = np.zeros_like(matrix), np.ix_(active, active)
    if active.any():
        root = scipy.linalg.solve_triangular(cholesky(matrix[index]), np.eye(active.sum()), lower=True)
        result[index] = root.T @ root
    return result


@dataclass(frozen=True, eq=False)
class RidgeRegression:
    """The ridge regression of operator inference: min |regressors theta' - rates|^2 + |theta diag(ridge)|^2.

    mixed_units: whether each state has a unit of its own. Its equation is then weighted by its own residual.
    """

    regressors: np.ndarray
    rates: np.ndarray
    mixed_units: bool = False

    @cached_property
    def _gram(self) -> np.ndarray:
        return self.regressors.T @ self.regressors

    @cached_property
    def sizes(self) -> np.ndarray:
        """The norm of each column of the regressors."""
        return np.linalg.norm(self.regressors, axis=0)

    def solution(self, ridge: np.ndarray) -> np.ndarray:
        """Return the (r, columns) ridge solution theta, computed from the smaller of the two Gram matrices."""
        rows, columns = self.regressors.shape
        if rows >= columns or not ridge.all():
            factor = cholesky(self._gram + np.diag(ridge**2))
            return scipy.linalg.cho_solve((factor, True), self.regressors.T @ self.rates).T
        scaled = self.regressors / ridge
        return scipy.linalg.cho_solve((cholesky(scaled @ scaled.T + np.eye(rows)), True), self.rates).T @ scaled / ridge

    def estimate(self, ridge: np.ndarray, active: np.ndarray) -> RidgeEstimate:
        """Return the ridge solution with its covariance, with theta held at zero outside the
        (r, columns) mask `active`.
        """
        normal, right = self._gram + np.diag(ridge**2), self.rates.T @ self.regressors
        masks, which = np.unique(active, axis=0, return_inverse=True)
        inverses = [inverse(normal, mask) for mask in masks]
        covariances, theta = [inverses[k] for k in which.ravel()], np.zeros(active.shape)
        for _ in range(2):  # The second pass makes up for the rounding errors of an explicit inverse.
            theta += np.stack([c @ row for c, row in zip(covariances, right - theta @ normal, strict=True)])
        squares = ((self.regressors @ theta.T - self.rates) ** 2 + 1e-12 * self.rates**2).sum(axis=0)
        squares += (theta**2) @ ridge**2 + 1e-200
        if self.mixed_units:
            return RidgeEstimate(theta, [c * s for c, s in zip(covariances, squares, strict=True)], float(len(theta)))
        return RidgeEstimate(theta, covariances, float(squares.sum()))
