"""Summing normal equations while a simulation runs, so that no Jacobian is ever stored.

Compiled twin of the Gram matrix of `residuals.eliminated`. A row has n columns for its window's first state, then
one for the error, then those of the weights.
"""

from typing import NamedTuple

import numpy as np

from metaici.codegen.jit import few, inner, part
from metaici.kernels.rows import add_gram, combine, scale

# So many rows wait to be added at once. They stay in the first-level cache.
WAITING = 32


class Sums(NamedTuple):
    """The work space."""

    gram: np.ndarray
    added: np.ndarray  # rows that wait to be added to `gram`
    removed: np.ndarray  # and to be subtracted
    counts: np.ndarray  # of each
    by_start: np.ndarray  # the first n rows of the present window's own Gram matrix
    triangle: np.ndarray  # one time step's errors, as (k, k) multiples of k rows of derivatives, and their values
    entry: np.ndarray  # one more row for it


@part
def no_sums(n: int, k: int, width: int) -> Sums:
    """Before any row."""
    added, removed, counts = np.empty((WAITING, width)), np.empty((WAITING, width)), np.zeros(2, np.int64)
    return Sums(
        np.zeros((width, width)), added, removed, counts, np.zeros((n, width)), np.zeros((k, k + 1)), np.zeros(k + 1)
    )


@inner
def merge(sums: Sums, gain: float) -> None:
    """Rotate gain `entry` into `triangle`. Under a controller with no state, errors in u so cost no further rows."""
    triangle, entry = sums.triangle, sums.entry
    for k in range(len(entry)):
        entry[k] *= gain
    for k in range(few(len(triangle))):
        if entry[k] == 0.0:
            continue
        if triangle[k, k] == 0.0:
            for p in range(k, len(entry)):
                triangle[k, p] = entry[p]
            return
        length = np.sqrt(triangle[k, k] ** 2 + entry[k] ** 2) + 1e-300
        cos, sin = triangle[k, k] / length, entry[k] / length
        for p in range(k, len(entry)):
            triangle[k, p], entry[p] = cos * triangle[k, p] + sin * entry[p], cos * entry[p] - sin * triangle[k, p]


@inner
def add_step(sums: Sums, slopes: np.ndarray, first: int) -> None:
    """Add the rows of `triangle`, which refers to the derivatives slopes[first:], and empty it."""
    triangle, n, size = sums.triangle, len(sums.by_start), len(sums.triangle)
    for k in range(few(size)):
        if triangle[k, k] != 0.0:
            row = sums.counts[0]
            combine(sums.added, (row, 0), triangle, (k, k), slopes, (first + k, size - k), len(sums.gram), False)
            sums.added[row, n], triangle[k, k] = triangle[k, size], 0.0
            for i in range(n):
                scale(sums.by_start, i, sums.added[row, i], sums.added, row, True)
            sums.counts[0] = (row + 1) % WAITING
            if row + 1 == WAITING:
                add_gram(sums.gram, sums.added, WAITING, 1.0)


@inner
def end_window(sums: Sums, start: np.ndarray, precision: np.ndarray, columns: np.ndarray, solved: np.ndarray) -> float:
    """Take out what the window's first state can explain (a Schur complement), and write that to `solved`.

    Returns the cost that moving the first state alone would save.
    """
    rows, n, saving = sums.by_start, len(sums.by_start), 0.0
    for i in range(few(n)):
        rows[i, i] = (rows[i, i] + precision[i]) * (1 + 1e-11) + 1e-200
        rows[i, n] += precision[i] * start[i]
    for i in range(n):
        saving += rows[i, n] ** 2 / rows[i, i]
        scale(sums.removed, sums.counts[1], 1 / np.sqrt(abs(rows[i, i])), rows, i, False)
        sums.counts[1] = (sums.counts[1] + 1) % WAITING
        if not sums.counts[1]:
            add_gram(sums.gram, sums.removed, WAITING, -1.0)
        for j in range(n):
            if j != i:
                scale(rows, j, -rows[j, i] / rows[i, i], rows, i, True)
    for i in range(n):
        for p in range(len(columns)):
            solved[i, p] = rows[i, columns[p]] / rows[i, i]
        for p in range(rows.shape[1]):
            rows[i, p] = 0.0
    return saving


@part
def finished(sums: Sums, columns: np.ndarray) -> np.ndarray:
    """The Gram matrix of those columns."""
    gram = np.empty((len(columns), len(columns)))
    add_gram(sums.gram, sums.added, sums.counts[0], 1.0)
    add_gram(sums.gram, sums.removed, sums.counts[1], -1.0)
    for i in range(len(columns)):
        for j in range(len(columns)):
            gram[i, j] = sums.gram[np.uint64(min(columns[i], columns[j])), np.uint64(max(columns[i], columns[j]))]
    return gram
