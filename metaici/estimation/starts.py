"""Starting weights for `StateSpace`, from the data alone or from a smaller fit."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.linalg

from metaici.estimation.windows import Table
from metaici.operators.contract import Weights


def reshaped(form: Weights, linear: np.ndarray, seed: int = 0, **settings: Any) -> Weights:
    """`form` with the linear part [A B c], a fresh tanh layer and other operator settings."""
    n = len(linear)
    operator: Any = replace(form.operator, order=n, **settings)  # type: ignore[type-var]
    params = {"A": linear[:, :n], "B": linear[:, n:-1], "c": linear[:, -1]}
    return Weights(operator, params | operator.fresh_layer(n, linear.shape[1] - n - 1, seed), form.constants)


def growth(weights: Weights) -> float:
    """See `StateSpace.growth`."""
    operator: Any = weights.operator
    return operator.growth(weights.params, weights.constants)[0]


def restrained(weights: Weights, growth: float) -> Weights:
    """With the linear part held to about the growth of the best linear plant, and stable if that is."""
    return replace(weights, constants=weights.constants | {"growth": np.array(max(growth, growth / 2))})


def linear_part(weights: Weights) -> np.ndarray:
    """[A B c]."""
    return np.column_stack([weights.params[name] for name in ("A", "B", "c")])


def regressed(form: Weights, table: Table, orders: np.ndarray, width: int, delay: int) -> np.ndarray | None:
    """[A B c] of a discrete-time plant in observer form, by least squares. None if the episodes are too short.

    With d the forward difference over h, output i of order m = orders[i] obeys

        d^m y_i = sum over j < m of (a_j d^j y + b_j d^j u) + c.

    Smoothing y and u alike over `width` samples leaves this equation true and takes out the noise that
    differences amplify. Feedback biases the estimate; it is only a place to start.
    """
    units, ny, nu, top = form.constants, table.y.shape[1], table.u.shape[1], int(orders.max())
    y, u = (table.y - units["y_offset"]) / units["y_scale"], (table.u - units["v_offset"]) / units["v_scale"]
    signals = np.hstack([y, np.roll(u, delay, axis=0)])
    kernel = np.hanning(width + 2)[1:-1] ** 2
    reach = width - 1 + top
    ends = np.append(table.first[1:], len(y))
    rows = np.concatenate([np.arange(a + delay, b - reach) for a, b in zip(table.first, ends, strict=True)])
    if len(rows) < top * (ny + nu) + 2:
        return None
    smooth = np.column_stack([np.convolve(column, kernel / kernel.sum(), "valid") for column in signals.T])
    rates = [np.diff(smooth, j, axis=0)[rows] / units["h"] ** j for j in range(top + 1)]

    n = int(orders.sum())
    linear = np.zeros((n, n + nu + 1))
    hidden = iter(range(ny, n))
    for i, m in enumerate(orders):
        regressors = np.hstack([*rates[:m], np.ones((len(rows), 1))])
        size = np.sqrt(np.mean(regressors**2, axis=0)) + 1e-12
        coefficients = np.linalg.lstsq(regressors / size, rates[m][:, i], rcond=1e-6)[0] / size
        chain = [i, *(next(hidden) for _ in range(m - 1))]
        for depth, state in enumerate(chain):
            block = coefficients[:-1].reshape(m, ny + nu)[m - 1 - depth]
            linear[state, :ny], linear[state, n:-1] = block[:ny], block[ny:]
        linear[chain[:-1], chain[1:]] = 1.0
        linear[chain[-1], -1] = coefficients[-1]
    return linear


def extended(linear: np.ndarray, pole: float, seed: int) -> np.ndarray:
    """[A B c] with one more state: a lag at `pole` that is driven by the rest and does not yet act on it."""
    n = len(linear)
    row = -pole * np.random.default_rng(seed).normal(size=linear.shape[1]) / np.sqrt(linear.shape[1])
    return np.vstack([np.insert(linear, n, 0.0, axis=1), np.insert(row, n, pole)])


def standardising(weights: Weights, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(T, t) such that in T x + t the hidden `states` have zero mean, unit variance and no part of y."""
    units, n = weights.constants, len(weights.params["A"])
    ny, x = len(units["y_scale"]), states[np.isfinite(states).all(axis=1), :n]
    known = np.column_stack([(x[:, :ny] - units["y_offset"]) / units["y_scale"], np.ones(len(x))])
    explained = np.linalg.lstsq(known, x[:, ny:], rcond=1e-6)[0]
    rest = x[:, ny:] - known @ explained
    covariance = rest.T @ rest / len(x)
    size = np.sqrt(np.diag(covariance)) + 1e-9
    whiten = np.linalg.inv(np.linalg.cholesky(covariance / np.outer(size, size) + 1e-3 * np.eye(n - ny))) / size
    matrix, shift = np.eye(n), np.zeros(n)
    matrix[ny:] = whiten @ np.hstack([-explained[:-1].T, np.eye(n - ny)])
    shift[ny:] = -whiten @ explained[-1]
    return matrix, shift


def transformed(linear: np.ndarray, matrix: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """[A B c] of the same plant in the states T x + t."""
    n, moved = len(linear), matrix @ linear
    a = moved[:, :n] @ np.linalg.inv(matrix)
    return np.column_stack([a, moved[:, n:-1], moved[:, -1] - a @ shift])


def in_rates(linear: np.ndarray) -> np.ndarray:
    """[A B c] with the outputs' rates as the hidden states, of which there are as many. u's direct part is dropped."""
    n, ny = len(linear), len(linear) // 2
    rates = linear[:ny] + 1e-6 * np.eye(ny, linear.shape[1], ny)  # Even where no hidden state reaches an output.
    sizes = np.linalg.norm(rates[:, ny:n], axis=1, keepdims=True)
    rates = rates / sizes
    moved = transformed(linear, np.vstack([np.eye(ny, n), rates[:, :n]]), np.append(np.zeros(ny), rates[:, -1]))
    moved[:ny] = sizes * np.eye(ny, linear.shape[1], ny)
    return moved


def fastest_pole(linear: np.ndarray, h: float) -> float:
    """The largest |log z| among the poles z of a discrete-time plant: its fastest rate, per sample."""
    poles = 1 + h * np.linalg.eigvals(linear[:, : len(linear)]).astype(complex)
    return float(np.abs(np.log(poles + 1e-300)).max())


def continuous(linear: np.ndarray, h: float) -> np.ndarray:
    """[A B c] of the continuous plant whose samples are this discrete-time plant."""
    n, size = linear.shape
    root = np.eye(size) + h * np.vstack([linear, np.zeros((size - n, size))])
    # The logarithm by repeated square roots, because SciPy's logm draws from NumPy's global generator.
    for _ in range(12):
        root = scipy.linalg.sqrtm(root)
    x = root - np.eye(size)
    return (2**12 * (x - x @ x / 2 + x @ x @ x / 3)).real[:n].astype(float) / h  # Older SciPy may return long doubles.
