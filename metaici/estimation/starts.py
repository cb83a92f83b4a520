"""Starting weights for `StateSpace` from those of another fit: a further state, other coordinates, further terms."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.linalg

from metaici._util.process_group import ProcessGroup
from metaici.operators.contract import Arrays
from metaici.operators.weights import Weights


def with_linear_part(form: Weights, linear: np.ndarray, seed: int = 0, **settings: Any) -> Weights:
    """Return `form` with the linear part [A B c], other settings, and nonlinear terms that do not act yet."""
    n = len(linear)
    operator: Any = replace(form.operator, order=n, **settings)  # type: ignore[type-var]
    params = {"A": linear[:, :n], "B": linear[:, n:-1], "c": linear[:, -1]}
    params |= operator.fresh_weights(n, form.constants, seed)
    return Weights(operator, params, form.constants, traced=form.traced)


def restructure(
    weights: Weights, seed: int, pole: float | None = None, first: Arrays | None = None, **settings: Any
) -> Weights:
    """Return the plant under settings that add or remove terms or features, or with one more state at `pole`.

    What is added does not act yet, but for a term whose weights are given in `first`.
    """
    linear, n = linear_part(weights), len(weights.params["A"])
    changed = with_linear_part(weights, linear if pole is None else add_state(linear, pole, seed), seed, **settings)
    for name in (weights.params.keys() & changed.params.keys()) - {"A", "B", "c"}:
        old, new = weights.params[name], changed.params[name]
        if name == "W":
            old, new[: len(old)] = old if pole is None else np.insert(old, n, 0.0, axis=1), 0.0
        shared = tuple(map(slice, np.minimum(old.shape, new.shape)))
        new[shared] = old[shared]
    return replace(changed, params=changed.params | (first or {}))


def overflow_levels(weights: Weights, states: np.ndarray) -> list[np.ndarray]:
    """Return first weights for an overflow at either end of each mode, where the `states` spend a tenth of the time.

    What flows on downstream does not act back on a level, which makes that level a mode.
    """
    x, (poles, vectors) = _scaled(weights, states), np.linalg.eig(weights.params["A"].T)
    levels = [sign * w / (np.std(x @ w) + 1e-9) for w in vectors.T[poles.imag >= 0].real for sign in (1, -1)]
    return [np.append(np.quantile(x @ w, 0.9), w) for w in levels]


def fast_pole(units: Arrays) -> float:
    """Return the pole of a lag that is faster than the outputs, yet slower than a sample."""
    return -min(3.0, 0.5 / float(units["h"]))


def behind_lag(linear: np.ndarray, speed: float) -> np.ndarray:
    """Return [A B c] as `in_rates` does, for a plant with no hidden state whose rates now lag at this `speed`."""
    ny = len(linear)
    return np.vstack([np.eye(ny, linear.shape[1] + ny, ny), speed * np.insert(linear, [ny] * ny, -np.eye(ny), axis=1)])


def with_growth_limit(form: Weights, linear_plants: list[Weights], ranks: ProcessGroup) -> Weights:
    """Return `form` with its linear part held to about the growth rate of these plants, and stable if they are."""
    operator: Any = form.operator
    growth = max(ranks.gather([operator.growth(plant.params, plant.constants)[0] for plant in linear_plants]))
    return replace(form, constants=form.constants | {"growth": np.array(max(growth, growth / 2))})


def linear_part(weights: Weights) -> np.ndarray:
    """Return the matrix [A B c]."""
    return np.column_stack([weights.params[name] for name in ("A", "B", "c")])


def add_state(linear: np.ndarray, pole: float, seed: int) -> np.ndarray:
    """Return [A B c] with one more state: a lag at `pole` that is driven by the rest and does not yet act on it."""
    n = len(linear)
    row = -pole * np.random.default_rng(seed).normal(size=linear.shape[1]) / np.sqrt(linear.shape[1])
    return np.vstack([np.insert(linear, n, 0.0, axis=1), np.insert(row, n, pole)])


def whitening(weights: Weights, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (T, t) such that in T x + t the hidden `states` have zero mean, unit variance and no part of y."""
    x, n, ny = _scaled(weights, states), len(weights.params["A"]), len(weights.constants["y_scale"])
    known = np.column_stack([x[:, :ny], np.ones(len(x))])
    explained = np.linalg.lstsq(known, x[:, ny:], rcond=1e-6)[0]
    rest = x[:, ny:] - known @ explained
    covariance = rest.T @ rest / len(x)
    size = np.sqrt(np.diag(covariance)) + 1e-9
    whiten = np.linalg.inv(np.linalg.cholesky(covariance / np.outer(size, size) + 1e-3 * np.eye(n - ny))) / size
    matrix, shift = np.eye(n), np.zeros(n)
    matrix[ny:] = whiten @ np.hstack([-explained[:-1].T, np.eye(n - ny)])
    shift[ny:] = -whiten @ explained[-1]
    return matrix, shift


def _scaled(weights: Weights, states: np.ndarray) -> np.ndarray:
    """Return the rows of `states` that are known, without any loads, in the units of A."""
    units, ny = weights.constants, len(weights.constants["y_scale"])
    x = states[np.isfinite(states).all(axis=1), : len(weights.params["A"])]
    x[:, :ny] = (x[:, :ny] - units["y_offset"]) / units["y_scale"]
    return x


def transform(linear: np.ndarray, matrix: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Return [A B c] of the same plant in the states T x + t."""
    n, moved = len(linear), matrix @ linear
    a = moved[:, :n] @ np.linalg.inv(matrix)
    return np.column_stack([a, moved[:, n:-1], moved[:, -1] - a @ shift])


def in_rates(linear: np.ndarray, ny: int) -> np.ndarray:
    """Return [A B c] with the rates of the ny outputs as the first hidden states. u's direct part is dropped."""
    n = len(linear)
    rates = linear[:ny] + 1e-6 * np.eye(ny, linear.shape[1], ny)  # Even where no hidden state reaches an output.
    sizes = np.linalg.norm(rates[:, ny:n], axis=1, keepdims=True)
    rates, others = rates / sizes, np.pad(np.linalg.svd(rates[:, ny:n])[2][ny:], ((0, 0), (ny, 0)))
    moved = transform(linear, np.vstack([np.eye(ny, n), rates[:, :n], others]), np.pad(rates[:, -1], (ny, n - 2 * ny)))
    moved[:ny] = sizes * np.eye(ny, linear.shape[1], ny)
    return moved


def fastest_pole(linear: np.ndarray, h: float) -> float:
    """Return the largest |log z| among the poles z of a discrete-time plant: its fastest rate, per sample."""
    poles = 1 + h * np.linalg.eigvals(linear[:, : len(linear)]).astype(complex)
    return float(np.abs(np.log(poles + 1e-300)).max())


def continuous(linear: np.ndarray, h: float) -> np.ndarray:
    """Return [A B c] of the continuous plant whose samples are this discrete-time plant."""
    n, size = linear.shape
    root = np.eye(size) + h * np.vstack([linear, np.zeros((size - n, size))])
    # The logarithm by repeated square roots, because SciPy's logm draws from NumPy's global generator.
    for _ in range(12):
        root = scipy.linalg.sqrtm(root)
    x = root - np.eye(size)
    return (2**12 * (x - x @ x / 2 + x @ x @ x / 3)).real[:n].astype(float) / h  # Older SciPy may return long doubles.
