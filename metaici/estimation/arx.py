"""Linear plants from the data alone, by least squares. They need no start, so every search begins here.

With d the forward difference over h, output i of order m obeys, in scaled units,

    d^m y_i = sum over j < m of (a_j d^j y + b_j d^j u[k - dead times]) + c + noise.

Passing y and u alike through 1 / (1 - pole / q)^m leaves that true, and a further (1 - 1 / q) / (1 - pole / q) takes
out a lasting load. What the regression leaves is then the error of a predictor with all its poles at `pole`, so
estimates under different filters and dead times can be ranked by it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.fft

from metaici._util.filters import low_pass
from metaici.estimation.windows import Table
from metaici.operators.contract import Arrays


class ArxEstimate(NamedTuple):
    """A discrete-time plant in observer form, with the filter that it was estimated behind."""

    error: float  # the mean over the outputs of the log rms of the residual
    linear: np.ndarray  # [A B c]
    dead_times: np.ndarray
    pole: float
    has_loads: bool


class ArxRegression:
    """The regression of a plant's outputs, with `orders` states for each, behind one filter."""

    def __init__(self, table: Table, units: Arrays, orders: np.ndarray, pole: float, has_loads: bool) -> None:
        self.table, self.orders, self.pole, self.has_loads = table, orders, pole, has_loads
        y, u = (table.y - units["y_offset"]) / units["y_scale"], (table.u - units["v_offset"]) / units["v_scale"]
        signals, top = np.hstack([y, u]), int(orders.max())
        self.means = signals.mean(axis=0)
        # Each episode is taken to have been at rest before it began.
        opening = np.repeat(signals[table.first], table.steps + 1, axis=0)
        signals = self._differences(signals) if has_loads else signals - opening
        for _ in range(top + has_loads):
            signals = low_pass(signals, pole, table.first) * (1 - pole)
        self.size = (1 - pole) ** -(top + has_loads) * float(units["h"]) ** orders
        self.rows = np.flatnonzero(table.age >= top) - top
        rates = [signals if has_loads else signals + opening]
        for _ in range(top):
            rates.append(np.diff(rates[-1], axis=0, append=0.0) / units["h"])
        ny = y.shape[1]
        self.outputs = np.hstack([rate[self.rows, :ny] for rate in rates])
        self.inputs = np.stack([rate[:, ny:].T for rate in rates[:-1]], axis=-1)  # (nu, rows, top)
        self.earliest = self.rows - table.age[self.rows]

    def _differences(self, signals: np.ndarray) -> np.ndarray:
        return np.diff(signals, axis=0, prepend=0.0) * (self.table.age > 0)[:, None]

    def _delayed_inputs(self, dead_times: np.ndarray) -> list[np.ndarray]:
        return [own[np.maximum(self.rows - d, self.earliest)] for own, d in zip(self.inputs, dead_times, strict=True)]

    def _best_lag(self, dead_times: np.ndarray, channel: int, longest: int) -> int:
        """Return the lag at which an input best matches what the others leave of y. A grid can miss so sharp a peak."""
        past, targets = np.split(self.outputs, [-len(self.orders)], axis=1)
        others = np.hstack(
            [past, *np.delete(self._delayed_inputs(dead_times), channel, axis=0), np.ones((len(past), 1))]
        )
        u, left = self.inputs[channel, :, :1], np.zeros((len(self.table.y), len(self.orders)))
        left[self.rows] = targets - others @ np.linalg.lstsq(others.T @ others, others.T @ targets)[0]
        size = scipy.fft.next_fast_len(len(u) + longest, real=True)
        spectra = scipy.fft.rfft(np.hstack([u - u.mean(), left / (left.std(axis=0) + 1e-150)]), size, axis=0)
        matches = scipy.fft.irfft(spectra[:, 1:] * spectra[:, :1].conj(), size, axis=0)[: longest + 1]
        return int(np.sum(matches**2, axis=1).argmax())

    def estimate(self, dead_times: np.ndarray) -> ArxEstimate:
        """Return the least-squares plant under these dead times."""
        ny, (nu, _, top), n = len(self.orders), self.inputs.shape, int(self.orders.sum())
        data = np.hstack(
            [self.outputs, *self._delayed_inputs(dead_times), np.full((len(self.rows), 1), float(not self.has_loads))]
        )
        gram = data.T @ data
        size = np.sqrt(np.diag(gram)) + 1e-150
        gram = gram / np.outer(size, size) + 1e-12 * np.eye(len(gram))
        linear, hidden, errors = np.zeros((n, n + nu + 1)), iter(range(ny, n)), []
        for i, m in enumerate(self.orders):
            of_inputs = ny * (top + 1) + np.arange(nu) * top + np.arange(m)[:, None]
            columns = np.append(np.hstack([np.arange(m * ny).reshape(m, ny), of_inputs]), len(gram) - 1)
            target = m * ny + i
            solution = np.linalg.solve(gram[np.ix_(columns, columns)], gram[columns, target])
            left = max(gram[target, target] - solution @ gram[columns, target], 1e-14)
            errors.append(np.log(left**0.5 * size[target] * self.size[i]))
            coefficients = solution * size[target] / size[columns]
            blocks, chain = coefficients[:-1].reshape(m, ny + nu), [i, *(next(hidden) for _ in range(m - 1))]
            linear[chain, :ny], linear[chain, n:-1] = blocks[::-1, :ny], blocks[::-1, ny:]
            linear[chain[:-1], chain[1:]] = 1.0
            linear[chain[-1], -1] = -blocks[0] @ self.means if self.has_loads else coefficients[-1]
        return ArxEstimate(float(np.mean(errors)), linear, dead_times, self.pole, self.has_loads)

    def scan(self, first: np.ndarray, grid: np.ndarray, with_best_lag: bool = False) -> list[ArxEstimate]:
        """Try each input's dead time in turn on the grid, and return all the estimates, sorted by their residual."""
        found = {tuple(first): self.estimate(first)}
        for channel in [*range(len(first))] * min(len(first), 2):
            best = min(found.values(), key=lambda estimate: estimate.error).dead_times
            tried = np.append(grid, self._best_lag(best, channel, grid[-1])) if with_best_lag else grid
            for dead_times in np.where(np.arange(len(first)) == channel, tried[:, None], best):
                if tuple(dead_times) not in found:
                    found[tuple(dead_times)] = self.estimate(dead_times)
        return sorted(found.values(), key=lambda estimate: estimate.error)


