"""The REN's rollout, its gradient, its Hessian-vector product and its Jacobian, on NumPy arrays.

One step is a triangular system. With z = (v, x, w, y, x+) and a matrix M from (v, x, w) to (w, y, x+),

    (w, y, x+) = (tanh, identity, identity) of M z,    where neuron i sees only the neurons before it.

Its linearisation and that one's transpose are the only other recurrences: every sum over time is a matrix
product. Runs advance eight at a time, so each signal is laid out as (task, block of runs, channel, time, 8).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from metaici.kernels.jit import inner, jit
from metaici.kernels.lanes import WIDTH, load, store, tanh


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
        z[:, :, :nv], z[:, :, nv : nv + n, :1] = self._packed(v), self._packed(x0[:, :, None])
        _advance(self.matrices, z, nv, n)
        return self

    @property
    def y(self) -> np.ndarray:
        """(tasks, N, times, ny)."""
        return self._unpacked(self.z[:, :, self._y])

    @property
    def following(self) -> np.ndarray:
        """The state after each input, (tasks, N, times, n)."""
        return self._unpacked(self.z[:, :, -self.n :])

    def adjoint(self, pull: np.ndarray) -> np.ndarray:
        """The derivative of sum(pull y) by a push on each channel before its activation, laid out like z."""
        adjoint = np.zeros_like(self.z)
        adjoint[:, :, self._y] = self._packed(pull)
        _retreat(self.matrices.mT.copy(), self.z, self.nv, self.n, adjoint, self.z[:0])
        return adjoint

    def gradient(self, adjoint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of sum(pull y), by the matrices and by x0."""
        return self._outer(adjoint, self.z), self._first_states(adjoint)

    def curvature(self, adjoint: np.ndarray, d_matrices: np.ndarray, d_x0: np.ndarray) -> tuple[np.ndarray, ...]:
        """The derivatives of `gradient`'s two parts, at a fixed pull, and of y, in the direction given."""
        nv, n, columns, push = self.nv, self.n, self.matrices.shape[2], (d_matrices * self._used)[:, None]
        dz, d_adjoint = np.empty_like(self.z), np.empty_like(self.z)
        dz[:, :, :nv], dz[:, :, nv : nv + n, :1] = 0, self._packed(d_x0[:, :, None])
        np.matmul(push, _flat(self.z)[:, :, :columns], out=_flat(dz)[:, :, nv + n :])
        bend = np.empty_like(self.z[:, :, nv + n : columns])
        _tangent(self.matrices, self.z, nv, n, dz, adjoint, bend)
        d_adjoint[:, :, columns:] = 0
        np.matmul(push.mT, _flat(adjoint)[:, :, nv + n :], out=_flat(d_adjoint)[:, :, :columns])
        _retreat(self.matrices.mT.copy(), self.z, nv, n, d_adjoint, bend)
        of_matrices = self._outer(d_adjoint, self.z) + self._outer(adjoint, dz)
        return of_matrices, self._first_states(d_adjoint), self._unpacked(dz[:, :, self._y])

    def jacobian(self) -> np.ndarray:
        """dy / d(matrix, x0) of the first task, (N, times, ny, the matrix's size + n)."""
        matrix, z = self.matrices[0], self._unpacked(self.z[:1])[0].copy()
        out = np.empty((*z.shape[:2], len(range(z.shape[2])[self._y]), matrix.size + self.n), z.dtype)
        _sensitivities(matrix, z, self.nv, self.n, out)
        return out

    @property
    def _y(self) -> slice:
        return slice(self.matrices.shape[2], -self.n)

    @property
    def _used(self) -> np.ndarray:
        return np.tri(*self.matrices.shape[1:], self.nv + self.n - 1, dtype=self.z.dtype)

    def _outer(self, adjoint: np.ndarray, z: np.ndarray) -> np.ndarray:
        products = _flat(adjoint)[:, :, self.nv + self.n :] @ _flat(z)[:, :, : self.matrices.shape[2]].mT
        return products.sum(axis=1) * self._used

    def _first_states(self, adjoint: np.ndarray) -> np.ndarray:
        return self._unpacked(adjoint[:, :, self.nv : self.nv + self.n, :1])[:, :, 0]

    def _packed(self, signal: np.ndarray) -> np.ndarray:
        tasks, blocks = self.z.shape[:2]
        padded = np.zeros((tasks, blocks * WIDTH, *signal.shape[2:]), self.z.dtype)
        padded[:, : self.runs] = signal
        return padded.reshape(tasks, blocks, WIDTH, *signal.shape[2:]).swapaxes(2, 4)

    def _unpacked(self, signal: np.ndarray) -> np.ndarray:
        tasks, blocks, channels, times, _ = signal.shape
        return signal.swapaxes(2, 4).copy().reshape(tasks, blocks * WIDTH, times, channels)[:, : self.runs]


