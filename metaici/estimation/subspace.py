"""Linear plants of any order at once, by a subspace method that feedback does not bias (SSARX, after Jansson).

A long ARX model gives the predictor's Markov parameters. They take the future's own part out of the coming outputs,
and what is left is canonically correlated with the past. The first n of those combinations of the past are the state.
"""

import numpy as np
import scipy.linalg

from metaici.estimation.windows import Table
from metaici.operators.contract import Arrays

# The past and the future reach over about this many numbers, and over at most this share of the rows.
WIDTH, SHARE = 120, 0.15


class Subspace:
    """One plant's state sequence under given dead times. `highest`, the largest order that fits, may be 0."""

    def __init__(self, table: Table, units: Arrays, dead_times: np.ndarray) -> None:
        y, u = (table.y - units["y_offset"]) / units["y_scale"], (table.u - units["v_offset"]) / units["v_scale"]
        time, self.ny, self.h = np.arange(len(y)), y.shape[1], float(units["h"])
        late = np.maximum(time[:, None] - dead_times, (time - table.age)[:, None])
        z = np.hstack([y, np.take_along_axis(u, late, axis=0)])
        ny, m = self.ny, z.shape[1]
        lags = int(min(max(WIDTH, 8 * m), SHARE * len(y)) // m)
        lags = min(lags, int(np.average(table.steps, weights=table.steps)) // 6)
        self.highest = max(lags - 1, 0) * ny
        if not self.highest:
            return
        rows = time[(table.age >= lags) & (np.repeat(table.steps, table.steps + 1) - table.age >= lags)]
        self.now, self.mean = z[rows], z[rows].mean(axis=0)
        window = np.hstack([z[rows + k] - self.mean for k in range(-lags, lags)])
        gram, size = window.T @ window / len(rows), lags * m
        past = np.linalg.cholesky(gram[:size, :size] + 1e-10 * np.eye(size))
        markov = scipy.linalg.cho_solve((past, True), gram[:size, size : size + ny]).T
        left = np.zeros((lags, ny, 2 * size))
        for k in range(lags):
            left[k, :, size : size + k * m + ny] = np.hstack([-markov[:, size - k * m :], np.eye(ny)])
        left = left.reshape(lags * ny, -1)
        future = np.linalg.cholesky(left @ gram @ left.T + 1e-10 * np.eye(len(left)))
        cross = np.linalg.solve(past, np.linalg.solve(future, left @ gram[:, :size]).T)
        to_state = np.linalg.solve(past.T, np.linalg.svd(cross, full_matrices=False)[0])
        self.x, self.following = window[:, :size] @ to_state, window[:, m : size + m] @ to_state

    def best_order(self, orders: range) -> int:
        """Return the best of these orders by Hannan and Quinn's criterion on y given the state, or 0 if none fits."""
        if not self.highest:
            return 0
        (rows, m), y = self.now.shape, (self.now - self.mean)[:, : self.ny]
        covariance, shares = y.T @ y / rows, y.T @ self.x / rows  # The states are orthonormal.

        def cost(n: int) -> float:
            left = covariance - shares[:, :n] @ shares[:, :n].T + 1e-10 * np.eye(self.ny)
            return rows * np.linalg.slogdet(left)[1] + 2 * np.log(np.log(rows)) * n * (m + self.ny)

        return min((n for n in orders if n <= self.highest), key=cost, default=0)

    def estimate(self, order: int) -> np.ndarray:
        """Return [A B c] of Euler's step, with y as the first states."""
        x, ny, centred = self.x[:, :order], self.ny, self.now - self.mean
        c = np.linalg.lstsq(x, centred[:, :ny])[0].T
        regressors = np.hstack([x, centred[:, ny:], centred[:, :ny] - x @ c.T])
        a, b, _ = np.hsplit(np.linalg.lstsq(regressors, self.following[:, :order])[0].T, [order, -ny])
        basis = np.vstack([c, np.linalg.svd(c)[2][ny:]])
        a, b = basis @ a @ np.linalg.pinv(basis), basis @ b
        rates = np.hstack([a - np.eye(order), b]) / self.h
        offset = -rates @ np.insert(self.mean, [ny] * (order - ny), 0.0)
        return np.column_stack([rates, offset])
