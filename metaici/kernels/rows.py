"""Linear algebra on the rows of matrices, a `Lanes` at a time.

A place is a (row, column) pair. Widths round up to whole lanes, so matrices need padding to match.
"""

import numpy as np

from metaici.codegen.jit import few, inner
from metaici.operators.lanes import WIDTH, load, store, total, zeros

Place = tuple[int, int]


@inner
def padded(width: int) -> int:
    """The width rounded up to whole lanes."""
    return (width + WIDTH - 1) // WIDTH * WIDTH


@inner
def combine(
    target: np.ndarray,
    at: Place,
    weights: np.ndarray,
    of: Place,
    source: np.ndarray,
    rows: Place,
    width: int,
    add: bool,
) -> None:
    """target[at:] = sum over k of weights[of + k] source[first + k, :width], with `rows` = (first, count)."""
    for p in range(0, width, WIDTH):
        value = load(target, (at[0], at[1] + p)) if add else zeros(target)
        for k in range(few(rows[1])):
            value = value + load(source, (rows[0] + k, p)) * weights[np.uint64(of[0]), np.uint64(of[1] + k)]
        store(target, (at[0], at[1] + p), value)


@inner
def scale(target: np.ndarray, i: int, factor: float, source: np.ndarray, j: int, add: bool) -> None:
    """target[i] = factor source[j]; with `add`, on top of what is there."""
    for p in range(0, few(target.shape[1]), WIDTH):
        value = load(source, (j, p)) * factor
        store(target, (i, p), load(target, (i, p)) + value if add else value)


@inner
def dot(a: np.ndarray, i: int, b: np.ndarray, j: int, width: int) -> float:
    """a[i, :width] . b[j, :width]."""
    value = zeros(a)
    for p in range(0, few(width), WIDTH):
        value = value + load(a, (i, p)) * load(b, (j, p))
    return total(value)


@inner
def add_gram(gram: np.ndarray, rows: np.ndarray, count: int, sign: float) -> None:
    """gram += sign rows[:count]' rows[:count], in the upper triangle."""
    for i in range(0, len(gram), 4):
        for j in range(i // WIDTH * WIDTH, len(gram), WIDTH):
            a = b = c = d = zeros(rows)
            for k in range(count):
                value = load(rows, (k, j))
                a, b = a + value * rows[k, np.uint64(i)], b + value * rows[k, np.uint64(i + 1)]
                c, d = c + value * rows[k, np.uint64(i + 2)], d + value * rows[k, np.uint64(i + 3)]
            store(gram, (i, j), load(gram, (i, j)) + a * sign)
            store(gram, (i + 1, j), load(gram, (i + 1, j)) + b * sign)
            store(gram, (i + 2, j), load(gram, (i + 2, j)) + c * sign)
            store(gram, (i + 3, j), load(gram, (i + 3, j)) + d * sign)
