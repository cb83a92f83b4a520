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
    """A REN's simulation of N runs for each task, kept for computing derivatives. Each task has its own matrix."""

    matrices: np.ndarray  # (tasks, q + ny + n, nv + n + q)
    z: np.ndarray
    runs: int
    nv: int
    n: int

    @classmethod
    def of(cls, matrices: np.ndarray, x0: np.ndarray, v: np.ndarray) -> "Rollout":
        """Simulate from the (tasks, N, n) states x0 under the (tasks, N, times, nv) inputs v."""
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
        """The simulated outputs, as (tasks, N, times, ny)."""
        return self._unpack(self.z[:, :, self._y])

    @property
    def next_states(self) -> np.ndarray:
        """The state after each input, (tasks, N, times, n)."""
        return self._unpack(self.z[:, :, -self.n :])

    def gradient(self, pull: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradients of sum(pull * y) by the matrices and by the initial states."""
        of_matrices, of_x0 = _gradients(self.matrices, self.z, self.nv, self.n, self._pack(pull))
        return of_matrices * self._mask, self._unpack(of_x0)[:, :, 0]

    def curvature(self, pull: np.ndarray, d_matrices: np.ndarray, d_x0: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the directional derivatives of the two gradients and of y along (d_matrices, d_x0), at
        a fixed pull.
        """
        direction = np.ascontiguousarray(d_matrices * self._mask), self._pack(d_x0[:, :, None])
        of_matrices, of_x0, dy = _curvatures(self.matrices, self.z, self.nv, self.n, self._pack(pull), *direction)
        return of_matrices * self._mask, self._unpack(of_x0)[:, :, 0], self._unpack(dy)

    def jacobian(self) -> np.ndarray:
        """Return the first task's dy / d(matrix, x0), as (N, times, ny, the matrix's size + n)."""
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
        _forward_pass(transposed[at[0]], z[at], x0[at], v.shape[2])


@jit
def _gradients(matrices: np.ndarray, z: np.ndarray, nv: int, n: int, pull: np.ndarray) -> tuple[np.ndarray, ...]:
    of_matrices, of_x0 = np.zeros_like(matrices), np.empty((*z.shape[:2], n, 1, WIDTH), z.dtype)
    adjoint, columns = np.empty_like(z[0, 0]), matrices.shape[2]
    for at in np.ndindex(z.shape[:2]):
        _start(adjoint, pull[at], columns)
        _reverse_pass(matrices[at[0]], z[at], adjoint, adjoint[:0], of_x0[at], nv)
        _add_products(of_matrices[at[0]], adjoint[nv + n :], z[at][:columns])
    return of_matrices, of_x0


@jit
def _curvatures(
    matrices: np.ndarray, z: np.ndarray, nv: int, n: int, pull: np.ndarray, d_matrices: np.ndarray, d_x0: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Compute Hessian-vector products of the rollout, by forward-mode differentiation of the reverse pass."""
    of_matrices, of_x0, dy = np.zeros_like(matrices), np.empty_like(d_x0), np.empty_like(pull)
    known, columns = nv + n, matrices.shape[2]
    adjoint, dz, d_adjoint = np.empty_like(z[0, 0]), np.zeros_like(z[0, 0]), np.zeros_like(z[0, 0])
    bend = np.empty_like(dz[known:columns])
    for at in np.ndindex(z.shape[:2]):
        matrix, push = matrices[at[0]], d_matrices[at[0]]
        np.dot(push, _flat(z[at][:columns]), _flat(dz[known:]))
        _start(adjoint, pull[at], columns)
        _reverse_pass(matrix, z[at], adjoint, bend[:0], of_x0[at], nv)
        _tangent_pass(matrix.T.copy(), z[at], dz, adjoint, bend, d_x0[at], nv)
        _add(_line(dy[at]), 1.0, _line(dz[columns:-n]), False)
        np.dot(push.T, _flat(adjoint[known:]), _flat(d_adjoint[:columns]))
        _reverse_pass(matrix, z[at], d_adjoint, bend, of_x0[at], nv)
        _add_products(of_matrices[at[0]], d_adjoint[known:], z[at][:columns])
        _add_products(of_matrices[at[0]], adjoint[known:], dz[:columns])
    return of_matrices, of_x0, dy


@jit
def _add_products(total: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
    """Add to total[i, j] the sum over time and runs of rows[i] * columns[j]."""
    _add(_line(total), 1.0, _line(_flat(rows) @ _flat(columns).T), True)


@jit
def _flat(signals: np.ndarray) -> np.ndarray:
    return signals.reshape(len(signals), -1)


@jit
def _line(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1)


@jit
def _start(signals: np.ndarray, given: np.ndarray, first: int) -> None:
    """Set the signals to zero, and copy `given` into their channels from `first` on."""
    _line(signals)[:] = 0
    _add(_line(signals[first : first + len(given)]), 1.0, _line(given), False)


@inner
def _add_scaled(sums: np.ndarray, first: int, weights: np.ndarray, value: Any) -> None:
    """Add weights[i] * value to each sums[first + i]. Unlike a dot product's terms, these additions run in parallel."""
    for i in range(len(weights)):
        store(sums, (first + i,), load(sums, (first + i,)) + weights[i] * value)


@inner
def _add_scaled_rows(sums: np.ndarray, first: int, weights: np.ndarray, source: int) -> None:
    """Add weights[j, i] * sums[source + j] to each sums[first + i], four rows j at a time to save memory traffic."""
    whole = len(weights) // 4 * 4
    for j in range(0, whole, 4):
        k, wa, wb, wc, wd = source + j, weights[j], weights[j + 1], weights[j + 2], weights[j + 3]
        a, b, c, d = load(sums, (k,)), load(sums, (k + 1,)), load(sums, (k + 2,)), load(sums, (k + 3,))
        for i in range(len(wa)):
            store(sums, (first + i,), load(sums, (first + i,)) + wa[i] * a + wb[i] * b + wc[i] * c + wd[i] * d)
    for j in range(whole, len(weights)):
        _add_scaled(sums, first, weights[j], load(sums, (source + j,)))


@jit
def _forward_pass(transposed: np.ndarray, z: np.ndarray, x0: np.ndarray, nv: int) -> None:
    """Run the forward pass for one block of runs, filling in z, which already holds the inputs v."""
    channels, known, sums = len(z), nv + len(x0), np.empty((len(z), WIDTH), z.dtype)
    for t in range(z.shape[1]):
        for k in range(nv):
            store(sums, (k,), load(z, (k, t)))
        for k in range(nv, known):
            store(sums, (k,), load(sums, (channels - known + k,)) if t else load(x0, (k - nv, 0)))
        for k in range(known, channels):
            store(sums, (k,), load(z, (k, t)))
        _add_scaled_rows(sums, known, transposed[:known], 0)
        for k in range(channels):
            value = load(sums, (k,))
            if known <= k < len(transposed):
                value = tanh(value)
                _add_scaled(sums, k + 1, transposed[k, k + 1 - known :], value)
            store(z, (k, t), value)


@jit
def _tangent_pass(
    transposed: np.ndarray,
    z: np.ndarray,
    dz: np.ndarray,
    adjoint: np.ndarray,
    bend: np.ndarray,
    d_x0: np.ndarray,
    nv: int,
) -> None:
    """Run the tangent pass dz = slope (M dz + push) in place, where dz holds the pushes at first.

    `bend` receives the term that the second derivative of tanh adds to the adjoint.
    """
    channels, known, sums = len(z), nv + len(d_x0), np.empty((len(z), WIDTH), z.dtype)
    for t in range(z.shape[1]):
        for k in range(nv, known):
            store(sums, (k,), load(sums, (channels - known + k,)) if t else load(d_x0, (k - nv, 0)))
        for k in range(known, channels):
            store(sums, (k,), load(dz, (k, t)))
        _add_scaled_rows(sums, known, transposed[nv:known], nv)
        for k in range(nv, channels):
            value = load(sums, (k,))
            if known <= k < len(transposed):
                w = load(z, (k, t))
                store(bend, (k - known, t), -2.0 * w * value * load(adjoint, (k, t)))
                value = (1.0 - w * w) * value
                _add_scaled(sums, k + 1, transposed[k, k + 1 - known :], value)
            store(dz, (k, t), value)


@jit
def _reverse_pass(
    matrix: np.ndarray, z: np.ndarray, adjoint: np.ndarray, bend: np.ndarray, of_x0: np.ndarray, nv: int
) -> None:
    """Run the reverse pass adjoint = slope (M' adjoint + pull) + bend in place, where it holds the pulls at first.

    `bend` is a second-order term, and may be empty.
    """
    channels, known, columns = len(z), nv + len(of_x0), matrix.shape[1]
    sums = np.zeros((channels, WIDTH), z.dtype)
    for t in range(z.shape[1] - 1, -1, -1):
        for k in range(nv, known):
            store(sums, (channels - known + k,), load(sums, (k,)))
        for k in range(nv, channels - len(of_x0)):
            store(sums, (k,), load(adjoint, (k, t)))
        _add_scaled_rows(sums, 0, matrix[columns - known :], columns)
        for k in range(channels - 1, known - 1, -1):
            value = load(sums, (k,))
            if k < columns:
                w = load(z, (k, t))
                value = (1.0 - w * w) * value
                value = value + load(bend, (k - known, t)) if len(bend) else value
                _add_scaled(sums, nv, matrix[k - known, nv:k], value)
            store(adjoint, (k, t), value)
    for k in range(nv, known):
        store(of_x0, (k - nv, 0), load(sums, (k,)))


@jit
def _sensitivities(matrix: np.ndarray, z: np.ndarray, nv: int, n: int, out: np.ndarray) -> None:
    """Fill `out` with dy / d(matrix, x0), by running the tangent pass in every direction at once."""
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