def arx_estimates(
    table: Table, units: Arrays, order: int, least: np.ndarray, longest: int, poles: Sequence[float]
) -> list[ArxEstimate]:
    """Return the best estimate of this order under each dead time that was tried, sorted by their residual.

    The dead times go from `least`, which is tried always, up to `longest`. `poles` are those of the filters.
    """
    ny = table.y.shape[1]
    even = order // ny + (np.arange(ny) < order % ny)
    if np.sum(table.age >= even.max()) < even.max() * len(table.variation) + 2:
        return []
    filters = [(0.0, False), *((pole, has_loads) for pole in poles for has_loads in (True, False))]
    shares = [np.roll(even, shift) for shift in range(min(ny, 3) if order % ny else 1)]
    regressions = [ArxRegression(table, units, orders, *each) for orders in shares for each in filters]
    # Each dead time of the grid is about a third more than the last. Every filter tries a few, and the best two all.
    grid = np.unique(np.geomspace(1, longest + 1, 2 + round(3.5 * np.log(longest + 1))).round().astype(int) - 1)
    scans = [r.scan(least, grid[::4] if longest and (r.has_loads or not poles) else grid[:0]) for r in regressions]
    found = [estimate for scan in scans for estimate in scan]
    for i in np.argsort([scan[0].error for scan in scans])[: 2 if longest else 0]:
        found += regressions[i].scan(scans[i][0].dead_times, grid, with_best_lag=True)
    best = {tuple(estimate.dead_times): estimate for estimate in sorted(found, key=lambda each: -each.error)}
    return sorted(best.values(), key=lambda estimate: estimate.error)
