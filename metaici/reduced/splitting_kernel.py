"""A compiled version of the splitting integrator in `reduced.stepping`, for energy-preserving models."""

import numpy as np

from metaici.codegen.jit import inner, jit


@jit
def rollout(half: np.ndarray, skew: np.ndarray, h: float, substeps: int, x0: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Simulate from (N, r) states under (N, T, nu) inputs, and return the (N, T + 1, r) states.

    `skew` is (r, r * r).
    """
    (batch, steps, _), r = u.shape, len(half)
    states, matrix = np.empty((batch, steps + 1, r)), np.empty(r * r)
    x, y, p, q = np.empty(r), np.empty(r), np.empty(r), np.empty(r)
    for b in range(batch):
        for i in range(r):
            x[i] = states[b, 0, i] = x0[b, i]
        for k in range(steps):
            for _ in range(substeps):
                _half_step(half, x, u[b, k], y)
                _solve(skew, h, y, y, matrix, p)
                _solve(skew, h, p, y, matrix, q)
                for i in range(r):
                    q[i] = 2 * q[i] - y[i]
                _half_step(half, q, u[b, k], x)
            for i in range(r):
                states[b, k + 1, i] = x[i]
    return states


@inner
def _half_step(half: np.ndarray, x: np.ndarray, u: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(x)):
        total = half[i, len(x) + len(u)]
        for j in range(len(x)):
            total += half[i, j] * x[j]
        for j in range(len(u)):
            total += half[i, len(x) + j] * u[j]
        out[i] = total


@inner
def _solve(skew: np.ndarray, h: float, at: np.ndarray, y: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    """Solve (I - h/2 S(at)) out = y without pivoting, which is safe because the matrix's symmetric part is I."""
    r = len(y)
    for m in range(r * r):
        matrix[m] = 0.0
    for k in range(r):
        weight = h / 2 * at[k]
        for m in range(r * r):
            matrix[m] -= weight * skew[k, m]
        matrix[k * r + k] += 1.0
        out[k] = y[k]
    for k in range(r):
        pivot = matrix[k * r : k * r + r]
        for i in range(k + 1, r):
            row = matrix[i * r : i * r + r]
            factor = row[k] / pivot[k]
            for j in range(r):
                row[j] -= factor * pivot[j]
            out[i] -= factor * out[k]
    for i in range(r - 1, -1, -1):
        total = out[i]
        for j in range(i + 1, r):
            total -= matrix[i * r + j] * out[j]
        out[i] = total / matrix[i * r + i]
