"""Compiled twin of `Estimator.follow` for the `StateSpace` plant, whose outputs are its first states."""

import numpy as np

from metaici.codegen.jit import few, jit, part
from metaici.kernels.state_space import Network, step


@jit
def follow(
    net: Network,
    x: np.ndarray,
    start_covariance: np.ndarray,
    y: np.ndarray,
    u: np.ndarray,
    sensor_variance: np.ndarray,
    process_variance: np.ndarray,
    scale: np.ndarray,
) -> None:
    """Move the (N, n) states x through the inputs u, correcting them by y. `process_variance` is (N, n)."""
    n = x.shape[1]
    points, inputs, shift = np.empty((2 * n + 1, n)), np.empty((2 * n + 1, net.nu)), np.empty(n)
    p, f, half, gain = np.empty((n, n)), np.empty((n, n)), np.empty((n, n)), np.empty(n)
    for w in range(len(x)):
        for i in range(few(n)):
            for j in range(n):
                p[i, j] = start_covariance[i, j]
        for k in range(u.shape[1]):
            for row in range(2 * n + 1):
                for i in range(n):
                    points[row, i] = x[w, i]
                for i in range(net.nu):
                    inputs[row, i] = u[w, k, i]
            for i in range(n):
                shift[i] = 1e-6 * scale[i] + 1e-9 * abs(x[w, i])
                points[i, i] += shift[i]
                points[n + i, i] -= shift[i]
            moved = step(net, points, inputs)
            for i in range(n):
                x[w, i] = moved[2 * n, i]
                for j in range(n):
                    f[i, j] = (moved[j, i] - moved[n + j, i]) / (2 * shift[j])
            _transform(f, p, half)
            for i in range(n):
                p[i, i] += process_variance[w, i]
            # The sensors' noises are independent, so they may correct the state one at a time.
            for c in range(net.ny if k + 1 < y.shape[1] else 0):
                innovation = y[w, k + 1, c] - x[w, c]
                for i in range(n):
                    gain[i] = p[i, c] / (p[c, c] + sensor_variance[c])
                    x[w, i] += gain[i] * innovation
                    for j in range(n):
                        f[i, j] = (i == j) - (j == c) * gain[i]
                _transform(f, p, half)
                for i in range(n):
                    for j in range(n):
                        p[i, j] += gain[i] * sensor_variance[c] * gain[j]


@part
def _transform(f: np.ndarray, p: np.ndarray, half: np.ndarray) -> None:
    """p = f p f', for a symmetric p. Most of f is zero where the state holds a queue of inputs."""
    n = len(p)
    for _ in range(2):
        for i in range(few(n)):
            for j in range(n):
                half[i, j] = 0.0
            for m in range(n):
                if f[i, m] != 0.0:
                    for j in range(n):
                        half[i, j] += f[i, m] * p[m, j]
        for i in range(n):
            for j in range(n):
                p[i, j] = half[j, i]
