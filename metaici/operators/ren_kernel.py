"""The REN's rollout, its gradient, its Hessian-vector product and its Jacobian, on NumPy arrays.

One step is a triangular system. With z = (v, x, w, y, x+) and a matrix M from (v, x, w) to (w, y, x+),

    (w, y, x+) = (tanh, identity, identity) of M z,    where neuron i sees only the neurons before it.

Its linearisation and that one's transpose are the only other recurrences: every sum over time is a matrix
product. Runs advance eight at a time, so each signal is laid out as (task, block of runs, channel, time, 8).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from metaici.codegen.jit import inner, jit
from metaici.operators.lanes import WIDTH, load, store, tanh


@dataclass(frozen=True, eq=False)
class Rollout:
    """N runs of each task, under that task's own matrix. The precision is that of the matrices."""

    matrices: np.ndarray  # (tasks, q + ny + n, nv + n + q)
    z: np.ndarray
    runs: int
    nv: int
    n: int

    @classmethod
    def of(cls, matrices: np.ndarray, x0: np.ndarray, v: np.ndarray) -> "Rollout":
        """From the (tasks, N, n) states under the (tasks, N, times, nv) inputs. y has as many rows."""
        (tasks, runs, times, nv), n = v.shape, x0.shape[2]
        _, rows, columns = matrices.shape
        # Compiled code checks no bounds.
        if len(matrices) != tasks or x0.shape[:2] != (tasks, runs) or not 0 <= columns - nv - n <= rows - n:
            raise ValueError(f"Matrices {matrices.shape}, states {x0.shape} and inputs {v.shape} do not match.")
        z = np.empty((tasks, -(-runs // WIDTH), nv + n + rows, times, WIDTH), matrices.dtype)
        self = cls(np.array(matrices, order="C"), z, runs, nv, n)
        _rollouts(matrices.mT.copy(), z, self._pack(v), self._pack(x0[:, :, None]))
        return self

    @property
    def y(self) -> np.ndarray:
        """(tasks, N, times, ny)."""
        return self._unpack(self.z[:, :, self._y])

    @property
    def next_states(self) -> np.ndarray:
        """The state after each input, (tasks, N, times, n)."""
        return self._unpack(self.z[:, :, -self.n :])

    def gradient(self, pull: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of sum(pull y), by the matrices and by x0."""
        of_matrices, of_x0 = _gradients(self.matrices, self.z, self.nv, self.n, self._pack(pull))
        return of_matrices * self._mask, self._unpack(of_x0)[:, :, 0]

    def curvature(self, pull: np.ndarray, d_matrices: np.ndarray, d_x0: np.ndarray) -> tuple[np.ndarray, ...]:
        """The derivatives of `gradient`'s two parts, at a fixed pull, and of y, in the direction given."""
        direction = np.ascontiguousarray(d_matrices * self._mask), self._pack(d_x0[:, :, None])
        of_matrices, of_x0, dy = _curvatures(self.matrices, self.z, self.nv, self.n, self._pack(pull), *direction)
        return of_matrices * self._mask, self._unpack(of_x0)[:, :, 0], self._unpack(dy)

    def jacobian(self) -> np.ndarray:
        """dy / d(matrix, x0) of the first task, (N, times, ny, the matrix's size + n)."""
        matrix, z = self.matrices[0], self._unpack(self.z[:1])[0].copy()
        out = np.empty((*z.shape[:2], len(range(z.shape[2])[self._y]), matrix.size + self.n), z.dtype)
        _sensitivities(matrix, z, self.nv, self.n, out)
        return out

    @property
    def _y(self) -> slice:
        return slice(self.matrices.shape[2], -self.n)

    @property
    def _mask(self) -> np.ndarray:
        _, rows, columns = self.matrices.shape
        return np.tri(rows, columns, self.nv + self.n - 1, dtype=self.z.dtype)

    def _pack(self, signal: np.ndarray) -> np.ndarray:
        tasks, blocks = self.z.shape[:2]
        padded = np.zeros((tasks, blocks * WIDTH, *signal.shape[2:]), self.z.dtype)
        padded[:, : self.runs] = signal
        return padded.reshape(tasks, blocks, WIDTH, *signal.shape[2:]).swapaxes(2, 4).copy()

    def _unpack(self, signal: np.ndarray) -> np.ndarray:
        tasks, blocks, channels, times, _ = signal.shape
        return signal.swapaxes(2, 4).copy().reshape(tasks, blocks * WIDTH, times, channels)[:, : self.runs]


# Each block of runs goes through all its passes before the next, while it is in the processor's cache.


@jit
def _rollouts(transposed: np.ndarray, z: np.ndarray, v: np.ndarray, x0: np.ndarray) -> None:
    for at in np.ndindex(z.shape[:2]):
        _start(z[at], v[at], 0)
        _advance(transposed[at[0]], z[at], x0[at], v.shape[2])


@jit
def _gradients(matrices: np.ndarray, z: np.ndarray, nv: int, n: int, pull: np.ndarray) -> tuple[np.ndarray, ...]:
    of_matrices, of_x0 = np.zeros_like(matrices), np.empty((*z.shape[:2], n, 1, WIDTH), z.dtype)
    adjoint, columns = np.empty_like(z[0, 0]), matrices.shape[2]
    for at in np.ndindex(z.shape[:2]):
        _start(adjoint, pull[at], columns)
        _retreat(matrices[at[0]], z[at], adjoint, adjoint[:0], of_x0[at], nv)
        _add_products(of_matrices[at[0]], adjoint[nv + n :], z[at][:columns])
    return of_matrices, of_x0


@jit
def _curvatures(
    matrices: np.ndarray, z: np.ndarray, nv: int, n: int, pull: np.ndarray, d_matrices: np.ndarray, d_x0: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The adjoint, the tangent dz, and the tangent of the adjoint: forward mode over reverse."""
    of_matrices, of_x0, dy = np.zeros_like(matrices), np.empty_like(d_x0), np.empty_like(pull)
    known, columns = nv + n, matrices.shape[2]
    adjoint, dz, d_adjoint = np.empty_like(z[0, 0]), np.zeros_like(z[0, 0]), np.zeros_like(z[0, 0])
    bend = np.empty_like(dz[known:columns])
    for at in np.ndindex(z.shape[:2]):
        matrix, push = matrices[at[0]], d_matrices[at[0]]
        np.dot(push, _flat(z[at][:columns]), _flat(dz[known:]))
        _start(adjoint, pull[at], columns)
        _retreat(matrix, z[at], adjoint, bend[:0], of_x0[at], nv)
        _tangent(matrix.T.copy(), z[at], dz, adjoint, bend, d_x0[at], nv)
        _add(_line(dy[at]), 1.0, _line(dz[columns:-n]), False)
        np.dot(push.T, _flat(adjoint[known:]), _flat(d_adjoint[:columns]))
        _retreat(matrix, z[at], d_adjoint, bend, of_x0[at], nv)
        _add_products(of_matrices[at[0]], d_adjoint[known:], z[at][:columns])
        _add_products(of_matrices[at[0]], adjoint[known:], dz[:columns])
    return of_matrices, of_x0, dy


@jit
def _add_products(total: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
    """total[i, j] += the sum over time and runs of rows[i] columns[j]."""
    _add(_line(total), 1.0, _line(_flat(rows) @ _flat(columns).T), True)


@jit
def _flat(signals: np.ndarray) -> np.ndarray:
    return signals.reshape(len(signals), -1)


@jit
def _line(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1)


@jit
def _start(signals: np.ndarray, given: np.ndarray, first: int) -> None:
    """Zero, but for the channels that are given."""
    _line(signals)[:] = 0
    _add(_line(signals[first : first + len(given)]), 1.0, _line(given), False)


@inner
def _spread(sums: np.ndarray, first: int, weights: np.ndarray, value: Any) -> None:
    """sums[first + i] += weights[i] value. Unlike the terms of a dot product, these need not wait for each other."""
    for i in range(len(weights)):
        store(sums, (first + i,), load(sums, (first + i,)) + weights[i] * value)


@inner
def _spread_rows(sums: np.ndarray, first: int, weights: np.ndarray, source: int) -> None:
    """`_spread` of each sums[source + j] by row j, four at a time to save loads and stores."""
    whole = len(weights) // 4 * 4
    for j in range(0, whole, 4):
        k, wa, wb, wc, wd = source + j, weights[j], weights[j + 1], weights[j + 2], weights[j + 3]
        a, b, c, d = load(sums, (k,)), load(sums, (k + 1,)), load(sums, (k + 2,)), load(sums, (k + 3,))
        for i in range(len(wa)):
            store(sums, (first + i,), load(sums, (first + i,)) + wa[i] * a + wb[i] * b + wc[i] * c + wd[i] * d)
    for j in range(whole, len(weights)):
        _spread(sums, first, weights[j], load(sums, (source + j,)))


@jit
def _advance(transposed: np.ndarray, z: np.ndarray, x0: np.ndarray, nv: int) -> None:
    """Fill one block's z, which holds v."""
    channels, known, sums = len(z), nv + len(x0), np.empty((len(z), WIDTH), z.dtype)
    for t in range(z.shape[1]):
        for k in range(nv):
            store(sums, (k,), load(z, (k, t)))
        for k in range(nv, known):
            store(sums, (k,), load(sums, (channels - known + k,)) if t else load(x0, (k - nv, 0)))
        for k in range(known, channels):
            store(sums, (k,), load(z, (k, t)))
        _spread_rows(sums, known, transposed[:known], 0)
        for k in range(channels):
            value = load(sums, (k,))
            if known <= k < len(transposed):
                value = tanh(value)
                _spread(sums, k + 1, transposed[k, k + 1 - known :], value)
            store(z, (k, t), value)


@jit
def _tangent(
    transposed: np.ndarray,
    z: np.ndarray,
    dz: np.ndarray,
    adjoint: np.ndarray,
    bend: np.ndarray,
    d_x0: np.ndarray,
    nv: int,
) -> None:
    """dz = slope (M dz + push), over the pushes that dz holds. `bend` gets what tanh'' adds to the adjoint."""
    channels, known, sums = len(z), nv + len(d_x0), np.empty((len(z), WIDTH), z.dtype)
    for t in range(z.shape[1]):
        for k in range(nv, known):
            store(sums, (k,), load(sums, (channels - known + k,)) if t else load(d_x0, (k - nv, 0)))
        for k in range(known, channels):
            store(sums, (k,), load(dz, (k, t)))
        _spread_rows(sums, known, transposed[nv:known], nv)
        for k in range(nv, channels):
            value = load(sums, (k,))
            if known <= k < len(transposed):
                w = load(z, (k, t))
                store(bend, (k - known, t), -2.0 * w * value * load(adjoint, (k, t)))
                value = (1.0 - w * w) * value
                _spread(sums, k + 1, transposed[k, k + 1 - known :], value)
            store(dz, (k, t), value)


@jit
def _retreat(
    matrix: np.ndarray, z: np.ndarray, adjoint: np.ndarray, bend: np.ndarray, of_x0: np.ndarray, nv: int
) -> None:
    """adjoint = slope (M' adjoint + pull) + bend, backwards over the pulls that it holds. `bend` may be empty."""
    channels, known, columns = len(z), nv + len(of_x0), matrix.shape[1]
    sums = np.zeros((channels, WIDTH), z.dtype)
    for t in range(z.shape[1] - 1, -1, -1):
        for k in range(nv, known):
            store(sums, (channels - known + k,), load(sums, (k,)))
        for k in range(nv, channels - len(of_x0)):
            store(sums, (k,), load(adjoint, (k, t)))
        _spread_rows(sums, 0, matrix[columns - known :], columns)
        for k in range(channels - 1, known - 1, -1):
            value = load(sums, (k,))
            if k < columns:
                w = load(z, (k, t))
                value = (1.0 - w * w) * value
                value = value + load(bend, (k - known, t)) if len(bend) else value
                _spread(sums, nv, matrix[k - known, nv:k], value)
            store(adjoint, (k, t), value)
    for k in range(nv, known):
        store(of_x0, (k - nv, 0), load(sums, (k,)))


@jit
def _sensitivities(matrix: np.ndarray, z: np.ndarray, nv: int, n: int, out: np.ndarray) -> None:
    """The tangent recurrence in every direction at once, along z of shape (N, times, channels)."""
    columns = matrix.shape[1]
    dz = np.zeros((z.shape[2], out.shape[3]), z.dtype)
    for run in range(len(z)):
        dz[-n:] = 0
        for j in range(n):
            dz[j - n, matrix.size + j] = 1
        for t in range(z.shape[1]):
            for j in range(n):
                _add(dz[nv + j], 1.0, dz[j - n], False)
            for k in range(nv + n, len(dz)):
                i, slope = k - nv - n, 1 - z[run, t, k] ** 2 if k < columns else 1.0
                for j in range(nv, min(k, columns)):
                    _add(dz[k], slope * matrix[i, j], dz[j], j > nv)
                for j in range(min(k, columns)):
                    dz[k, i * columns + j] += slope * z[run, t, j]
            for j in range(out.shape[2]):
                _add(out[run, t, j], 1.0, dz[columns + j], False)


@inner
def _add(target: np.ndarray, factor: float, source: np.ndarray, keep: bool) -> None:
    for j in range(len(target)):
        target[j] = factor * source[j] + (target[j] if keep else 0.0)
