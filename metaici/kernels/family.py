"""One task's share of a family's normal equations."""

import numpy as np

from metaici.codegen.jit import brief
from metaici.kernels.residuals import solve_in_place


@brief
def add_task(
    total: np.ndarray,
    matrix: np.ndarray,
    gradient: np.ndarray,
    root: np.ndarray,
    index: np.ndarray,
    shares: np.ndarray,
    damping: float,
    pull: float,
) -> np.ndarray:
    """total += [g, H] of the shared unknowns, with the task's own z eliminated. Only H's upper triangle is written.

    The task's theta moves by `root` z, and theta[index[j]] also by shares[j] times shared unknown j. Returns
    the (d, 1 + unknowns) coefficients of z, as in `Normal.solved`.
    """
    (size, d), unknowns = root.shape, len(index)
    push, own, solved = np.zeros((d, size)), np.zeros((d, d)), np.zeros((d, 1 + unknowns))
    for k in range(d):
        for p in range(size):
            solved[k, 0] += root[p, k] * gradient[p]
            for q in range(size if root[p, k] != 0.0 else 0):
                push[k, q] += root[p, k] * matrix[p, q]
        for j in range(d):
            for p in range(size):
                own[k, j] += push[k, p] * root[p, j]
        own[k, k] += (damping + 1e-10) * own[k, k] + pull
        for j in range(unknowns):
            solved[k, 1 + j] = shares[j] * push[k, index[j]]
    solve_in_place(own, solved)
    for i in range(unknowns):
        row, source = total[i, 1 + i :], matrix[index[i]]
        total[i, 0] += shares[i] * gradient[index[i]]
        for j in range(len(row)):
            row[j] += shares[i] * shares[i + j] * source[np.uint64(index[i + j])]
        for k in range(d):
            factor, removed = shares[i] * push[k, index[i]], solved[k, 1 + i :]
            total[i, 0] -= factor * solved[k, 0]
            for j in range(len(row)):
                row[j] -= factor * removed[j]
    return solved
