"""Jacobians of batched NumPy functions, for code that need not be differentiable: controllers, any `System`."""

from collections.abc import Callable

import numpy as np


def jacobian(f: Callable[[np.ndarray], np.ndarray], x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the (..., m, n) Jacobian df/dx by central differences. f is called once, on a (2 n, ..., n) batch.

    `scale` is the typical variation of each of the n coordinates.
    """
    n = x.shape[-1]
    step = 1e-6 * scale + 1e-9 * np.abs(x)
    shifts = np.eye(n).reshape(n, *[1] * (x.ndim - 1), n) * step
    values = f(np.concatenate([x + shifts, x - shifts]))
    return np.moveaxis(values[:n] - values[n:], 0, -1) / (2 * step[..., None, :])


def variation(rows: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each column, or 1 where the column is constant."""
    spread = rows.std(axis=0) if len(rows) else np.zeros(rows.shape[1])
    return np.where(spread > 1e-13 * np.abs(rows).max(axis=0, initial=0.0), spread, 1.0)
