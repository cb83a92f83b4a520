"""Small symmetric systems, solved without BLAS.

After one threaded call its idle threads spin for a while, and take the cores from the simulation kernels.
"""

import numpy as np

from metaici.codegen.jit import jit


@jit
def solve_symmetric(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """matrix^-1 right for a vector, by LDL' without pivots. `matrix` is overwritten."""
    n, x = len(matrix), right.copy()
    for i in range(n):
        for j in range(i + 1, n):
            factor, target, source = matrix[i, j] / matrix[i, i], matrix[j, j:], matrix[i, j:]
            x[j] -= factor * x[i]
            for p in range(len(target)):
                target[p] -= factor * source[p]
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            x[i] -= matrix[i, j] * x[j]
        x[i] /= matrix[i, i]
    return x