def _flat(z: np.ndarray) -> np.ndarray:
    return z.reshape(*z.shape[:3], -1)


@inner
def _dot(row: np.ndarray, z: np.ndarray, task: int, block: int, first: int, t: int) -> Any:
    """The sum over j of row[j] times channel first + j, in four parts that need not wait for each other."""
    a = row[0] * load(z, (task, block, first, t))
    b = c = d = a - a
    whole = 1 + (len(row) - 1) // 4 * 4
    for j in range(1, whole, 4):
        a += row[np.uintp(j)] * load(z, (task, block, first + j, t))
        b += row[np.uintp(j + 1)] * load(z, (task, block, first + j + 1, t))
        c += row[np.uintp(j + 2)] * load(z, (task, block, first + j + 2, t))
        d += row[np.uintp(j + 3)] * load(z, (task, block, first + j + 3, t))
    for j in range(whole, len(row)):
        d += row[np.uintp(j)] * load(z, (task, block, first + j, t))
    return (a + b) + c + d


@inner
def _carry(z: np.ndarray, task: int, block: int, t: int, nv: int, n: int) -> None:
    if t + 1 < z.shape[3]:
        for j in range(n):
            store(z, (task, block, nv + j, t + 1), load(z, (task, block, z.shape[2] - n + j, t)))


@inner
def _advance(matrices: np.ndarray, z: np.ndarray, nv: int, n: int) -> None:
    """Fill z, given v and the first x."""
    columns = matrices.shape[2]
    for task, block, t in np.ndindex(z.shape[0], z.shape[1], z.shape[3]):
        for k in range(nv + n, z.shape[2]):
            drive = _dot(matrices[task, k - nv - n, : min(k, columns)], z, task, block, 0, t)
            store(z, (task, block, k, t), tanh(drive) if k < columns else drive)
        _carry(z, task, block, t, nv, n)


@inner
def _tangent(
    matrices: np.ndarray, z: np.ndarray, nv: int, n: int, dz: np.ndarray, adjoint: np.ndarray, bend: np.ndarray
) -> None:
    """dz = slope (M dz + push), over the pushes that dz holds. `bend` gets what tanh'' adds to the adjoint."""
    columns = matrices.shape[2]
    for task, block, t in np.ndindex(z.shape[0], z.shape[1], z.shape[3]):
        for k in range(nv + n, z.shape[2]):
            at = (task, block, k, t)
            drive = load(dz, at) + _dot(matrices[task, k - nv - n, : min(k, columns)], dz, task, block, 0, t)
            if k < columns:
                w = load(z, at)
                store(bend, (task, block, k - nv - n, t), -2.0 * w * drive * load(adjoint, at))
                drive = (1.0 - w * w) * drive
            store(dz, at, drive)
        _carry(dz, task, block, t, nv, n)


@inner
def _retreat(transposed: np.ndarray, z: np.ndarray, nv: int, n: int, adjoint: np.ndarray, bend: np.ndarray) -> None:
    """adjoint = slope (M' adjoint + pull) + bend, backwards over the pulls that it holds. `bend` may be empty."""
    columns, last = transposed.shape[1], z.shape[3] - 1
    for task, block, age in np.ndindex(z.shape[0], z.shape[1], z.shape[3]):
        t = last - age
        for j in range(n if t < last else 0):
            store(adjoint, (task, block, z.shape[2] - n + j, t), load(adjoint, (task, block, nv + j, t + 1)))
        for k in range(columns - 1, nv - 1, -1):
            at, first = (task, block, k, t), max(k + 1, nv + n)
            total = load(adjoint, at) + _dot(transposed[task, k, first - nv - n :], adjoint, task, block, first, t)
            if k >= nv + n:
                w = load(z, at)
                total = (1.0 - w * w) * total
                if len(bend):
                    total += load(bend, (task, block, k - nv - n, t))
            store(adjoint, at, total)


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
